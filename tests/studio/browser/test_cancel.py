"""A cancel undoes nothing, and the page does not pretend that it does."""

import asyncio

import pytest
from playwright.async_api import expect

from protolink_bus import Agent
from tests.studio.browser.bank import Bank, call

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]

NOTICES = ".notices:not(dialog *)"


def front():
    agent = Agent("front")

    @agent.handler
    async def pass_on(task, run):
        return (await run.call("bank", task.prompt)).result

    return agent


@pytest.mark.parametrize("agent", ["bank", "front"])
async def test_a_payment_under_way_may_have_happened_and_then_shows_its_result(studio, bus, until, agent):
    page, bank, notices = studio.page, Bank(), studio.page.locator(NOTICES)
    await bus.serve(bank.agent, front())
    await studio.visit(f"chat/{agent}", bus=bus.settings)
    await page.get_by_label(f"Message {agent}").fill("pay A")
    await page.keyboard.press("Enter")
    await until(lambda: bank.moved)
    await studio.press("Stop")
    for _ in ("as it happens", "after a reload"):
        await expect(notices).to_have_text("“pay” had begun, and may have happened. Waiting for its result.")
        await expect(page.locator(".status")).to_have_text("Canceling")
        await page.reload()
    await expect(notices).to_contain_text("Waiting")
    bank.may_finish.set()
    await expect(notices).to_have_text("“pay” had begun, and went through all the same. Its result: Receipt A")
    await page.get_by_role("link", name="Open run").click()
    await expect(page.locator(".page-header .badge")).to_have_text("Canceled")
    await expect(notices).to_contain_text("Its result: Receipt A")


async def test_a_payment_that_gives_no_result_stays_unknown(studio, bus, until):
    page, bank = studio.page, Bank()
    await bus.serve(bank.agent, cleanup_timeout=0.2)
    task_id = await bus.client.submit("bank", call("pay", "A"))
    await until(lambda: bank.moved)
    await studio.visit(f"runs/task/{task_id}", bus=bus.settings)
    await studio.press("Cancel run")
    await expect(page.locator("dialog")).to_contain_text("A cancel may come too late for “pay”.")
    await studio.press("Cancel run")
    await expect(page.locator(NOTICES)).to_contain_text("“pay” had begun, and may have happened. No result came.")
    await studio.press("Next failure")
    await expect(page.locator(".span-detail .badge")).to_have_text("May have happened")
    bank.may_finish.set()


async def test_stopping_a_run_with_an_unknown_outcome_warns_first(studio, bus):
    page = studio.page
    await bus.serve(Bank().agent)
    await studio.visit("chat/bank", bus=bus.settings)
    await page.get_by_label("Message bank").fill("wire A")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="It ran")).to_be_enabled()
    await studio.press("Stop")
    await expect(page.locator("dialog")).to_contain_text("The outcome of “wire” is unknown.")
    await studio.press("Keep it")
    assert len(await bus.client.inbox()) == 1
    await page.get_by_role("link", name="Open run").click()
    await studio.press("Cancel run")
    await expect(page.locator("dialog")).to_contain_text("The outcome of “wire” is unknown.")
    await studio.press("Cancel run")
    await expect(page.locator(NOTICES)).to_have_text("“wire” had begun, and may have happened. No result came.")


async def test_a_payment_that_had_not_begun_is_only_canceled(studio, bus):
    page = studio.page
    await bus.serve(Bank().agent)
    task = await bus.client.send_task("bank", call("refund", "A"))
    await bus.client.cancel_task(task.id)
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    await expect(page.locator(".span[data-state=canceled] b")).to_have_text(["bank", "refund", "Approval"])
    await expect(page.locator(NOTICES)).to_be_empty()


async def test_a_payment_that_its_code_gave_up_on_is_unknown_until_the_same_call_settles_it(studio, bus, until):
    page, bank = studio.page, Bank()

    async def impatient(task, run):
        attempt = asyncio.ensure_future(run.tool("pay", order="A"))
        await run.ask("Give up?")
        attempt.cancel()
        await run.ask("Again?")
        return await run.tool("pay", order="A")

    agent = Agent("bank", tools=list(bank.agent.tools.values()))
    agent.handler(impatient)
    await bus.serve(agent)
    task = await bus.client.send_task("bank", "Go")
    await until(lambda: bank.moved)
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    await bus.client.reply(task.id, "Yes")
    await expect(page.locator(NOTICES)).to_contain_text("“pay” had begun, and may have happened.")
    await expect(page.locator(".request").last).to_contain_text("Again?")
    bank.may_finish.set()
    await bus.client.reply(task.id, "Yes")
    await expect(page.locator(".page-header .badge")).to_have_text("Completed")
    await expect(page.locator(NOTICES)).to_be_empty()
    assert bank.moved == ["A"]


@pytest.mark.parametrize("page_hears", [True, False])
async def test_an_outcome_that_becomes_unknown_under_the_dialog_is_warned_of(studio, bus, until, page_hears):
    page, dialog, agent = studio.page, studio.page.locator("dialog"), Agent("bank", tools=[Bank().agent.tools["wire"]])

    @agent.handler
    async def ask_first(task, run):
        await run.ask("Now?")
        return await run.tool("wire", order="A")

    async def is_unknown():
        return any(each.kind == "outcome" for each in await bus.client.inbox())

    await bus.serve(agent)
    task = await bus.client.send_task("bank", "Go")
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    await studio.press("Cancel run")
    held = []
    if not page_hears:
        await page.route("**/api/mesh/task?*", lambda route: held.append(route), times=1)
        await until(lambda: held)
    await bus.client.reply(task.id, "Yes")
    await until(is_unknown)
    if not page_hears:
        await studio.press("Cancel run")
    await expect(dialog).to_contain_text("The outcome of “wire” is unknown.")
    assert await is_unknown()
    await studio.press("Cancel run")
    await until(lambda: bus.client.list_tasks(state="canceled"))
