"""While a worker or the server is away, and afterwards, the pages say what is true."""

import re

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, Worker
from protolink_bus.llm import create_llm
from tests.nats_server import free_port
from tests.studio.browser.bank import Bank
from tests.studio.browser.test_cancel import front
from tests.studio.browser.test_failing_models import PATIENT

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


@pytest.mark.parametrize("agent", ["bank", "front"])
async def test_an_answer_shows_before_a_worker_records_it(studio, bus, agent):
    page, bank = studio.page, Bank()
    async with Worker(bank.agent, front(), **bus.settings):
        task = await bus.client.send_task(agent, "refund A")
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    await studio.press("Approve")
    for _ in ("as it happens", "after a reload"):
        await expect(page.locator(".span[data-kind=person]")).to_have_attribute("data-state", "completed")
        await expect(page.locator(".span[data-state=input-required]")).to_have_count(0)
        await expect(page.get_by_text("Needs you")).to_have_count(0)
        await page.reload()
    await bus.serve(bank.agent, front())
    await expect(page.locator(".page-header .badge")).to_have_text("Completed")
    assert bank.moved == ["A"]


@pytest.mark.parametrize("agent", ["bank", "front"])
async def test_a_model_is_not_blamed_for_a_missing_worker(studio, bus, agent):
    page, notices = studio.page, studio.page.locator(".notices")
    url = f"http://127.0.0.1:{free_port()}/v1"
    llm = create_llm("openai-compatible", "tiny", base_url=url, api_key="none", retry=PATIENT)
    await bus.serve(front())
    async with Worker(Agent("bank", llm=llm), **bus.settings, drain_timeout=0.2):
        await studio.visit(f"chat/{agent}", bus=bus.settings)
        await page.get_by_label(f"Message {agent}").fill("Hi")
        await page.keyboard.press("Enter")
        await expect(notices).to_contain_text("Attempt 2 begins in")
    await expect(notices).to_have_text("No worker is up for 'bank'. The task is kept until one is.")
    await expect(page.locator(".status")).to_have_text("Waiting for a worker")


async def test_a_run_canceled_with_no_worker_takes_as_long_on_its_page_as_in_the_list(studio, bus):
    page, bank = studio.page, Bank()
    async with Worker(bank.agent, **bus.settings):
        task = await bus.client.send_task("bank", "refund A")
    await bus.client.cancel_task(task.id)
    await studio.visit("runs", bus=bus.settings)
    in_list, on_page = page.locator(".runs td").last, page.locator(".stat", has_text="Took").locator("b")
    await expect(in_list).to_have_text("\N{EN DASH}")
    await in_list.click()
    await expect(on_page).to_have_text("\N{EN DASH}")
    await page.go_back()
    await bus.serve(bank.agent)
    await expect(in_list).to_have_text(re.compile(r"\d"))
    listed = (await in_list.inner_text()).split()
    await in_list.click()
    await expect(on_page).to_have_text(re.compile(r"\d"))
    shown = (await on_page.inner_text()).split()
    # The bus stamps the start a moment after the worker does.
    seconds = [float(amount) / (1000 if unit == "ms" else 1) for amount, unit in (listed, shown)]
    assert seconds[0] == pytest.approx(seconds[1], abs=0.11)


async def test_an_outages_error_goes_when_the_page_is_live_again(studio, bus):
    page, bank = studio.page, Bank()
    await bus.serve(bank.agent)
    await bus.client.send_task("bank", "refund A")
    await studio.visit("runs/inbox", bus=bus.settings)
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    await page.route("**/api/**", lambda route: route.abort())
    await expect(page.locator(".bus-light")).to_have_text("Offline")
    await studio.press("Approve")
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await page.unroute("**/api/**")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    assert bank.moved == []
