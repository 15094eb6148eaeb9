"""Code that is changed under a waiting task either goes on from its records, or stops before it begins anything."""

import asyncio

import pytest

from protolink_bus import Agent, MockLLM, Run, Task
from tests.crash.checks import stored


def shop(handle, **options):
    agent = Agent("shop", **options)
    agent.handler(handle)
    return agent


async def test_a_changed_step_inside_a_tool_stops_the_task(client, deploy, asks, stopped):
    payments = []

    def clerk(text):
        agent = Agent("clerk")

        @agent.tool(idempotent=True)
        async def refund(run: Run) -> str:
            await run.step("pay", payments.append, text)
            return await run.ask("Anything else?")

        return agent

    await deploy(clerk("Refund"))
    task_id = await asks("clerk", Task.create_tool_call("refund"))
    await deploy(clerk("Your refund"))
    assert "recorded the step 'pay', and this code asks for the step 'pay' with other input" in await stopped(task_id)
    await deploy(clerk("Refund"))
    assert (await client.wait(task_id, until_end=True)).result == "yes"
    assert payments == ["Refund"]


async def test_a_verdict_is_tried_again_by_the_worker_that_gave_it(client, deploy, asks, stopped):
    effects, flag = [], "charge"

    async def handle(task, run):
        await run.step(flag, effects.append, flag)
        return await run.ask("Well?")

    await deploy(shop(handle))
    task_id, flag = await asks("shop"), "check"
    assert "It recorded the step 'charge', and this code asks for the step 'check'." in await stopped(task_id)
    flag = "charge"
    assert (await client.wait(task_id, until_end=True)).result == "yes"
    assert effects == ["charge"]
    assert [each.type for each in await stored(client, task_id)].count("task.blocked") == 1


def writer(prompts, calls):
    def echo(messages):
        calls.append(messages[-1].content)
        return f"about {messages[-1].content}"

    async def handle(task, run):
        drafts = [await run.infer(each) for each in prompts]
        return [*drafts, await run.ask("Well?")]

    return shop(handle, llm=MockLLM([echo]), delegates=[])


async def test_a_reworded_prompt_takes_the_record_at_its_place(deploy, asks, answer):
    await deploy(writer(["a sumary", "a title"], calls := []))
    task_id = await asks("shop")
    await deploy(writer(["a summary", "a title"], calls))
    assert (await answer(task_id)).result == ["about a sumary", "about a title", "yes"]
    assert calls == ["a sumary", "a title"]


async def test_an_inserted_prompt_stops_the_task(deploy, asks, stopped):
    await deploy(writer(["a summary"], calls := []))
    task_id = await asks("shop")
    await deploy(writer(["a title", "a summary"], calls))
    assert "another was inserted before it" in await stopped(task_id)
    assert calls == ["a summary"]


async def test_a_prompt_that_io_has_brought_out_of_turn_takes_no_others_record(deploy, asks, stopped):
    shipped, delays = [], {"A": 0.01, "B": 0.1}

    async def fetch(order):
        asyncio.get_running_loop().call_later(delays[order], (arrived := asyncio.Event()).set)
        await arrived.wait()
        return order

    async def handle(task, run):
        for each in asyncio.as_completed([fetch("A"), fetch("B")]):
            label = await run.infer(order := await each)
            await run.ask("Ship it?")
            await run.step("ship", shipped.append, [order, label])

    await deploy(shop(handle, llm=MockLLM([lambda messages: messages[-1].content]), delegates=[]))
    task_id, delays["A"] = await asks("shop"), 0.2
    assert "this code asks for the step 'infer' with other input" in await stopped(task_id)
    assert shipped == []


async def test_a_changed_task_for_a_child_stops_the_task(deploy, asks, stopped):
    async def handle(task, run):
        return [(await run.call("bank", order)).result, await run.ask("Ship it?")]

    bank, order = Agent("bank", llm=MockLLM("paid"), delegates=[]), "Pay for A."
    await deploy(shop(handle), bank)
    task_id, order = await asks("shop"), "Pay for B."
    assert "this code asks for the step 'bank' with other input" in await stopped(task_id)


@pytest.mark.parametrize(
    ("names", "reason"),
    [("ba", "asks for the step 'b'."), ("", "ends."), (None, "raises TypeError ('NoneType' object is not iterable).")],
)
async def test_a_mismatch_says_what_the_code_did_instead(deploy, asks, stopped, names, reason):
    async def handle(task, run):
        for name in steps:
            await run.step(name, str)
        return steps and await run.ask("Well?")

    steps = "ab"
    await deploy(shop(handle))
    task_id, steps = await asks("shop"), names
    assert (await stopped(task_id)).endswith(f"matches its journal. It recorded the step 'a', and this code {reason}")


async def test_an_inserted_question_does_not_take_anothers_yes(deploy, asks, stopped):
    effects, questions = [], ["Gift wrap?"]

    async def handle(task, run):
        for question in questions:
            await run.step("act", effects.append, [question, await run.ask(question)])

    await deploy(shop(handle))
    task_id = await asks("shop")
    questions.insert(0, "Pay double?")
    assert "the question 'Gift wrap?', and this code asks for the question 'Pay double?'" in await stopped(task_id)
    assert effects == []


async def test_patched_keeps_old_tasks_on_the_old_path_and_new_ones_on_the_new(deploy, asks, answer):
    effects = []

    async def old(task, run):
        await run.step("charge", effects.append, f"charge {task.prompt}")
        return [await run.ask("First?"), await run.ask("Second?")]

    async def new(task, run):
        if run.patched("check"):
            await run.step("check", effects.append, f"check {task.prompt}")
        return [*await old(task, run), run.patched("check"), run.patched("later")]

    await deploy(shop(old))
    first = await asks("shop", "old")
    await deploy(shop(new))
    second = await asks("shop", "new")
    for each in first, second:
        await answer(each)
    await deploy(shop(new))
    assert [(await answer(each)).result[2:] for each in (first, second)] == [[False, True], [True, True]]
    assert effects == ["charge old", "check new", "charge new"]


@pytest.mark.parametrize("first_step", ["own", "equal"])
async def test_a_renamed_branch_goes_on_unless_its_records_could_be_anothers(deploy, asks, answer, stopped, first_step):
    effects = []

    def version(name):
        async def buy(run, item):
            reference = str(run.uuid()) if first_step == "equal" else ""
            await run.step("charge", effects.append, [item, reference])
            return str(run.uuid())

        async def handle(task, run):
            references = await asyncio.gather(buy(run, "book"), buy(run, "pen"))
            await run.step("file", effects.append, references)
            return await run.ask("Well?")

        buy.__name__ = name
        return shop(handle)

    await deploy(version("buy"))
    task_id = await asks("shop")
    await deploy(version("purchase"))
    if first_step == "own":
        assert (await answer(task_id)).result == "yes"
    else:
        assert "It recorded" in await stopped(task_id)
    assert len(effects) == 3


async def test_a_canceled_task_whose_code_does_not_match_ends_with_no_clean_up(client, deploy, asks):
    effects, name = [], "reserve"

    async def handle(task, run):
        try:
            await run.step(name, effects.append, name)
            await run.ask("Well?")
        finally:
            await run.step("release", effects.append, "release")

    await deploy(shop(handle))
    task_id, name = await asks("shop"), "hold"
    await client.cancel_task(task_id)
    assert (await client.wait(task_id, until_end=True)).state == "canceled"
    assert effects == ["reserve"]
