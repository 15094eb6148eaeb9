"""Telling customers apart, and forgetting one."""

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, Limit, MockLLM, RunContext
from protolink_bus.errors import NotFoundError
from tests.studio.browser.test_runs import open_runs
from tests.tenants.making import desk

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]

ACME = "<i>Acme & Co/?#"


def curious():
    agent = Agent("curious")

    @agent.handler
    async def ask(task, run):
        return await run.ask(task.prompt)

    return agent


def parrot():
    return Agent("parrot", llm=MockLLM(lambda said: f"Turn {sum(each.role == 'user' for each in said)}"), delegates=[])


async def send_as_each(bus, agent, **context):
    """The tasks of Acme, of another tenant and of none."""
    prompts = {ACME: "From Acme", "globex": "From Globex", None: "From nobody"}
    return [
        await bus.client.send_task(agent, prompt, context=RunContext(tenant=tenant, **context))
        for tenant, prompt in prompts.items()
    ]


@pytest.mark.parametrize("view", ["served", "static file"])
async def test_runs_filter_by_tenant(studio, bus, tmp_path, view):
    page, titles = studio.page, studio.page.locator(".runs td a")
    await bus.serve(parrot())
    await send_as_each(bus, "parrot", priority="high")
    await open_runs(studio, bus, view, tmp_path)
    await expect(page.locator(".runs td:nth-child(3)")).to_have_text(
        ["parrot", "parrot for globex", f"parrot for {ACME}"]
    )
    await page.get_by_label("Tenant").fill("globex")
    for _ in ("as typed", "after a reload"):
        await expect(titles).to_have_text(["From Globex"])
        await page.reload()
    await page.get_by_label("Tenant").fill("")
    await page.get_by_role("link", name="From Acme").click()
    await expect(page.locator(".page-header")).to_contain_text(f"for {ACME} · high priority")
    await page.get_by_role("link", name=ACME).click()
    await expect(titles).to_have_text(["From Acme"])


async def test_the_inbox_filters_by_tenant(studio, bus):
    page, questions = studio.page, studio.page.locator(".request .prose")
    await bus.serve(curious())
    await send_as_each(bus, "curious")
    await studio.visit("runs/inbox", bus=bus.settings)
    await expect(questions).to_have_count(3)
    await expect(page.locator(".request header .chip")).to_have_text([f"tenant {ACME}", "tenant globex"])
    await page.get_by_label("Tenant").fill(ACME)
    for _ in ("as typed", "after a reload"):
        await expect(questions).to_have_text(["From Acme"])
        await page.reload()


async def test_equal_sessions_of_two_tenants_are_two_chats(studio, bus):
    page, said = studio.page, studio.page.locator(".said")
    await bus.serve(parrot())
    ours, *_ = await send_as_each(bus, "parrot", session_id="desk")
    await studio.visit(f"runs/task/{ours.id}", bus=bus.settings)
    await page.get_by_role("link", name="desk").click()
    await page.get_by_label("Message parrot").fill("Again")
    await page.keyboard.press("Enter")
    for _ in ("as sent", "after a reload"):
        await expect(said).to_have_text(["From Acme", "Again"])
        await expect(page.locator(".answer").last).to_have_text("Turn 2")
        await page.reload()
    await page.goto(page.url.partition("?")[0])
    await expect(said).to_have_text(["From nobody"])


async def test_telemetry_totals_by_tenant(studio, bus):
    page = studio.page
    await bus.serve(parrot())
    first, *_ = await send_as_each(bus, "parrot")
    second = await bus.client.send_task("parrot", "More", context=RunContext(tenant=ACME))
    await studio.visit("telemetry", bus=bus.settings)
    await page.get_by_role("link", name="By tenant").click()
    await expect(page.locator(".figures td:nth-child(1)")).to_have_text([ACME, "globex"])
    await expect(page.locator(".figures td:nth-child(2)")).to_have_text(["2", "1"])
    tokens = first.usage.input_tokens + second.usage.input_tokens
    await expect(page.locator(".figures td:nth-child(6)").first).to_have_text(f"{tokens:,}")
    await page.get_by_role("link", name=ACME).click()
    await expect(page.locator("h1")).to_have_text(f"Telemetry of {ACME}")
    await expect(page.locator(".stat b").first).to_have_text("2")


@pytest.mark.parametrize("tenant", [".", "..", "..."])
async def test_a_tenant_of_only_dots_has_its_telemetry(studio, bus, tenant):
    await bus.serve(parrot())
    await bus.client.send_task("parrot", "Hello", context=RunContext(tenant=tenant))
    await studio.visit("telemetry/1h/tenant", bus=bus.settings)
    await studio.page.get_by_role("link", name=tenant, exact=True).click()
    for _ in ("as clicked", "after a reload"):
        await expect(studio.page.locator("h1")).to_have_text(f"Telemetry of {tenant}")
        await studio.page.reload()


async def test_held_and_delayed_runs_say_so_once(studio, bus, until):
    page, agent = studio.page, desk(Limit(concurrency=1))
    await bus.serve(agent)
    await bus.client.submit("desk", "first hold")
    await until(lambda: agent.at_work)
    held = await bus.client.submit("desk", "second", context=RunContext(session_id="ann"))
    await bus.client.submit("desk", "third", delay=3600)
    await studio.visit("runs", bus=bus.settings)
    for title, state in ("first", "Working"), ("second", "Held"), ("third", "Delayed"):
        await expect(page.locator(".runs tr", has_text=title).locator("td").first).to_have_text(state)
    reason = (await bus.client.get_task(held)).status_message
    await studio.visit("chat/desk/ann", bus=bus.settings)
    await expect(page.locator(".turn .notice")).to_have_text(reason)
    await expect(page.locator(".turn .step")).to_have_count(0)


@pytest.mark.parametrize("how", ["deleted", "expired"])
async def test_a_chat_that_is_shown_from_memory_drops_what_is_erased(studio, bus, until, how):
    page = studio.page
    await bus.serve(parrot(), **{"retention": 0.1} if how == "expired" else {})
    await studio.visit("chat/parrot?tenant=acme", bus=bus.settings)
    await page.get_by_label("Message parrot").fill("My secret")
    await page.keyboard.press("Enter")
    [conversation] = await until(lambda: bus.client.list_conversations("parrot", tenant="acme"))
    [turn] = await until(lambda: bus.client.export_conversation("parrot", conversation.session_id, tenant="acme"))
    if how == "deleted":
        await bus.client.wait(turn.task_id)
        await bus.client.delete_task(turn.task_id)

    async def is_gone():
        try:
            return not await bus.client.get_task(turn.task_id)
        except NotFoundError:
            return True

    await until(is_gone)
    await page.reload()
    await expect(page.locator(".turn")).to_contain_text("From the agent's memory")
    await bus.client.erase(tenant="acme")
    await expect(page.locator("body")).not_to_contain_text("My secret")
    await expect(page.locator(".answer", has_text="Turn 1")).to_have_count(0)
