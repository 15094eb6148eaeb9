"""Hooks, fallback and `retry=` in Runs."""

import pytest
from playwright.async_api import expect

from tests.middleware.making import eventful

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


async def test_a_run_shows_its_hooks_its_backup_and_its_attempts(studio, bus):
    await bus.serve(eventful())
    task = await bus.client.send_task("desk", "Go")
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    names = studio.page.locator(".span b")
    first = ["custom:big", "mock:small (backup)", "look", "Attempt 1 failed", "Redact: after_tool"]
    second = ["Model skipped", "mock:small (backup)", "Guard: after_model"]
    await expect(names).to_have_text(["desk", *first, *second])
    await names.get_by_text("look", exact=True).click()
    await expect(studio.page.locator(".span-detail")).to_contain_text("attempt 2")
