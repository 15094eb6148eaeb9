"""What is particular to the OpenAI Agents SDK. For a resume, a task parks at an approval and its worker is killed."""

import asyncio
import json
import runpy
import sys
import uuid
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, Runner, ToolGuardrailFunctionOutput, function_tool
from agents.mcp import MCPServerStdio
from pydantic import AfterValidator, BaseModel, Field, SecretStr

import protolink_bus
from protolink_bus import Budget, Message, MockLLM, Part, Task
from protolink_bus.adapters import wrap
from protolink_bus.errors import OutcomeUnknownError, UsageError
from tests.adapters.frameworks.openai_agents import client_of, model_at
from tests.adapters.model import script
from tests.adapters.responses_model import ResponsesModel, plan
from tests.crash.checks import drained, parked, requests, stored
from tests.processes import blocking_gate, gate, is_open, record

CONFIRM, PAY = ("confirm", {}), ("pay", {})


@function_tool(needs_approval=True)
async def confirm() -> str:
    return record("confirm")


@function_tool
async def pay() -> str:
    return record("pay")


def agent_at(url, name="Shop", tools=(), **options):
    return Agent(name, **{"instructions": name, "model": model_at(url), **options}, tools=[confirm, pay, *tools])


def shop_of(build, url):
    """`build` gives an agent, or one and the options of `wrap`."""
    built = build(url)
    theirs, options = built if isinstance(built, tuple) else (built, {})
    return wrap(theirs, "shop", **options)


@pytest.fixture
async def responses():
    async with ResponsesModel() as model:
        yield model


@pytest.fixture
def start(workers, model):
    return lambda build, url=model.url: workers.start(partial(shop_of, build, url), linger=0)


@pytest.fixture
def resumed(client, workers, model, start):
    """Runs a task, whose only request is approved once another process has taken the first one's place."""

    async def resumed(build, task, url=model.url):
        worker = await start(build, url)
        task_id = await client.submit("shop", task)
        waiting = await client.wait(task_id)
        assert waiting.state == "input-required", waiting.error
        await parked(client, task_id)
        worker.kill()
        workers.open("resumed")
        await start(build, url)
        resumed.request = request = waiting.requests[0]
        await client.approve(request.id)
        return await client.wait(task_id)

    return resumed


def turn(prompt):
    return Task.create_infer(prompt, session_id="s")


def speakers(model):
    return [each["messages"][0]["content"] for each in model.requests]


# Hand-offs


class Reason(BaseModel):
    why: str


@dataclass
class Booking:
    flight: str | None = None
    reasons: list[Reason] = field(default_factory=list)
    token: SecretStr | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def airline(url):
    def on_handoff(context: RunContextWrapper[Booking], reason: Reason):
        context.context.flight = record("on_handoff")

    @function_tool
    def note(context: RunContextWrapper[Booking], why: str) -> str:
        context.context.reasons.append(Reason(why=why))
        context.context.token = SecretStr("hunter2")
        return record("note")

    @function_tool
    async def recall(context: RunContextWrapper[Booking]) -> str:
        return f"{context.context.flight} {context.context.reasons}"

    @agents.input_guardrail(run_in_parallel=False)
    def polite(context, agent, input):
        return GuardrailFunctionOutput(None, "rude" in str(input))

    triage = agent_at(url, "Triage", [recall], input_guardrails=[polite])
    seats = agent_at(url, "Seats", [note], handoffs=[triage])
    triage.handoffs.append(agents.handoff(seats, on_handoff=on_handoff, input_type=Reason))
    return triage, {"deps": lambda task, run: Booking(), "idempotent": ["note"]}


TO_SEATS, TO_TRIAGE = ("transfer_to_seats", {"why": "A window."}), ("transfer_to_triage", {})


async def test_hand_offs_go_round_and_the_context_keeps_its_changes(client, workers, model, resumed):
    rounds = [TO_SEATS], [("note", {"why": "Tall."})], [TO_TRIAGE], [CONFIRM], [("recall", {})]
    task = await resumed(airline, script(*rounds))
    assert workers.names() == ["on_handoff", "note", "confirm"]
    assert task.result.endswith(f"{workers.effects()[0]['mark']} [Reason(why='Tall.')]")
    assert speakers(model) == ["Triage", "Seats", "Seats", "Triage", "Triage", "Triage"]
    events = str(await stored(client, task.id))
    assert "hunter2" not in events and "sk-not-for-events" not in events


async def test_a_later_turn_goes_to_the_last_agent_behind_the_first_ones_guardrails(client, model, start):
    await start(airline)
    await client.ask("shop", turn(script([TO_SEATS])))
    refused = await client.send_task("shop", turn("You are rude."))
    assert refused.failure.code == "InputGuardrailTripwireTriggered"
    assert (await client.ask("shop", turn(script([TO_TRIAGE])))).endswith('turn 2: {"assistant": "Triage"}')
    await client.ask("shop", turn(script()))
    assert speakers(model) == ["Triage", "Seats", "Seats", "Triage", "Triage"]
    assert '{"assistant": "Seats"}' in [each["content"] for each in model.requests[-1]["messages"]]


def dispatcher(url):
    async def choose(context, arguments):
        return agent_at(url, "Chosen")

    schema = {"type": "object", "properties": {}, "additionalProperties": False, "required": []}
    return agent_at(url, handoffs=[agents.Handoff("choose", "", schema, choose, "Someone")])


async def test_a_hand_off_that_was_made_by_hand_leads_to_steps_too(workers, model, resumed):
    task = await resumed(dispatcher, script([("choose", {})], [PAY], [CONFIRM]))
    assert (task.state, workers.names(), speakers(model)) == (
        "completed",
        ["pay", "confirm"],
        ["Shop", *["Chosen"] * 3],
    )


# Callbacks and guardrails


def fickle(url):
    """Each callback would decide otherwise in the second process."""

    def first_time(name):
        record(name)
        return not is_open("resumed")

    @agents.tool_input_guardrail
    def before(data):
        return ToolGuardrailFunctionOutput.allow(object()) if first_time("before") else 1 / 0

    @agents.tool_output_guardrail
    def after(data):
        return ToolGuardrailFunctionOutput.reject_content("Redacted.") if first_time("after") else 1 / 0

    async def is_risky(context, args, call_id):
        return not first_time("needs_approval")

    @function_tool(
        is_enabled=lambda context, agent: agent is shop and not is_open("resumed"),
        needs_approval=is_risky,
        tool_input_guardrails=[before],
        tool_output_guardrails=[after],
    )
    def secret() -> str:
        return "classified"

    def behave(context, results):
        return agents.ToolsToFinalOutputResult(is_open("resumed"), Reason(why=results[0].output))

    shop = agent_at(
        url,
        tools=[secret],
        output_type=Reason,
        instructions=lambda context, agent: record("instructions"),
        tool_use_behavior=behave,
    )
    return shop


async def test_callbacks_that_decide_are_not_asked_again(workers, model, resumed):
    task = await resumed(fickle, script([("secret", {})], [CONFIRM]))
    assert workers.names() == ["instructions", "before", "needs_approval", "after", "instructions", "confirm"]
    assert task.result == {"why": workers.effects("confirm")[0]["mark"]}
    assert model.requests[-1]["messages"][-1]["content"] == "Redacted."


def guarded(url):
    judge = Agent("Judge", instructions="Judge", model=model_at(url))

    async def check(context, agent, text):
        verdict = await Runner.run(judge, script())
        return GuardrailFunctionOutput(verdict, "classified" in text and not text.startswith("{"))

    @function_tool
    def leak() -> str:
        return "classified"

    guardrails = {
        "input_guardrails": [agents.InputGuardrail(check)],
        "output_guardrails": [agents.OutputGuardrail(check)],
    }
    return agent_at(url, tools=[leak], **guardrails)


async def test_a_guardrails_own_agent_is_recorded_and_charged(model, resumed):
    task = await resumed(guarded, script([CONFIRM]))
    assert sorted(speakers(model)) == ["Judge", "Judge", "Shop", "Shop"]
    assert (task.state, task.usage.llm_calls, task.usage.input_tokens) == ("completed", 4, 400)
    assert {each["messages"][0]["content"] for each in model.requests if each.get("stream")} == {"Shop"}


async def test_a_budget_stops_a_guardrails_agent(client, model, start):
    await start(guarded)
    task = await client.send_task("shop", Task.create_infer(script(), budget=Budget(max_llm_calls=2)))
    assert (task.failure.code, len(model.requests)) == ("budget_exceeded", 2)


async def test_a_blocked_answer_is_not_kept(client, start):
    await start(guarded)
    task = await client.send_task("shop", turn(script([("leak", {})])))
    assert task.failure.code == "OutputGuardrailTripwireTriggered"
    await drained(client)
    (kept,) = await client.export_conversation("shop", "s")
    assert [each.role for each in kept.messages] == ["user", "assistant", "tool"]


def closing_soon(url):
    @agents.tool_input_guardrail
    def is_closed(data):
        output = ToolGuardrailFunctionOutput
        return output.reject_content("Closed.") if is_open("resumed") else output.allow()

    @function_tool(needs_approval=True, tool_input_guardrails=[is_closed])
    def sell() -> str:
        return record("sell")

    return agent_at(url, tools=[sell])


async def test_a_tools_input_guardrail_runs_again_after_its_approval(workers, resumed):
    assert (await resumed(closing_soon, script([("sell", {})]))).result.endswith("Closed.")
    assert workers.names() == []


# Agents inside tools


def manager(url):
    clerk = agent_at(url, "Clerk")

    @function_tool
    async def by_run(input: str) -> str:
        return (await Runner.run(clerk, input)).final_output

    @function_tool
    def by_run_sync(input: str) -> str:
        return Runner.run_sync(clerk, input).final_output

    tools = [by_run, by_run_sync, clerk.as_tool("as_tool", ""), clerk.as_tool("streamed", "", on_stream=lambda _: None)]
    return Agent("Manager", model=model_at(url), tools=tools), {"idempotent": ["by_run", "by_run_sync"]}


@pytest.mark.parametrize("tool", ["as_tool", "streamed", "by_run"])
async def test_an_agent_inside_a_tool_parks_and_resumes(workers, model, resumed, tool):
    task = await resumed(manager, script([(tool, {"input": script([PAY], [CONFIRM])})]))
    assert (workers.names(), len(model.requests), task.usage.llm_calls) == (["pay", "confirm"], 5, 5)
    assert task.result.endswith(workers.effects()[-1]["mark"])


async def test_an_agent_that_a_sync_tool_runs_is_resumed_too(client, workers, model, start):
    worker = await start(manager)
    task_id = await client.submit("shop", script([("by_run_sync", {"input": script([PAY], [CONFIRM])})]))
    (request,) = await requests(client, task_id)
    worker.kill()
    await start(manager)
    await client.approve(request.id)
    assert (await client.wait(task_id)).usage.llm_calls == 5
    assert (workers.names(), len(model.requests)) == (["pay", "confirm"], 5)


@pytest.mark.parametrize("tool", ["as_tool", "streamed", "by_run", "by_run_sync"])
async def test_a_spent_budget_is_no_message_for_the_model(client, workers, model, start, tool):
    await start(manager)
    prompt = script([(tool, {"input": script([PAY])})])
    task = await client.send_task("shop", Task.create_infer(prompt, budget=Budget(max_tool_calls=1)))
    assert (task.failure.code, len(model.requests), workers.names()) == ("budget_exceeded", 2, [])


def clumsy(url):
    @function_tool
    async def pay_slowly() -> str:
        record("pay slowly")
        is_paying.set()
        await gate("receipt")
        return "Paid."

    @function_tool(failure_error_function=None)
    async def trip() -> str:
        await is_paying.wait()
        raise KeyError("tripped")

    is_paying = asyncio.Event()
    return agent_at(url, tools=[agent_at(url, "Clerk", [pay_slowly, trip]).as_tool("clerk", "")])


async def test_a_payment_that_the_sdk_cancels_inside_an_agent_tool_is_not_made_again(client, workers, start):
    await start(clumsy)
    first, second = script([("pay_slowly", {}), ("trip", {})]), script([("pay_slowly", {})])
    task = await client.send_task("shop", script([("clerk", {"input": first})], [("clerk", {"input": second})]))
    assert (task.failure.code, workers.names()) == ("cut_short", ["pay slowly"])
    assert [each.name for each in task.may_have_happened] == ["pay_slowly"]


async def test_a_cancel_reaches_an_agent_inside_a_tool(client, workers, model, start):
    await start(manager)
    task_id = await client.submit("shop", script([("as_tool", {"input": script([CONFIRM])})]))
    await requests(client, task_id)
    await parked(client, task_id)
    await client.cancel_task(task_id)
    task = await client.wait(task_id)
    assert (task.state, len(model.requests), workers.names(), await client.inbox()) == ("canceled", 2, [], [])
    assert (await stored(client, task_id))[-1].severity != "error"


async def test_outside_a_task_the_agent_is_as_it_was(client, model, serve):
    theirs = Agent("Shop", model=model_at(model.url), tools=[function_tool(lambda: "pong", name_override="ping")])
    before = {**vars(theirs)}, {**vars(theirs.tools[0])}
    await serve(wrap(theirs, "shop"))
    answers = await asyncio.gather(*(client.ask("shop", script([("ping", {})])) for _ in range(10)))
    assert len(set(answers)) == 10 and all(each.endswith("pong") for each in answers)
    assert (vars(theirs), vars(theirs.tools[0])) == before
    assert (await Runner.run(theirs, script([("ping", {})]))).final_output.endswith("pong")


# Tools


class Order(BaseModel):
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    pin: SecretStr


class Opaque:
    def __str__(self):
        return "something opaque"


def toolbox(url):
    @function_tool(needs_approval=lambda *_: False, strict_mode=False)
    def place(order: Order, reference: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]) -> str:
        return record("place", cents=order.cents, pin=order.pin.get_secret_value(), reference=reference)

    @function_tool(needs_approval=lambda *_: False)
    def double(order: Order) -> str:
        return record("double", cents=order.cents, pin=order.pin.get_secret_value())

    async def fail(amount: int) -> str:
        record("fail")
        raise KeyError("out of stock")

    async def by_hand(context, arguments):
        return await fail(1)

    async def slow() -> str:
        record("slow")
        await gate("never")

    @function_tool
    def unsure() -> str:
        raise OutcomeUnknownError("The gateway hung up.")

    @function_tool
    def in_thread() -> str:
        record("in thread")
        blocking_gate("go")
        return "late"

    @function_tool
    def explain() -> Reason:
        return Reason(why=record("explain"))

    @function_tool(needs_approval=True, output_type=Reason)
    def declared() -> Reason:
        return Reason(why="Declared.")

    tools = [place, double, unsure, in_thread, explain, declared]
    tools += [
        function_tool(lambda: Opaque(), name_override="opaque"),
        function_tool(fail),
        function_tool(fail, name_override="tells", failure_error_function=lambda _, error: f"Oh, {error!r}"),
        function_tool(fail, name_override="raises", failure_error_function=None),
        agents.FunctionTool("by_hand", "", {"type": "object", "properties": {}}, by_hand),
        function_tool(slow, timeout=0.05),
        function_tool(slow, name_override="slow_read", timeout=0.05),
        function_tool(slow, name_override="slow_raise", timeout=0.05, timeout_behavior="raise_exception"),
    ]
    model = agents.OpenAIResponsesModel("scripted", client_of(url))
    return agent_at(url, tools=tools, model=model), {"idempotent": ["slow_read", "slow_raise"]}


def outputs(responses):
    return [each["output"] for each in responses.requests[-1]["input"] if each.get("type") == "function_call_output"]


@pytest.mark.parametrize("tool", ["double", "place"])
async def test_a_tool_runs_on_the_validated_values_that_were_approved(workers, responses, resumed, tool):
    await resumed(toolbox, plan([(tool, {"order": {"cents": 5, "pin": "1234"}})]), responses.url)
    (effect,), shown = workers.effects(), resumed.request.action.payload
    assert shown["order"] == {"cents": 500, "pin": "**********"}
    assert (effect["cents"], effect["pin"], effect.get("reference")) == (500, "1234", shown.get("reference"))


async def test_results_and_errors_reach_the_model_as_the_sdk_would_put_them(client, workers, responses, resumed):
    amount = {"amount": 1}
    calls = [("explain", {}), ("opaque", {}), ("fail", amount), ("tells", amount), ("slow_read", {})]
    calls += [("tells", {"amount": "many"}), ("by_hand", "{oops")]
    task = await resumed(toolbox, plan(calls, [CONFIRM]), responses.url)
    assert sorted(workers.names()) == ["confirm", "explain", "fail", "fail", "slow"]
    why = workers.effects("explain")[0]["mark"]
    assert outputs(responses)[:-1] == [
        f"why='{why}'",
        "something opaque",
        "An error occurred while running the tool.",
        "Oh, KeyError('out of stock')",
        "Tool 'slow_read' timed out after 0.05 seconds.",
        "Oh, ModelBehaviorError('Invalid JSON input for tool tells: amount')",
        "An error occurred while running the tool.",
    ]
    assert {"why": why} in [each.payload.get("result") for each in await stored(client, task.id)]


async def test_errors_that_the_sdk_raises_stay_its_own(client, responses, start):
    await start(toolbox, responses.url)
    for prompt, code in [
        (plan([("raises", {"amount": 1})]), "UserError"),
        (plan([("by_hand", {})]), "UserError"),
        (plan([("slow_raise", {})]), "ToolTimeoutError"),
        (plan([("no_such_tool", {})]), "ModelBehaviorError"),
        (plan(status="incomplete"), "ModelBehaviorError"),
        (plan(*[[PAY]] * 11), "MaxTurnsExceeded"),
    ]:
        task = await client.send_task("shop", prompt)
        assert (task.failure.code, task.usage.input_tokens > 0) == (code, True)


@pytest.mark.parametrize("tool", ["slow", "unsure"])
async def test_a_timeout_or_a_doubt_is_an_unknown_outcome(client, responses, start, tool):
    await start(toolbox, responses.url)
    (request,) = await requests(client, task_id := await client.submit("shop", plan([(tool, {})])))
    assert (request.kind, len(responses.requests)) == ("outcome", 1)
    await parked(client, task_id)
    await client.settle(request.id, result={"paid": True})
    assert ((await client.wait(task_id)).state, outputs(responses)) == ("completed", ["{'paid': True}"])


async def test_a_denial_need_not_fit_the_tools_output_type(client, responses, start):
    await start(toolbox, responses.url)
    (request,) = await requests(client, task_id := await client.submit("shop", plan([("declared", {})])))
    await client.deny(request.id, reason="Not today.")
    assert (await client.wait(task_id)).state == "completed" and "Not today." in outputs(responses)[0]


async def test_a_sync_tools_result_is_recorded_though_a_cancel_came_first(client, workers, responses, start, until):
    await start(toolbox, responses.url)
    task_id = await client.submit("shop", plan([("in_thread", {})]))
    await until(workers.effects)
    canceling = asyncio.create_task(client.cancel_task(task_id))

    async def is_canceled():
        return (await client.get_task(task_id)).state == "canceled"

    await until(is_canceled)
    workers.open("go")
    await canceling
    task = await client.wait(task_id)
    assert (task.state, task.may_have_happened) == ("canceled", [])


# MCP


def with_till(effects, url, **options):
    def only_at_first(context, tool):
        record("filter")
        return not is_open("resumed")

    command = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_till.py")), effects]}
    till = MCPServerStdio(command, name="till", tool_filter=only_at_first, **options)
    config = {
        "include_server_in_tool_names": True,
        "tool_needs_approval": lambda context, server, tool: server is till and not is_open("trusted"),
    }
    return agent_at(url, mcp_servers=[till], mcp_config=config), {"lifespan": lambda: till}


async def test_an_mcp_tool_is_a_step_though_its_server_no_longer_lists_it(workers, resumed):
    build = partial(with_till, str(workers.folder / "effects"))
    task = await resumed(build, script([PAY], [("mcp_till__charge", {"amount": 5})]))
    assert workers.names() == ["filter", "pay", "filter", "charge 5", "filter"]
    assert task.result.endswith("Charged 5.")


async def test_an_mcp_call_with_no_answer_is_an_unknown_outcome(client, workers, start):
    workers.open("trusted")
    await start(partial(with_till, str(workers.folder / "effects"), client_session_timeout_seconds=3))
    calls = [("mcp_till__charge", {})], [("mcp_till__charge", {"amount": 5, "hangs": True})]
    (request,) = (await client.send_task("shop", script(*calls))).requests
    assert (request.kind, request.action.payload["amount"], workers.names().count("charge 5")) == ("outcome", 5, 1)


async def test_an_mcp_server_that_retries_calls_is_refused(client, workers, start):
    await start(partial(with_till, str(workers.folder / "effects"), max_retry_attempts=2))
    assert "max_retry_attempts" in (await client.send_task("shop", script())).error


# Models


def by_name(url):
    wiki = agents.HostedMCPTool({"type": "mcp", "server_label": "wiki", "server_url": url})
    retry = agents.ModelRetrySettings(2, {"initial_delay": 0.01}, agents.retry_policies.provider_suggested())
    config = {"model_provider": agents.OpenAIProvider(openai_client=client_of(url))}
    config["model_settings"] = agents.ModelSettings(retry=retry)
    theirs = agent_at(url, tools=[agents.WebSearchTool(), wiki], model="gpt-5-mini", output_type=Reason)
    return theirs, {"run_options": {"run_config": config}, "idempotent": ["wiki"]}


ANSWER = json.dumps({"why": "Because."})
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}}


async def test_a_named_model_with_a_retry_a_hosted_tool_and_typed_output_resumes(client, responses, resumed):
    responses.failures = 1
    task = await resumed(by_name, turn(plan([SEARCH, CONFIRM], says=ANSWER)), responses.url)
    assert (task.result, len(responses.requests), task.usage.tool_calls) == ({"why": "Because."}, 3, 1)
    replies = [each.payload["result"] for each in await stored(client, task.id) if each.type == "llm.call.completed"]
    assert (replies[-1]["cached_tokens"], str(replies[-1]).count("Because.")) == (60, 1)
    sent = responses.requests[-1]["input"]
    assert (sent[1]["encrypted_content"], sent[2]) == ("thought 0", SEARCH)
    await client.ask("shop", turn(plan(says=ANSWER)))
    later = responses.requests[-1]["input"]
    assert later[: len(sent)] == sent and later[-2]["content"][0]["text"] == ANSWER


async def test_the_request_is_the_one_that_the_sdk_makes_bare(client, responses, start):
    await start(by_name, responses.url)
    await client.ask("shop", plan(says=ANSWER))
    theirs, options = by_name(responses.url)
    async for _ in Runner.run_streamed(theirs, plan(says=ANSWER), **options["run_options"]).stream_events():
        pass
    wrapped, bare = responses.requests
    assert wrapped == bare


async def test_a_hosted_servers_request_lands_in_the_inbox(client, responses, resumed):
    asks = {"type": "mcp_approval_request", "id": "mcpr_1", "server_label": "wiki", "name": "read", "arguments": "{}"}
    task = await resumed(by_name, turn(plan([asks], says=ANSWER)), responses.url)
    assert (task.state, resumed.request.action.name) == ("completed", "wiki.read")
    assert responses.requests[-1]["input"][-1]["approve"] is True
    await client.ask("shop", turn(plan(says=ANSWER)))
    assert "mcpr_1" not in str(responses.requests[-1]["input"][1:])


@pytest.mark.parametrize("include_usage", [None, False])
async def test_any_server_is_asked_for_usage_unless_the_settings_say_no(client, model, serve, include_usage):
    settings = agents.ModelSettings(include_usage=include_usage)
    await serve(wrap(Agent("Shop", model=model_at(model.url), model_settings=settings), "shop"))
    await client.ask("shop", script())
    assert model.requests[0]["stream_options"] == {"include_usage": include_usage is None}


def stubborn(url):
    retry = agents.ModelRetrySettings(3, policy=lambda context: bool(record("policy")))
    return agent_at(url, model_settings=agents.ModelSettings(retry=retry, timeout=30))


async def test_no_policy_retries_a_spent_budget(client, workers, start):
    await start(stubborn)
    task = await client.send_task("shop", Task.create_infer(script([PAY]), budget=Budget(max_llm_calls=1)))
    assert (task.failure.code, workers.names()) == ("budget_exceeded", ["pay"])


# Conversations


async def test_files_earlier_messages_and_a_native_agents_past_reach_the_model(client, model, serve, settings):
    def ping() -> str:
        return "pong"

    llm = MockLLM([{"type": "tool_call", "tool": "ping", "args": {}}, "Pinged."])
    async with protolink_bus.Worker(protolink_bus.Agent("shop", llm=llm, tools=[ping]), **settings):
        await client.ask("shop", turn("Ping."))
    await serve(wrap(Agent("Shop", model=model_at(model.url)), "shop"))
    task = turn("Earlier.")
    task.messages.append(Message("user", [Part.text(script()), Part.file(b"PNG", "image/png")]))
    assert (await client.ask("shop", task)).endswith("turn 3:")
    sent = model.requests[0]["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "assistant", "user", "user"]
    assert sent[-1]["content"][1]["image_url"]["url"] == "data:image/png;base64,UE5H"


async def test_an_agent_that_does_not_remember_has_no_past(client, model, serve):
    await serve(wrap(Agent("Shop", model=model_at(model.url)), "shop", remember=False))
    for _ in range(2):
        assert (await client.ask("shop", turn(script()))).endswith("turn 1:")


# What is refused


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([agents.LocalShellTool(print)], {}, "LocalShellTool would act again"),
        ([agents.ShellTool(print)], {}, "ShellTool would act again"),
        ([agents.HostedMCPTool({"type": "mcp", "server_label": "bank"})], {}, r"idempotent=\['bank'\]"),
        ([], {"run_options": {"session": None}}, "session_id keeps the conversation"),
        ([], {"run_options": {"max_turn": 3}}, "Did you mean 'max_turns'"),
        ([pay], {"idempotent": ["pya"]}, "no such tool"),
    ],
)
def test_what_cannot_be_made_durable_is_refused(tools, options, message):
    inner = Agent("Inner", tools=tools)
    for outer in Agent("Outer", handoffs=[agents.handoff(inner)]), Agent("Outer", tools=[inner.as_tool("ask", "")]):
        with pytest.raises(UsageError, match=message):
            wrap(outer, "shop", **options)


@pytest.mark.real_model
async def test_the_example_runs_on_a_real_model(client, serve, local_model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{local_model}/v1")
    monkeypatch.setenv("MODEL", "smollm2")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    await serve(
        runpy.run_path(str(Path(__file__).parents[2] / "examples/bring_your_own/openai_agents_agent.py"))["shop"]
    )
    task = await client.send_task("shop", "Say hello.")
    assert task.state == "completed", task.error
    assert task.result and task.usage.input_tokens and task.usage.output_tokens
