"""The editor does not change what a blueprint means behind its user's back."""

import json

import pytest
from playwright.async_api import expect

from tests.studio.making import document, edge, node

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


@pytest.mark.parametrize("way", ["given", "imported", "typed"])
async def test_keywords_that_are_numbers_keep_their_place(studio, way):
    page, table = studio.page, {"refund": 'Say "7": no', "404": {"late": "a", "7": "b"}, "1": "c"}
    blueprint = document(node("m", "llm", "Model", advanced={"mock_responses": {} if way == "typed" else table}))
    await studio.open(document=None if way == "imported" else blueprint)
    if way == "imported":
        await studio.load(blueprint)
    await studio.node("Model").click()
    if way == "typed":
        await page.locator(".inspector summary", has_text="Advanced").click()
        await studio.field("Replies by keyword").fill(json.dumps(table))
    await studio.field("Label").fill("Edited")
    async with page.expect_request("**/api/studio/validate") as sent:
        await page.reload()
    await studio.node("Edited").wait_for()
    for kept in await studio.export(), (await sent.value).post_data_json["blueprint"]:
        assert json.dumps(kept["nodes"][0]["config"]["advanced"]["mock_responses"]) == json.dumps(table)


@pytest.mark.parametrize("change", ["type", "deletion"])
async def test_a_transition_does_not_become_a_membership(studio, change):
    nodes = [node("Graph", "flow", flow_type="graph"), node("Checks", "flow"), node("Writer", "agent")]
    pairs = [("Graph", "Writer"), ("Graph", "Checks"), ("Checks", "Checker"), ("Writer", "Checks")]

    async def edges():
        return [(each["from"], each["to"]) for each in (await studio.export())["edges"]]

    await studio.open(document=document(*nodes, node("Checker", "agent"), *(edge(*pair) for pair in pairs)))
    await studio.node("Graph").click()
    await (studio.field("Type").select_option("pipeline") if change == "type" else studio.press("Delete"))
    await expect(studio.page.locator(".toast")).to_contain_text("Took out Writer → Checks")
    assert await edges() == (pairs[:3] if change == "type" else [pairs[2]])
    await studio.press("Undo")
    assert await edges() == pairs
