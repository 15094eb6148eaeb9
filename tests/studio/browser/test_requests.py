"""A request's card shows all that a click would agree to."""

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, CapabilityPolicy, Task
from tests.studio.browser.bank import Bank
from tests.studio.browser.test_small_screens import fits

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
MEMO = "invoice text " * 70


@pytest.mark.parametrize("preview", [None, "A line.\n" * 500 + "The end."], ids=["plain", "with a preview"])
async def test_long_values_do_not_hide_the_amount_on_a_phone(studio, bus, preview):
    page, agent = studio.page, Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

    @agent.tool(capabilities=["money"], preview=preview and (lambda **_: preview))
    def wire(memo: str, rows: list[int], to: dict, amount: int) -> None: ...

    await bus.serve(agent)
    given = {"memo": MEMO + "<b>end</b>", "rows": list(range(1000, 1100)), "to": {"note": MEMO, "iban": "CH93"}}
    await bus.client.send_task("bank", Task.create_tool_call("wire", given | {"amount": 99999}))
    await page.set_viewport_size({"width": 390, "height": 800})
    await studio.visit("runs/inbox", bus=bus.settings)
    card = page.locator(".request")
    await card.get_by_role("button", name="Approve").scroll_into_view_if_needed()
    for text in '"memo"', '"rows"', '"CH93"', "99999":
        await expect(card.get_by_text(text)).to_be_in_viewport(ratio=1)
    await fits(page)

    more = card.get_by_role("button", name="Show")
    await expect(more).to_have_count(4 if preview else 3)
    while await more.count():
        await more.first.click()
    for text in MEMO + "<b>end</b>", "1009, 1010,", "1099 ]", "The end." if preview else "":
        await expect(card).to_contain_text(text)
    assert await card.locator(".code").evaluate_all("(all) => all.every((it) => it.scrollHeight <= it.clientHeight)")


async def test_unsent_text_outlasts_a_visit_to_the_run(studio, bus):
    page = studio.page
    await bus.serve(Bank().agent)
    await studio.visit("chat/bank", bus=bus.settings)
    message, reason = page.get_by_label("Message bank"), page.get_by_label("Reason")
    await message.fill("refund A")
    await page.reload()
    await expect(message).to_have_value("refund A")
    await message.press("Enter")
    await reason.fill("Checked")
    await message.fill("Not sent yet")
    await page.get_by_role("link", name="Open run").click()
    await page.locator(".timeline").wait_for()
    await page.go_back()
    await expect(message).to_have_value("Not sent yet")
    await expect(reason).to_have_value("Checked")
    await page.get_by_role("link", name="New chat").click()
    await expect(page.get_by_text("Ask bank")).to_be_visible()
    await expect(message).to_have_value("")
