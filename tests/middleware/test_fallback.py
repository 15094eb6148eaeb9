"""`llm=[primary, backup]`."""

import pytest

from protolink_bus import Agent, Budget, MockLLM
from protolink_bus.errors import UsageError
from protolink_bus.llm import ChatMessage, ContextOverflowError, RetryPolicy
from protolink_bus.llm.errors import RefusalError
from tests.crash.checks import parked
from tests.inference.scripts import session
from tests.middleware.making import Model, failure

SLOW = RetryPolicy(initial_delay=100, max_delay=1000, max_attempts=3)


async def asked(mesh, task):
    events = await mesh.events(task, "llm.call.started", "timer.started")
    return [each.payload.get("model", "wait") for each in events]


@pytest.mark.parametrize("status", [503, 429, 401, 404, 400])
async def test_the_backup_is_asked_at_once_and_each_attempt_has_its_price(mesh, status):
    primary = Model("big", failure(status), retry=SLOW, input_cost_per_million=9)
    await mesh.serve(Agent("a", llm=[primary, Model("small", "Hello.", input_cost_per_million=1)]))
    task = await mesh.client.send_task("a", "Hi")
    assert (task.result, task.usage.llm_calls, await asked(mesh, task)) == ("Hello.", 2, ["big", "small"])
    started = [each.payload for each in await mesh.events(task, "llm.call.started")]
    assert [(each["price"]["input"], each.get("backup")) for each in started] == [(9, None), (1, True)]


async def test_each_model_keeps_its_schedule_through_parks(mesh):
    primary, backup = Model("big", failure(503), retry=SLOW), Model("small", failure(500), failure(401), retry=SLOW)
    await mesh.serve(Agent("a", llm=[primary, backup]))
    task_id = await mesh.client.submit("a", "Hi")
    await parked(mesh.client, task_id)
    await mesh.skip(301)
    assert await asked(mesh, task_id) == ["big", "small", "wait", "big", "small", "wait", "big"]
    assert (await mesh.client.get_task(task_id)).failure.message == "status 503"
    assert (len(primary.requests), len(backup.requests)) == (3, 2)


async def test_a_model_that_is_held_back_is_skipped_at_no_cost(mesh):
    primary = Model("big", failure(429, retry_after=20), "big again")
    agent = Agent("a", llm=[primary, Model("small", "small")], budget=Budget(max_llm_calls=2))

    @agent.handler
    async def handle(task, run):
        return [await run.infer("Hi"), await run.sleep(int(task.prompt))][0]

    await mesh.serve(agent)
    assert await mesh.client.ask("a", "0") == "small"
    task_id = await mesh.client.submit("a", "60")
    await parked(mesh.client, task_id)
    await mesh.skip(61)  # the hold is over when it resumes
    task = await mesh.client.get_task(task_id)
    assert (task.result, task.usage.llm_calls, len(primary.requests)) == ("small", 1, 1)
    assert await mesh.client.ask("a", "0") == "big again"


async def test_a_refusal_is_not_taken_to_the_backup(mesh):
    await mesh.serve(Agent("a", llm=[Model("big", RefusalError("No.")), backup := Model("small", "Yes.")]))
    assert ((await mesh.client.send_task("a", "Hi")).failure.message, backup.requests) == ("No.", [])


def short_only(request):
    is_long = sum(len(each.content) for each in request.messages) > 5000
    return ContextOverflowError("Too long.") if is_long else "word " * 300


def summaries(*models):
    return [each for model in models for each in model.requests if "Summarize" in each.messages[0].content]


async def test_a_conversation_that_the_primary_cannot_take_is_shortened(mesh):
    primary, backup = Model("big", short_only), Model("small", "small")
    await mesh.serve(Agent("a", llm=[primary, backup]))
    for _ in range(6):
        assert (await mesh.client.ask("a", "More.", **session())).startswith("word")
    assert summaries(primary) and backup.requests == []


@pytest.mark.parametrize(("status", "is_shortened"), [(503, False), (401, True)])
async def test_a_conversation_is_shortened_for_the_backup_only_if_the_primary_is_gone(mesh, status, is_shortened):
    primary, backup = Model("big", failure(status), retry=RetryPolicy(max_attempts=1)), Model("small", short_only)
    await mesh.serve(Agent("a", llm=[primary, backup]))
    states = [(await mesh.client.send_task("a", "More.", **session())).state for _ in range(6)]
    assert bool(summaries(backup)) == is_shortened == ("failed" not in states)


async def test_the_same_model_under_another_login_gets_and_leaves_no_reasoning(mesh):
    def said(login):
        return ChatMessage("assistant", login, native={"custom:m": {"signed": login}})

    primary, twin = Model("m", said("ours"), failure(503), said("ours")), Model("m", said("theirs"))
    await mesh.serve(Agent("a", llm=[primary, twin]))
    assert [await mesh.client.ask("a", "Hi", **session()) for _ in range(3)] == ["ours", "theirs", "ours"]
    assert not any(each.native for each in twin.requests[0].messages)
    assert [each.native for each in primary.requests[-1].messages if each.native] == [said("ours").native]


async def test_a_task_that_waited_before_there_was_a_backup_goes_on(mesh):
    worker = await mesh.serve(Agent("a", llm=Model("big", failure(503), retry=SLOW)))
    task_id = await mesh.client.submit("a", "Hi")
    await parked(mesh.client, task_id)
    await worker.stop()
    await mesh.serve(Agent("a", llm=[Model("big", "big", retry=SLOW), Model("small", "small")]))
    await mesh.skip(101)
    assert (await mesh.client.get_task(task_id)).result == "big"


def test_the_window_is_the_smallest_that_is_known():
    models = [MockLLM(context_window=9000), "mock", MockLLM(context_window=4000)]
    assert Agent("a", llm=models).llm.context_window == 4000


@pytest.mark.parametrize("models", [[], [MockLLM(), None]])
def test_a_list_must_hold_models(models):
    with pytest.raises(UsageError, match="one or more models"):
        Agent("a", llm=models)
