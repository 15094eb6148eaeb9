"""Rate limits, and what calls cost however they end."""

import time

import pytest

from protolink_bus import Agent, Budget, Task
from protolink_bus.errors import WaitTimeoutError
from protolink_bus.llm import RetryPolicy
from protolink_studio.mesh.metrics import Metrics
from tests.inference.scripts import events
from tests.llm.fakes import WIRE_APIS, Say, error

PRICES = {"input_cost_per_million": 1e6, "output_cost_per_million": 2e6}


async def totals(client):
    metrics = Metrics()
    async for event in client.stored_events(follow=False):
        metrics.add(event)
    return metrics.report("15m", "model", None, time.time())["total"]


@pytest.mark.parametrize("linger", [0, 5], ids=["parked", "in memory"])
async def test_a_429_holds_back_the_other_calls_to_that_model(client, serve, until, fake, model, linger):
    fake.script = [error(429, "Slow down.", {"Retry-After": "1"})]
    same, other = Agent("same", llm=model("openai")), Agent("other", llm=model("openai", model="n"))
    await serve(Agent("a", llm=model("openai")), same, other, linger=linger)
    first = await client.submit("a", "first")
    await until(lambda: events(client, first, "timer.started"))
    held = [await client.submit("same", "second") for _ in range(3)]
    [refused] = await events(client, first, "llm.call.failed")
    for id in first, *held:
        assert (await client.wait(id)).result == "Hi there."
        started = (await events(client, id, "llm.call.started"))[-1]
        assert (started.timestamp - refused.timestamp).total_seconds() > 0.9
    assert len(fake.bodies) == 5


async def test_a_long_hold_takes_no_slot_spares_other_models_and_can_be_cancelled(client, serve, until, fake, model):
    fake.script = [error(429, "Slow down.", {"Retry-After": "1800"})]
    llm, other = model("openai", retry=RetryPolicy(max_delay=1800)), Agent("other", llm=model("openai", model="n"))
    worker = await serve(Agent("a", llm=llm), other, max_concurrency=1, linger=0)
    first = await client.submit("a", "first")
    await until(lambda: events(client, first, "timer.started"))
    held = await client.submit("a", "second")
    await until(lambda: events(client, held, "context.prepared"))
    assert await client.ask("other", "third") == "Hi there."
    await until(lambda: not worker._running)
    await client.cancel_task(held)
    assert (task := await client.wait(held, until_end=True)).state == "canceled" and not task.usage.llm_calls
    assert [body["model"] for body in fake.bodies] == ["m", "n"]


async def test_calls_that_stood_in_line_are_held_too(client, serve, until, fake, model):
    llm = model("openai", max_concurrency=1, retry=RetryPolicy(max_delay=1800))
    fake.script = [Say("Once", end="hang"), error(429, "Slow down.", {"Retry-After": "1800"})]
    await serve(Agent("a", llm=llm), Agent("other", llm=model("openai", model="n")))
    ids = []
    for prompt in "abc":
        ids.append(await client.submit("a", prompt))
        await until(lambda: events(client, ids[-1], "llm.call.started"))
    await until(lambda: fake.bodies)
    await client.cancel_task(ids[0])
    await until(lambda: events(client, ids[1], "timer.started"))
    await client.ask("other", "later")
    assert [body["model"] for body in fake.bodies] == ["m", "m", "n"]
    await client.cancel_task(ids[2])
    assert not (await client.wait(ids[2], until_end=True)).usage.input_tokens


@pytest.mark.parametrize(
    ("provider", "prices", "cost"),
    [
        ("anthropic", {}, 4 + 5 * 0.1 + 2 * 1.25 + 14),
        ("anthropic", {"cache_write_cost_per_million": 2e6, "cached_cost_per_million": 0}, 4 + 2 * 2 + 14),
        ("openai", {"cached_cost_per_million": 0.5e6}, 6 + 5 * 0.5 + 14),
        ("vllm", {}, 11 + 14),
    ],
)
async def test_cached_tokens_are_priced_as_cached(client, serve, model, provider, prices, cost):
    await serve(Agent("a", llm=model(provider, **PRICES, **prices)))
    usage = (await client.send_task("a", "go")).usage
    assert (usage.input_tokens, usage.cached_tokens) == (11, 5)
    assert (await totals(client))["cost"] == {"USD": pytest.approx(cost)}


@pytest.mark.parametrize("api", WIRE_APIS)
async def test_a_cancelled_call_is_counted(client, serve, until, fake, model, api):
    fake.script = [Say("word " * 80, end="hang")]
    worker = await serve(Agent("a", llm=model(api, **PRICES)))
    id = await client.submit("a", "text " * 400)
    [execution] = await until(lambda: list(worker._running.values()))
    await until(lambda: any(len("".join(each.partial or ())) == 400 for each in execution.steps.in_flight.values()))
    await client.cancel_task(id)
    usage, total = (await client.wait(id, until_end=True)).usage, await totals(client)
    assert usage.output_tokens == 100 and usage.input_tokens in ([11] if api == "anthropic" else range(500, 550))
    assert (total["count"], total["failures"], total["input_tokens"]) == (1, 0, usage.input_tokens)
    assert total["cost"]["USD"] > 200


async def test_a_broken_or_refused_reply_is_counted_and_a_request_that_was_turned_away_is_not(
    client, serve, fake, model
):
    fake.script = [error(503, "Busy."), Say("word " * 8, end="drop"), Say("No", end="refusal")]
    await serve(Agent("a", llm=model("anthropic", retry=RetryPolicy(initial_delay=0))))
    usage = (await client.send_task("a", "go")).usage
    assert (usage.llm_calls, usage.input_tokens, usage.output_tokens) == (3, 22, 10 + 7)


async def test_calls_that_time_out_spend_the_budget(client, serve, until, fake, model):
    fake.script = [Say("word " * 80, end="hang") for _ in range(3)]
    agent = Agent("a", llm=model("vllm"))

    @agent.handler
    async def work(task, run):
        for number in range(3):
            with pytest.raises(WaitTimeoutError):
                await run.wait_for(run.infer(f"{number} " * 400), 0.3)

    await serve(agent)
    task = await client.send_task("a", Task.create_infer("go", budget=Budget(max_input_tokens=100)))
    assert task.failure.code == "budget_exceeded" and task.usage.llm_calls == 1
