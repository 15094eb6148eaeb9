"""What is particular to pydantic-ai. Workers run in this process, and a task that parks is replayed from the top."""

import asyncio
import json
import runpy
import threading
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryImage,
    CallDeferred,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    TextOutput,
    Tool,
    ToolDefinition,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    Capability,
    HandleDeferredToolCalls,
    ModelFallback,
    PrepareTools,
    ProcessHistory,
    RetryOnModelErrors,
)
from pydantic_ai.exceptions import ModelHTTPError, ModelRateLimitError
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import CombinedToolset, WrapperToolset
from pydantic_ai.usage import RequestUsage

from protolink_bus import RETRY, Budget, CapabilityPolicy, Message, Part, Task, current_run
from protolink_bus.adapters import wrap
from protolink_bus.adapters.pydantic_ai import messages
from protolink_bus.adapters.pydantic_ai.durability import Durability
from protolink_bus.errors import UsageError
from protolink_bus.llm import ChatMessage, ToolCall
from tests.adapters.frameworks.pydantic_ai import model_at
from tests.adapters.model import script
from tests.crash.checks import drained, parked, requests, stored
from tests.processes import gate, record

ran = Counter()
WIRE = ("wire", {})
GUARDED = {"policy": CapabilityPolicy({"money": "require_approval"})}


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def note(name, result=None):
    ran[name] += 1
    return result


def pay(amount: int = 1) -> str:
    return note("pay", f"paid {amount}")


wire = Tool(lambda: note("wire", "wired"), name="wire", requires_approval=True)


def scripted(*rounds, seen=None, name="model"):
    """A round is a text or a list of calls. After the last, the answer quotes all results."""

    def respond(history, info):
        note(name)
        if seen is not None:
            seen.append((history, info))
        number = sum(isinstance(each, ModelResponse) for each in history)
        results = [part for each in history for part in each.parts if isinstance(part, ToolReturnPart)]
        round = rounds[number] if number < len(rounds) else " | ".join(each.model_response_str() for each in results)
        parts = [TextPart(round or "Done.")] if isinstance(round, str) else [ToolCallPart(*each) for each in round]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=2, cache_read_tokens=4))

    return FunctionModel(respond)


@pytest.fixture
async def over_http(model):
    made = model_at(model.url.replace("//", "//ann:hunter2@"))
    async with made.client:
        yield made


@pytest.fixture
def submit(client, serve):
    async def submit(agent, task="Go.", **options):
        await serve(wrap(agent, "shop", **options), linger=0)
        return await client.submit("shop", task)

    return submit


@pytest.fixture
def finish(client, submit):
    async def finish(agent, task="Go.", approvals=0, **options):
        """Each approval is given once the task has parked."""
        task_id = await submit(agent, task, **options)
        for _ in range(approvals):
            await client.approve((await waiting(client, task_id)).id)
        return await client.wait(task_id, timeout=20)

    return finish


async def waiting(client, task_id):
    async with asyncio.timeout(20):
        while not (task := await client.wait(task_id)).state.ended:
            await parked(client, task_id)
            return (await requests(client, task_id))[0]
    pytest.fail(f"It has ended: {task.result or task.failure.traceback or task.failure}")


async def payloads(client, task, type):
    return [each.payload for each in await stored(client, task.id) if each.type == type]


# Tools


async def test_results_are_plain_and_the_model_sees_the_same_after_a_resume(client, finish):
    picture, seen = BinaryImage(b"\x89PNG\xff", media_type="image/png"), []
    results = {
        "plain": {"day": date(2026, 1, 2)},
        "nothing": None,
        "lookalike": {"pydantic_ai": 1},
        "other_lookalike": {"kind": "tool-return"},
        "picture": picture,
        "no_picture": {"kind": "image-url", "url": "https://example.com/a.png", "media_type": "image/png"},
        "rich": ToolReturn("sent", content=["See:", picture], metadata={"id": 7}),
    }
    tools = [Tool((lambda value: lambda: value)(each), name=name) for name, each in results.items()]
    model = scripted([(name, {}) for name in results], [WIRE], seen=seen)
    task = await finish(Agent(model, tools=[*tools, wire]), approvals=1)
    recorded = {each["name"]: each["result"] for each in await payloads(client, task, "action.completed")}
    assert (recorded["plain"], recorded["nothing"]) == ({"day": "2026-01-02"}, None)
    first, resumed = ([part.content for part in history[2].parts] for history, _ in seen[1:])
    assert first == resumed
    assert first[:7] == [{"day": "2026-01-02"}, *list(results.values())[1:6], "sent"]
    assert (await payloads(client, task, "llm.call.completed"))[0]["result"]["cached_tokens"] == 4


async def test_retries_and_argument_validators_are_recorded(finish):
    def flaky() -> str:
        raise ModelRetry(note("flaky", "Try another."))

    def check(ctx, amount):
        if note("check", amount) > 5:
            raise ModelRetry("Too much.")

    calls = [("flaky", {}), ("pay", {"amount": 9})], [("pay", {"amount": "x"})], [("pay", {"amount": 2})], [WIRE]
    agent = Agent(scripted(*calls), tools=[flaky, Tool(pay, args_validator=check), wire], retries=3)
    result = (await finish(agent, approvals=1)).result
    assert all(each in result for each in ("Try another.", "Too much.", "valid integer", "paid 2"))
    assert ran == {"model": 5, "flaky": 1, "check": 2, "pay": 1, "wire": 1}


class Transfer(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    pin: SecretStr


class Order(BaseModel):
    item: str
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


async def test_a_tool_runs_on_what_was_approved(client, submit):
    def send(transfer: Transfer, reference: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> str:
        return f"{transfer.cents} {transfer.pin.get_secret_value()} {reference.hex}"

    def place(order: Order) -> str:
        return order.reference.hex

    model = scripted([("send", {"transfer": {"cents": 3, "pin": "1234"}})], [("place", {"item": "pen"})])
    task_id = await submit(Agent(model, toolsets=[FunctionToolset([send, place], requires_approval=True)]))
    shown = []
    for _ in range(2):
        shown.append((request := await waiting(client, task_id)).action.payload)
        await client.approve(request.id)
    references = [uuid.UUID(each["reference"]).hex for each in (shown[0], shown[1]["order"])]
    assert shown[0]["transfer"]["cents"] == 300
    assert (await client.wait(task_id)).result == "300 1234 {} | {}".format(*references)


@dataclass
class OwnTool(WrapperToolset):
    async def get_tools(self, ctx):
        return await super().get_tools(ctx) | await FunctionToolset([pay]).get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return pay(**tool_args) if name == "pay" else await super().call_tool(name, tool_args, ctx, tool)


class AddsTool(AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return CombinedToolset([toolset, FunctionToolset([pay])])


async def pay_outside(amount: int = 1) -> str:
    return pay(amount)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bank_pay", {"toolsets": [FunctionToolset([pay]).prefixed("bank")]}),
        ("send", {"toolsets": [FunctionToolset([pay]).renamed({"send": "pay"})]}),
        ("pay", {"toolsets": [lambda ctx: FunctionToolset([pay])]}),
        ("pay", {"toolsets": [OwnTool(FunctionToolset())]}),
        ("pay", {"capabilities": [AddsTool()]}),
        ("pay_outside", {"tools": [Tool(pay_outside, durable=False)]}),
    ],
    ids=["prefixed", "renamed", "dynamic", "a wrapper's own", "a capability's", "durable=False"],
)
async def test_every_kind_of_tool_is_judged_and_runs_once(finish, name, options):
    agent = Agent(scripted([(name, {})], [WIRE]), **options)
    given = {"run_options": {"toolsets": [FunctionToolset([wire])]}, "tool_capabilities": {name: ["money"]}}
    assert (await finish(agent, approvals=2, **given, **GUARDED)).result == "paid 1 | wired"
    assert ran == {"model": 3, "pay": 1, "wire": 1}


async def test_a_capability_that_the_model_has_loaded_is_there_after_a_resume(finish):
    bank = Capability(id="bank", description="Pays.", tools=[pay], defer_loading=True)
    model = scripted([("load_capability", {"id": "bank"})], [WIRE], [("pay", {})])
    agent = Agent(model, tools=[wire], capabilities=[bank])
    task = await finish(agent, approvals=2, tool_capabilities={"pay": ["money"]}, **GUARDED)
    assert task.result.endswith("wired | paid 1")


def careful(ctx: RunContext) -> str:
    if not ctx.tool_call_approved:
        raise ApprovalRequired
    return pay()


def ask_first(ctx, amount):
    if not ctx.tool_call_approved:
        raise ApprovalRequired


@pytest.mark.parametrize("is_approved", [True, False])
@pytest.mark.parametrize(
    "toolset",
    [
        FunctionToolset([Tool(careful, name="pay")]),
        FunctionToolset([Tool(pay, args_validator=ask_first)]),
        FunctionToolset([pay]).approval_required(lambda *_: note("decide") or ran["decide"] == 1),
    ],
    ids=["by the tool", "by its validator", "by its toolset"],
)
async def test_every_way_to_ask_for_approval_lands_in_the_inbox(client, submit, toolset, is_approved):
    request = await waiting(client, task_id := await submit(Agent(scripted([("pay", {})]), toolsets=[toolset])))
    assert (request.kind, request.action.name, ran["pay"]) == ("approval", "pay", 0)
    await (client.approve(request.id) if is_approved else client.deny(request.id, reason="No."))
    assert ("paid 1" if is_approved else "No.") in (await client.wait(task_id)).result
    assert (ran["pay"], ran["model"]) == (is_approved, 2)


async def test_the_agents_own_handler_of_deferred_calls_decides_first_and_once(finish):
    def handle(ctx, deferred):
        mine = {each.tool_call_id: True for each in deferred.approvals if each.tool_name == "pay"}
        return note("handle", deferred.build_results(approvals=mine))

    tools, handler = [Tool(pay, requires_approval=True), wire], HandleDeferredToolCalls(handle)
    agent = Agent(scripted([("pay", {})], [WIRE]), tools=tools, capabilities=[handler])
    assert (await finish(agent, approvals=1)).result == "paid 1 | wired"
    assert ran["handle"] == 2


async def test_a_deferred_call_is_a_question(client, submit):
    def order(item: str) -> str:
        raise CallDeferred({"ticket": note("order", 7)})

    outside = ExternalToolset([ToolDefinition(name="locate"), ToolDefinition(name="unlock")])
    model = scripted([("order", {"item": "pen"})], [("locate", {"who": "Ann"})], [("unlock", {})])
    denied = {"tool_capabilities": {"unlock": ["door"]}, "policy": CapabilityPolicy({"door": "deny"})}
    task_id = await submit(Agent(model, tools=[order], toolsets=[outside]), **denied)
    for words, answer in (("order", "pen", "ticket"), "shipped"), (("locate", "Ann"), {"city": "Oslo"}):
        question = await waiting(client, task_id)
        assert all(word in question.prompt for word in words)
        await client.reply(question.id, answer)
    result = (await client.wait(task_id)).result
    assert result.startswith('shipped | {"city":"Oslo"} | ') and "does not allow 'unlock'" in result
    assert ran == {"model": 4, "order": 1}


@pytest.mark.parametrize("idempotent", [[], ["hang"]])
async def test_a_timeout_is_an_unknown_outcome_unless_the_tool_is_idempotent(client, submit, idempotent):
    async def hang() -> str:
        await note("hang", asyncio.Event()).wait()

    task_id = await submit(Agent(scripted([("hang", {})]), tools=[hang], tool_timeout=0.05), idempotent=idempotent)
    if not idempotent:
        request = await waiting(client, task_id)
        assert (request.kind, ran["model"]) == ("outcome", 1)
        await client.settle(request.id, result="It went through.")
    assert ("Timed out" if idempotent else "It went through.") in (await client.wait(task_id)).result
    assert ran["hang"] == 1


async def test_a_thread_that_has_timed_out_is_waited_for_before_a_retry(finish):
    asked, ledger = threading.Event(), []

    def slow() -> str:
        asked.wait(10)
        ledger.append("paid")

    async def look():
        asyncio.get_running_loop().call_later(0.05, asked.set)
        return ledger[0] if ledger else RETRY

    agent = Agent(scripted([("slow", {})]), tools=[slow], tool_timeout=0.1)
    assert ((await finish(agent, reconcile={"slow": look})).result, ledger) == ("paid", ["paid"])


class Forgiving(AbstractCapability):
    async def on_tool_execute_error(self, ctx, **_):
        return "Never mind."

    async def on_model_request_error(self, ctx, **_):
        return ModelResponse([TextPart("Never mind.")])


@pytest.mark.parametrize("budget", [Budget(max_tool_calls=1), Budget(max_llm_calls=2)])
async def test_no_error_hook_hides_a_spent_budget(finish, budget):
    agent = Agent(scripted([("pay", {})], [("pay", {})]), tools=[pay], capabilities=[Forgiving()])
    assert ((await finish(agent, budget=budget)).failure.code, ran["model"]) == ("budget_exceeded", 2)


async def test_usage_limits_count_through_a_resume(finish):
    agent = Agent(scripted([("pay", {})], [WIRE]), tools=[pay, wire])
    task = await finish(agent, approvals=1, run_options={"usage_limits": UsageLimits(request_limit=2)})
    assert (task.failure.code, ran["model"]) == ("UsageLimitExceeded", 2)


# Callbacks and output


async def test_callbacks_run_once_and_a_resume_takes_their_first_answers(finish):
    is_late, seen = False, []

    def prepare(ctx, tool):
        return note("prepare", None if is_late else replace(tool, description="Prepared."))

    def shorten(history):
        return note("history", [replace(history[0], parts=[UserPromptPart("Shortened.")]), *history[1:]])

    def turn() -> str:
        nonlocal is_late
        is_late = True
        return "turned"

    toolset = FunctionToolset([Tool(pay, prepare=prepare, metadata={"lock": threading.Lock()})])
    toolset = toolset.filtered(lambda *_: note("filter", not is_late))
    toolset = toolset.prepared(lambda _, tools: note("prepared", [] if is_late else tools))
    capabilities = [ProcessHistory(shorten), PrepareTools(lambda _, tools: note("prepare tools", tools))]
    model = scripted([("pay", {}), ("turn", {})], [WIRE], seen=seen)
    agent = Agent(model, tools=[turn, wire], toolsets=[toolset], capabilities=capabilities)
    agent.instructions(lambda: note("instructions", "Be brief."))
    agent.system_prompt(lambda ctx: note("system prompt", "Be kind."))
    assert (await finish(agent, approvals=1)).result == "paid 1 | turned | wired"
    each_request = dict.fromkeys(["model", "instructions", "history", "prepare", "prepared", "prepare tools"], 3)
    assert ran == {**each_request, "system prompt": 1, "filter": 1, "pay": 1, "wire": 1}
    assert seen[0][1].function_tools[-1].description == "Prepared."
    assert (seen[-1][0][0].parts[0].content, seen[-1][1].instructions) == ("Shortened.", "Be brief.")


class Receipt(BaseModel):
    day: date
    cents: int


class AsksAtTheEnd(AbstractCapability):
    async def after_run(self, ctx, *, result):
        await current_run().step("ship", note, type(result.output).__name__, capabilities=["money"])
        return result


async def test_validated_output_stays_typed_through_a_resume(finish):
    answers = [[("final_result", {"day": "2026-01-02", "cents": cents})] for cents in (0, 5)]
    agent = Agent(scripted(*answers), output_type=Receipt, capabilities=[AsksAtTheEnd()])

    @agent.output_validator
    def add_fee(receipt):
        if not note("validator", receipt.cents):
            raise ModelRetry("Nothing is free.")
        receipt.cents += 1
        return receipt

    assert (await finish(agent, approvals=1, **GUARDED)).result == {"day": "2026-01-02", "cents": 6}
    assert ran == {"model": 2, "validator": 2, "Receipt": 1}


def book(day: date, cents: int = 5) -> Receipt:
    return note("book", Receipt(day=day, cents=cents))


def book_from_text(text: str) -> Receipt:
    return book(date.fromisoformat(text))


@pytest.mark.parametrize(
    ("output", "name", "answer"),
    [
        (book, "book", [("final_result", {"day": "2026-01-02"})]),
        (TextOutput(book_from_text), "book_from_text", "2026-01-02"),
    ],
)
async def test_an_output_function_is_an_effect(finish, output, name, answer):
    agent = Agent(scripted(answer), output_type=output, capabilities=[AsksAtTheEnd()])
    task = await finish(agent, approvals=2, tool_capabilities={name: ["money"]}, **GUARDED)
    assert (task.result, ran) == ({"day": "2026-01-02", "cents": 5}, {"model": 1, "book": 1, "Receipt": 1})


# Agents inside


def make_helper(**options):
    return Agent(scripted([("pay", {})], [WIRE], name="helper"), tools=[pay, wire], **options)


HELPER = make_helper()


async def consult():
    return (await HELPER.run("Help.")).output


@dataclass
class Deps:
    helper: Agent


async def by_a_global() -> str:
    return await consult()


async def by_deps(ctx: RunContext[Deps]) -> str:
    return (await ctx.deps.helper.run("Help.", usage=ctx.usage)).output


async def made_there() -> str:
    return (await make_helper().run("Help.")).output


@pytest.mark.parametrize("tool", [by_a_global, by_deps, made_there])
async def test_an_agent_inside_a_tool_is_recorded_and_charged(finish, tool):
    agent, helper = Agent(scripted([(tool.__name__, {})]), tools=[tool]), make_helper()
    task = await finish(agent, approvals=1, idempotent=[tool.__name__], deps=lambda task, run: Deps(helper))
    assert (task.result, task.usage.llm_calls, task.usage.input_tokens) == ("paid 1 | wired", 5, 50)
    assert ran == {"model": 2, "helper": 3, "pay": 1, "wire": 1}


async def test_an_agent_inside_a_callback_is_recorded_and_charged(finish):
    agent = Agent(scripted(), instructions=consult)
    assert (await finish(agent, approvals=1)).usage.llm_calls == 4
    assert ran == {"model": 1, "helper": 3, "pay": 1, "wire": 1}


def office(url):
    async def pay_once() -> str:
        return record("pay")

    async def wait() -> str:
        record("wait")
        return await gate("go") or "gone"

    helper = Agent(model_at(url), tools=[pay_once, wait])

    async def delegate(prompt: str) -> str:
        return (await helper.run(prompt)).output

    return wrap(Agent(model_at(url), tools=[delegate]), "shop", idempotent=["delegate", "wait"])


async def test_a_kill_inside_an_agent_inside_a_tool_repeats_nothing(client, workers, model, until):
    worker = await workers.start(partial(office, model.url))
    task_id = await client.submit(
        "shop", script([("delegate", {"prompt": script([("pay_once", {})], [("wait", {})])})])
    )
    await until(lambda: workers.effects("wait"))
    worker.kill()
    workers.open("go")
    await workers.start(partial(office, model.url))
    assert (await client.wait(task_id)).result.endswith(f"{workers.effects()[0]['mark']} gone")
    assert (workers.names(), len(model.requests)) == (["pay", "wait", "wait"], 5)


# Models


def limited(history, info):
    raise ModelHTTPError.for_category(ModelRateLimitError, status_code=note("limited", 429), model_name="first")


@pytest.mark.parametrize("is_capability", [True, False])
async def test_a_fallback_is_not_tried_again_on_a_resume(finish, model, over_http, is_capability):
    first, second = FunctionModel(limited), over_http
    options = {"model": first, "capabilities": [ModelFallback(second)]}
    agent = Agent(tools=[wire], **(options if is_capability else {"model": FallbackModel(first, second)}))
    assert (await finish(agent, script([WIRE]), approvals=1)).result.endswith("wired")
    assert (ran["limited"], [each["stream"] for each in model.requests]) == (2, [True, True])


@pytest.mark.parametrize("failure", ["an error", "a timeout"])
async def test_each_try_of_the_frameworks_retries_is_a_call(finish, failure):
    working = scripted([WIRE]).function

    async def respond(history, info):
        if note("try", ran["try"]):
            return working(history, info)
        return limited(history, info) if failure == "an error" else await asyncio.Event().wait()

    options = {"capabilities": [RetryOnModelErrors(initial_delay=0.01)]}
    if failure == "a timeout":
        options = {"capabilities": [ModelFallback(FunctionModel(respond))], "model_settings": {"request_timeout": 0.5}}
    agent = Agent(FunctionModel(respond), tools=[wire], **options)
    task = await finish(agent, approvals=1)
    assert (task.result, task.usage.llm_calls, ran["try"]) == ("wired", 3, 3)


async def test_a_hook_gets_the_models_own_error_on_a_resume_too(finish):
    errors = []

    class Recovers(AsksAtTheEnd):
        async def on_model_request_error(self, ctx, *, request_context, error):
            errors.append(error)
            return ModelResponse([TextPart("Later.")])

    task = await finish(Agent(FunctionModel(limited), capabilities=[Recovers()]), approvals=1, **GUARDED)
    assert (task.result, ran["limited"], len(errors)) == ("Later.", 1, 2)
    for error in errors:
        assert isinstance(error, ModelHTTPError) and isinstance(error, ModelRateLimitError) and error.status_code == 429


@pytest.mark.parametrize("has_handler", [True, False])
async def test_a_stream_that_breaks_fails_with_its_own_error(finish, has_handler):
    async def stream(history, info):
        yield "Half"
        raise ModelHTTPError(502, "first")

    async def handler(ctx, events):
        async for _ in events:
            pass

    given = {"event_stream_handler": handler} if has_handler else {}
    task = await finish(Agent(FunctionModel(stream_function=stream)), run_options=given)
    assert (task.failure.code, task.usage.llm_calls) == ("ModelHTTPError", 1)


async def test_tokens_reach_us_and_events_the_users_handler(client, serve, over_http):
    kinds, task = [], Task.create_infer(script([("pay", {})]))

    async def handler(ctx, events):
        kinds.extend([each.event_kind async for each in events])

    given = {"event_stream_handler": handler, "model": over_http}
    await serve(wrap(Agent(tools=[pay]), "shop", run_options=given))
    async with client.watch(task.id) as events:
        await client.submit("shop", task)
        text = "".join([each.payload["text"] async for each in events if each.type == "llm.stream"])
    assert text.endswith((await client.wait(task.id)).result)
    assert {"part_start", "function_tool_result"} <= set(kinds)


async def test_streaming_can_be_turned_off_and_no_login_is_stored(client, finish, model, over_http):
    task = await finish(Agent(over_http), script(), run_options={"stream": False})
    assert task.state == "completed" and not model.requests[0].get("stream")
    assert "hunter2" not in str(await stored(client, task.id))


# Conversations


def test_messages_come_back_as_they_were():
    picture = BinaryImage(b"\xff\x00", media_type="image/png")
    said = [ThinkingPart("Hm.", signature="s"), TextPart("One, "), TextPart("two.")]
    calls = [ToolCallPart("pay", args, str(id)) for id, args in enumerate(['{"a":1}', '{"a": 1}', "{oops", {}, None])]
    results = [ToolReturnPart("pay", each, str(id)) for id, each in enumerate(["paid", None, {"a": 1}, picture, ""])]
    history = [
        ModelRequest([SystemPromptPart("Be kind."), UserPromptPart(["Look.", picture])], run_id="r"),
        ModelResponse([*said, *calls], usage=RequestUsage(input_tokens=3), run_id="r"),
        ModelRequest([*results, UserPromptPart([picture, "And this."]), SystemPromptPart("Hurry.")], run_id="r"),
    ]
    turn = messages.to_turn(history)
    assert [each.role for each in turn] == ["user", "assistant", *["tool"] * 5, "user"]
    assert (turn[1].content, turn[0].attachments[0].data) == ("One, two.", picture.data)
    assert "One, " not in json.dumps(turn[1].native) and "Look." not in json.dumps(turn[0].native)
    assert messages.to_history(turn) == history


def test_a_past_of_another_framework_is_usable():
    call = ChatMessage("assistant", "Paying.", tool_calls=[ToolCall("1", "pay", {"amount": 2})], native={"other": 1})
    _, response, request = messages.to_history(
        [ChatMessage("user", "Pay."), call, ChatMessage("tool", "paid", call_id="1")]
    )
    assert (response.text, response.tool_calls[0].args) == ("Paying.", {"amount": 2})
    assert (request.parts[0].tool_call_id, request.parts[0].content) == ("1", "paid")


async def test_files_and_earlier_messages_reach_the_model_with_the_system_prompt(finish):
    seen, parts = [], [Part.text("What is it?"), Part.file(b"\xff", "image/png"), Part.uri("https://example.com/a.pdf")]
    task = Task(messages=[Message.user("Hello."), Message.agent("Hi."), Message.user(*parts)])
    assert (await finish(Agent(scripted(seen=seen), system_prompt="Be kind."), task)).state == "completed"
    *earlier, (text, picture, link) = [part.content for each in seen[0][0] for part in each.parts]
    assert (earlier, text) == (["Be kind.", "Hello.", "Hi."], "What is it?")
    assert (picture.data, link.url) == (b"\xff", "https://example.com/a.pdf")


@pytest.mark.parametrize("remember", [True, False])
async def test_turns_are_remembered_with_one_system_prompt(client, serve, remember):
    seen = []
    await serve(wrap(Agent(scripted(seen=seen), system_prompt="Be kind."), "shop", remember=remember))
    for prompt in "One.", "Two.":
        await client.ask("shop", Task.create_infer(prompt, session_id="s"))
    said = [part.content for each in seen[-1][0] for part in each.parts]
    assert said == ["Be kind.", *["One.", "Done."] * remember, "Two."]


async def test_a_cancelled_turn_keeps_the_results_of_parallel_calls(client, submit):
    async def ask() -> str:
        return await current_run().ask("Well?")

    agent = Agent(scripted([("ask", {}), ("pay", {})]), tools=[ask, pay])
    await waiting(client, task_id := await submit(agent, Task.create_infer("Go.", session_id="s"), idempotent=["ask"]))
    await client.cancel_task(task_id)
    await drained(client)
    (turn,) = await client.export_conversation("shop", "s")
    assert {each.name: each.content for each in turn.messages[2:]} == {"ask": messages.NO_RESULT, "pay": "paid 1"}


async def test_a_failed_turn_keeps_what_a_history_processor_has_dropped(client, finish):
    def fail() -> str:
        raise LookupError("No.")

    def respond(history, info):
        return ModelResponse([ToolCallPart(["pay", "pay", "fail"][note("model", ran["model"])])])

    forget = ProcessHistory(lambda history: [ModelRequest([UserPromptPart("A summary.")]), *history[1:][-2:]])
    agent = Agent(FunctionModel(respond), tools=[pay, fail], capabilities=[forget])
    task = await finish(agent, Task.create_infer("Go.", session_id="s"))
    assert task.failure.code == "LookupError"
    kept = [each.content for turn in await client.export_conversation("shop", "s") for each in turn.messages]
    assert kept[:-1] == ["Go.", "", "paid 1", "", "paid 1", ""]


# Wrapping


async def test_the_agent_is_unchanged_and_serves_many_tasks(client, serve):
    everyone = asyncio.Barrier(10)

    async def meet(ctx: RunContext[str]) -> str:
        if ctx.deps != "alone":
            await everyone.wait()
        return ctx.deps

    agent = Agent(scripted([("meet", {})]), tools=[meet], instructions=lambda: "Serve.", capabilities=[Durability()])
    before = dict(vars(agent))
    await serve(wrap(agent, "shop", deps=lambda task, run: task.prompt))
    assert await asyncio.gather(*(client.ask("shop", name) for name in "abcdefghij")) == list("abcdefghij")
    assert vars(agent) == before
    assert (await agent.run("Go.", deps="alone")).output == "alone"


async def test_tasks_queue_for_the_agents_own_limit(client, serve, caplog):
    await serve(wrap(Agent(scripted([WIRE]), tools=[wire], max_concurrency=1), "shop"), linger=0)
    task_ids = [await client.submit("shop", "Go.") for _ in range(3)]
    for request in await requests(client, count=3):
        await client.approve(request.id)
    assert [(await client.wait(each, until_end=True)).result for each in task_ids] == ["wired"] * 3
    assert "does not match" not in caplog.text


@pytest.mark.parametrize("option", ["deps", "message_history", "timeout"])
def test_run_options_that_the_task_decides_are_refused(option):
    with pytest.raises(UsageError, match=f"run_options takes no {option}"):
        wrap(Agent(scripted()), "shop", run_options={option: 1})


# MCP


@pytest.fixture
def bank():
    fastmcp = pytest.importorskip("fastmcp")
    from pydantic_ai.mcp import MCPToolset

    server, opened = fastmcp.FastMCP("bank", instructions="Mind the money."), asyncio.Event()
    server.tool(pay)

    @server.tool
    async def hang() -> str:
        await note("hang", opened).wait()
        return "through"

    return lambda **options: (MCPToolset(server, **options), opened)


async def test_a_task_parks_with_an_mcp_session_that_another_goes_on_using(client, serve, bank, until):
    (toolset, opened), seen = bank(include_instructions=True), []
    first = Agent(
        scripted([("pay", {})], [WIRE], [("pay", {"amount": 2})], seen=seen), tools=[wire], toolsets=[toolset]
    )
    second = Agent(scripted([("hang", {})]), toolsets=[lambda ctx: toolset])
    await serve(wrap(first, "shop"), wrap(second, "other"), linger=0.3)
    await requests(client, task_id := await client.submit("shop", "Go."))
    other = await client.submit("other", "Go.")
    await until(lambda: ran["hang"])
    request = await waiting(client, task_id)
    opened.set()
    assert (await client.wait(other)).result == "through"
    await client.approve(request.id)
    assert (await client.wait(task_id)).result == "paid 1 | wired | paid 2"
    assert (ran["pay"], toolset.is_running) == (2, False)
    assert all("Mind the money." in info.instructions for _, info in seen)


async def test_an_mcp_call_with_no_answer_has_an_unknown_outcome(client, submit, bank):
    toolset, _ = bank(read_timeout=0.5)
    request = await waiting(client, task_id := await submit(Agent(scripted([("hang", {})]), toolsets=[toolset])))
    await client.settle(request.id, result="through")
    assert (request.kind, (await client.wait(task_id)).result, ran["hang"]) == ("outcome", "through", 1)


@pytest.mark.real_model
async def test_the_example_runs_on_a_real_model(client, serve, local_model, monkeypatch):
    for name, value in {"OPENAI_BASE_URL": f"{local_model}/v1", "OPENAI_API_KEY": "none", "MODEL": "smollm2"}.items():
        monkeypatch.setenv(name, value)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/bring_your_own/pydantic_ai_agent.py"))
    example["agent"].model_settings = {"temperature": 0, "max_tokens": 200}
    await serve(example["shop"])
    task = await client.send_task("shop", "Get the order_status for order A17.")
    while task.state == "input-required":
        await client.deny((await requests(client, task.id))[0].id)
        task = await client.wait(task.id)
    assert task.state == "completed", task.failure
    assert task.result and task.usage.input_tokens and task.usage.output_tokens
