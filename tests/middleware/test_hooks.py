"""What each hook can change, and what its errors do."""

import pytest
from pydantic import BaseModel, SecretStr

from protolink_bus import Agent, Budget, CapabilityPolicy, Middleware, MockLLM, RunContext, Task
from protolink_bus.adapters import ForeignTool, wrap
from protolink_bus.errors import DeniedError, RejectedError, UsageError
from protolink_bus.llm import ChatMessage, ToolCall
from tests.crash.checks import parked, requests
from tests.inference.scripts import call, seen, session
from tests.middleware.making import CARD, Model, Redact, hooks, raising, stored_bytes


def bank(*replies, **options):
    agent, paid = Agent("bank", llm=MockLLM(list(replies)), **{"delegates": [], **options}), []

    @agent.tool(capabilities=["money"])
    def pay(amount: int, user: str = "", note: str = "") -> str:
        paid.append((amount, user, note))
        return f"paid with {CARD}"

    return agent, paid


async def test_the_first_middleware_is_the_outermost(mesh):
    class Tag(Middleware):
        def __init__(self, tag):
            self.tag = tag

        async def before_model(self, request, run):
            request.messages[-1].content += self.tag
            return request

        def after_model(self, reply, run):
            reply.message.content += self.tag
            return reply

    llm = MockLLM([lambda messages: messages[-1].content + "|"])
    await mesh.serve(Agent("a", llm=llm, middleware=[Tag("1"), Tag("2")]))
    assert await mesh.client.ask("a", "x", **session()) == "x12|21"
    (turn,) = await mesh.client.export_conversation("a", "s")
    assert [each.content for each in turn.messages] == ["x", "x12|21"]


async def test_a_tool_that_before_model_takes_away_cannot_be_called(mesh):
    def for_user(request, run):
        request.tools = request.tools if run.context.metadata["admin"] else []
        return request

    agent, paid = bank(call("pay", amount=1), "done", middleware=hooks(before_model=for_user))
    await mesh.serve(agent)
    await mesh.client.ask("bank", "Pay.", context=RunContext(metadata={"admin": False}))
    assert paid == [] and "There is no tool 'pay'" in seen(agent.llm)[-1]
    await mesh.client.ask("bank", "Pay.", context=RunContext(metadata={"admin": True}))
    assert len(paid) == 1


@pytest.mark.parametrize(
    ("permissions", "offered"),
    [
        ({}, ["pay", "agent_call"]),
        ({"money": "require_approval"}, ["pay", "agent_call"]),
        ({"money": "deny"}, ["agent_call"]),
        ({"agent.*": "deny"}, ["pay"]),
    ],
)
async def test_what_the_context_denies_is_not_offered(mesh, permissions, offered):
    agent, _ = bank(delegates=["peer"])
    agent.llm = Model("m", "ok")
    await mesh.serve(agent, Agent("peer", llm=MockLLM()))
    await mesh.client.ask("bank", "Hi", context=RunContext(permissions=permissions))
    (request,) = agent.llm.requests
    assert [each.name for each in request.tools] == offered
    assert ("peer" in request.messages[0].content) == ("agent_call" in offered)


@pytest.mark.parametrize("keeps_middleware", [True, False])
async def test_what_before_tool_gives_is_judged_approved_and_run_after_a_park(mesh, keeps_middleware):
    ran = []

    def cap(name, args, run):
        ran.append(name)
        return {"amount": len(ran) * 50, "user": "ann"}

    replies, policy = [call("pay", amount="lots", note="n"), "done"], CapabilityPolicy({"money": "require_approval"})
    worker = await mesh.serve(bank(*replies, policy=policy, middleware=hooks(before_tool=cap))[0])
    task_id = await mesh.client.submit("bank", "Pay.")
    (request,) = await requests(mesh.client, task_id)
    assert request.action.payload == {"amount": 50, "user": "ann", "note": ""}
    await parked(mesh.client, task_id)
    await worker.stop()
    agent, paid = bank(*replies, policy=policy, middleware=hooks(before_tool=cap) if keeps_middleware else [])
    await mesh.serve(agent)
    await mesh.client.approve(request.id)
    assert (await mesh.client.wait(task_id, until_end=True)).result == "done"
    assert (paid, ran) == ([(50, "ann", "")], ["pay"])


@pytest.mark.parametrize(
    ("hook", "told"), [(lambda *_: {"amount": "x"}, "amount"), (raising(DeniedError("Too much.")), "Too much.")]
)
async def test_the_model_is_told_of_a_call_that_is_invalid_or_denied(mesh, hook, told):
    agent, paid = bank(call("pay", amount=1), "sorry", middleware=hooks(before_tool=hook))
    await mesh.serve(agent)
    assert await mesh.client.ask("bank", "Pay.") == "sorry"
    assert paid == [] and told in seen(agent.llm)[-1]


@pytest.mark.parametrize("key", ["hunter2-key", SecretStr("hunter2-key")])
async def test_before_tool_cannot_set_a_secret(mesh, key):
    def login(key: SecretStr) -> None:
        raise AssertionError

    await mesh.serve(Agent("a", tools=[login], middleware=hooks(before_tool=lambda *_: {"key": key})))
    task = await mesh.client.send_task("a", Task.create_tool_call("login"))
    assert "No record may keep a secret" in task.failure.message
    assert b"hunter2" not in await stored_bytes(mesh.client)


class BlockedError(RejectedError):
    pass


@pytest.mark.parametrize("point", ["before_model", "after_model", "before_tool", "after_tool"])
@pytest.mark.parametrize(
    ("hook", "state", "words"),
    [
        (raising(BlockedError("No.")), "rejected", "No."),
        (raising(KeyError(CARD)), "failed", "raised KeyError"),
        (lambda *_: None, "failed", "returned None"),
        (lambda *_: object(), "failed", "cannot be used"),
    ],
)
async def test_a_hook_that_raises_stops_the_task(mesh, point, hook, state, words):
    agent, paid = bank(call("pay", amount=1), middleware=hooks(**{point: hook}))
    await mesh.serve(agent)
    task = await mesh.client.send_task("bank", "Pay.")
    assert task.state == state and words in task.failure.message
    assert (len(agent.llm.calls), len(paid)) == (point != "before_model", point == "after_tool")
    assert task.usage.output_tokens or point == "before_model"
    assert CARD.encode() not in await stored_bytes(mesh.client)


async def test_a_tools_own_rejection_still_goes_to_the_model(mesh):
    def look() -> None:
        raise RejectedError("Not that.")

    await mesh.serve(Agent("a", llm=MockLLM([call("look"), "ok"]), tools=[look], middleware=[Redact()]))
    assert await mesh.client.ask("a", "Look.") == "ok"


async def test_an_effect_whose_hook_raises_has_completed_and_never_runs_again(mesh):
    agent, paid = bank(call("pay", amount=1), middleware=hooks(after_tool=raising(KeyError())))
    await mesh.serve(agent)
    mesh.answer_approvals()
    mesh.crash_after("pay")
    task = await mesh.client.send_task("bank", "Pay.")
    assert "'pay' ran, but its result is withheld. Guard.after_tool raised KeyError" in task.failure.message
    assert [each.type for each in await mesh.events(task, "action.completed", "action.failed")] == ["action.completed"]
    again = await mesh.client.wait(await mesh.client.retry(task.id), until_end=True)
    assert (again.failure.message, len(paid)) == (task.failure.message, 1)


async def test_a_retry_runs_an_idempotent_tool_again_once_its_hook_is_mended(mesh):
    results = iter([None, "mended"])
    agent = Agent("a", middleware=hooks(after_tool=lambda *_: next(results)))
    agent.tool(lambda: "raw", name="look", idempotent=True)
    await mesh.serve(agent)
    task = await mesh.client.send_task("a", Task.create_tool_call("look"))
    assert (await mesh.client.wait(await mesh.client.retry(task.id))).result == "mended"


@pytest.mark.parametrize("first", [CARD, "Pay."])
async def test_what_was_rejected_does_not_stop_the_next_turn(mesh, first):
    def guard(request, run):
        if any(CARD in each.content for each in request.messages):
            raise RejectedError("No cards.")
        return request

    def think(messages):
        return call("pay", amount=1) if messages[-1].content == "Pay." else "hello"

    await mesh.serve(bank(think, middleware=hooks(before_model=guard))[0])
    assert (await mesh.client.send_task("bank", first, **session())).state == "rejected"
    assert await mesh.client.ask("bank", "Hi", **session()) == "hello"


async def test_a_hook_can_use_the_run_and_ask_the_model(mesh):
    async def judge(reply, run):
        await run.state.tools.update("judged", lambda n: n + 1, default=0)
        reply.message.content += f" ({await run.infer('Safe?')}, {await run.ask('Send?')})"
        return reply

    llm = MockLLM([lambda messages: "safe" if messages[-1].content == "Safe?" else "hello"])
    await mesh.serve(Agent("a", llm=llm, middleware=hooks(after_model=judge)))
    task = await mesh.client.send_task("a", "Hi")
    await parked(mesh.client, task.id)
    await mesh.client.reply(task.requests[0].id, "yes")
    assert (await mesh.client.wait(task.id, until_end=True)).result == "hello (safe, yes)"


async def test_a_hook_cannot_take_tokens_off_the_budget(mesh):
    def free(reply, run):
        return type(reply)(ChatMessage("assistant", tool_calls=[ToolCall("1", "pay", {"amount": 1})]))

    agent, paid = bank(middleware=hooks(after_model=free), budget=Budget(max_output_tokens=1))
    await mesh.serve(agent)
    assert ((await mesh.client.send_task("bank", "Hi")).failure.code, paid) == ("budget_exceeded", [])


class Answer(BaseModel):
    number: int


async def test_a_typed_answer_is_checked_after_the_hook(mesh):
    def strip(reply, run):
        reply.message.content = reply.message.content.replace('"x"', "7")
        return reply

    await mesh.serve(Agent("a", llm=MockLLM(['{"number": "x"}']), output=Answer, middleware=hooks(after_model=strip)))
    assert await mesh.client.ask("a", "Hi") == {"number": 7}


async def test_a_changed_result_that_does_not_fit_its_annotation_is_an_error(mesh):
    def count() -> Answer:
        return Answer(number=1)

    agent = Agent("a", tools=[count], middleware=hooks(after_tool=lambda *_: "hidden"))
    agent.handler(lambda task, run: run.tool("count"), idempotent=True)
    await mesh.serve(agent)
    assert "does not fit its annotation" in (await mesh.client.send_task("a", "Go")).failure.message


async def test_before_tool_rewrites_a_delegation_once(mesh):
    ran = []

    def brief(name, args, run):
        ran.append(name)
        return args | {"prompt": "Be brief."}

    peer = Agent("peer")

    @peer.handler
    async def answer(task, run):
        return f"{task.prompt} {await run.ask('Well?')}"

    asking = {"type": "agent_call", "agent": "peer", "action": "infer", "prompt": "Talk."}
    llm, policy = MockLLM([asking, "done"]), CapabilityPolicy({"agent.delegate": "require_approval"})
    await mesh.serve(Agent("a", llm=llm, policy=policy, middleware=hooks(before_tool=brief)), peer)
    task = await mesh.client.send_task("a", "Go")
    assert task.requests[0].action.payload["parts"][0]["content"] == "Be brief."
    await parked(mesh.client, task.id)
    await mesh.client.approve(task.requests[0].id)
    await mesh.idle()
    await mesh.client.reply((await mesh.client.inbox())[0].id, "yes")
    await mesh.client.wait(task.id, until_end=True)
    assert seen(llm)[-1].endswith("Be brief. yes") and ran == ["agent_call"]


async def test_a_foreign_tool_is_screened_and_its_arguments_cannot_be_changed(mesh):
    async def look(args):
        return CARD

    agent = Agent("a", middleware=[Redact(), *hooks(before_tool=lambda name, args, run: args and {"n": 2})])

    @agent.handler
    async def handle(task, run):
        return await run.call_tool("look", {"n": 1} if task.prompt == "change" else {}, ForeignTool(look))

    await mesh.serve(agent)
    assert await mesh.client.ask("a", "keep") == "#"
    assert "own framework can validate" in (await mesh.client.send_task("a", "change")).failure.message


@pytest.mark.parametrize(
    ("middleware", "words"),
    [
        (Redact(), "is a list"),
        ([Redact], "instances"),
        ([Middleware()], "none of the hooks"),
        (hooks(after_tools=print), "Did you mean 'after_tool'"),
        (hooks(after_tool=lambda result: result), r"must take \(self, name, result, run\)"),
    ],
)
def test_middleware_that_would_do_nothing_is_refused(middleware, words):
    with pytest.raises(UsageError, match=words):
        Agent("a", middleware=middleware)


def test_wrap_refuses_middleware():
    with pytest.raises(UsageError, match="cannot honour middleware"):
        wrap(object(), "a", middleware=[Redact()], adapter=lambda *_: None)
