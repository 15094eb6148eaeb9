"""Editing an approval in the inbox, and the groups that are asked."""

from datetime import timedelta

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, CapabilityPolicy, RequireApproval, Task
from protolink_bus.data import ids
from tests.studio.browser.bank import aim, click

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]

ARGS = {"account": 2**62 + 1, "amount": 500, "note": "one\r\ntwo"}


def bank(paid, timeout):
    in_turn = RequireApproval("support", timeout, then=RequireApproval("finance"))
    agent = Agent("bank", policy=CapabilityPolicy({"money": in_turn, "mail": "require_approval"}))
    agent.tool(name="mail", capabilities=["mail"])(lambda: "sent")

    @agent.tool(capabilities=["money"])
    async def refund(account: int, amount: int, note: str) -> None:
        paid.append({"account": account, "amount": amount, "note": note})

    return agent


async def approve(page):
    await aim(page, page.get_by_role("button", name="Approve"))
    await click(page)


async def test_an_edit_is_checked_runs_and_shows_in_the_run(studio, bus):
    page = studio.page
    await bus.serve(bank(paid := [], timeout=0.05))
    task = await bus.client.send_task("bank", Task.create_tool_call("refund", ARGS))
    await studio.visit("runs/inbox", bus=bus.settings)
    await studio.press("Edit")
    for typed, why in ("lots", "Give amount as JSON"), ("1.5", "is not of type 'integer'"):
        await page.get_by_label("amount").fill(typed)
        await approve(page)
        await expect(page.get_by_text(why)).to_be_visible()
    await page.get_by_label("amount").fill("200")
    await approve(page)
    await expect(page.locator(".request")).to_contain_text("Edited by dashboard")
    await bus.client.wait(task.id, until_end=True)
    assert paid == [ARGS | {"amount": 200}]

    await page.get_by_role("link", name="Open run").click()
    await expect(page.locator(".timeline")).to_contain_text("to finance")
    await page.locator(".timeline").get_by_text("refund", exact=True).first.click()
    for title, amount in ("Arguments", 200), ("Before the edit", 500):
        section = page.locator(".span-detail section").filter(has=page.get_by_role("heading", name=title))
        await expect(section).to_contain_text(f'"amount": {amount}')


async def test_the_inbox_filters_by_group_and_follows_an_escalation_with_no_worker_up(studio, bus, monkeypatch):
    page, cards = studio.page, studio.page.locator(".request")
    worker = await bus.serve(bank([], timeout=3600))
    await bus.client.send_task("bank", Task.create_tool_call("refund", ARGS))
    await bus.client.send_task("bank", Task.create_tool_call("mail"))
    await worker.stop()
    await studio.visit("runs/inbox", bus=bus.settings)
    await expect(cards).to_have_count(2)
    await page.get_by_label("Group").select_option("support")
    await expect(cards).to_have_count(1)
    await page.reload()
    await expect(cards).to_contain_text(["for supportthen finance"])
    monkeypatch.setattr(ids, "skipped", timedelta(hours=1))
    await expect(cards).to_have_count(0)
    await page.get_by_label("Group").select_option("finance")
    await expect(cards).to_contain_text(["for finance"])
