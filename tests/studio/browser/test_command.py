"""The whole way: the command, a browser, generated code in a process of its own, and a bus."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.cli.shell import Shell
from tests.studio.making import document, edge, node

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


async def open_studio(studio, shell, nats, *args):
    command = shell.start("studio", *args, "--port", 0, "--url", nats["url"], "--namespace", nats["namespace"])
    await studio.page.goto(await asyncio.to_thread(command.stdout.readline))


async def test_build_generate_run_and_chat(studio, nats, tmp_path):
    page = studio.page
    with Shell(tmp_path) as shell:
        await open_studio(studio, shell, nats)
        await studio.press("Clear the canvas")
        await studio.press("Clear")
        await studio.add("Flow", "Line")
        for agent, reply in [("Writer", "A draft."), ("Editor", "The final text.")]:
            await studio.add("Agent", agent)
            await studio.add("LLM", f"{agent}'s model")
            await studio.field("Reply").fill(reply)
            await studio.connect(f"{agent}'s model", agent)
            await studio.connect("Line", agent)
        await studio.health_is("Valid")
        await studio.press("Code")
        await expect(page.locator("dialog .code")).to_contain_text("Pipeline(")
        await studio.press("Close")
        await studio.press("Run")

        await page.get_by_label("Send a prompt").fill("Write a note.")
        await page.keyboard.press("Enter")
        await expect(page.locator(".canvas-reply .answer .prose:visible")).to_have_text("The final text.")
        await expect(page.locator(".node[data-activity=completed]")).to_have_count(5)

        await page.locator(".rail").get_by_text("Chat").click()
        await page.locator(".chat-side").get_by_text("line", exact=True).click()
        await page.get_by_label("Message line").fill("Another note.")
        await page.keyboard.press("Enter")
        await expect(page.locator(".step b")).to_have_text(["writer", "editor"])
        await expect(page.locator(".answer .prose:visible")).to_have_text("The final text.")

        await page.locator(".rail").get_by_text("Studio").click()
        edited = page.get_by_text("Your edits take effect")
        await expect(edited).to_be_hidden()
        await studio.press("Add Tool")
        await expect(edited).to_be_visible()
        await studio.press("Stop")
        await expect(page.locator(".canvas-prompt")).to_be_hidden()
        await expect(page.locator(".node[data-activity]")).to_have_count(0)


async def test_the_canvas_lights_only_the_nodes_in_use(studio, nats, tmp_path, until):
    page, replies = studio.page, [{"type": "tool_call", "tool": "refund", "args": {}}, "Not refunded."]
    nodes = [
        node("till", "agent", "Till"),
        node("model", "llm", "Model", provider="mock", advanced={"sequential_responses": replies}),
        node("refund", "tool", "Refund", capabilities=["pay"]),
        node("idle", "tool", "Idle"),
        node("rules", "module", "Rules", module_type="policy", rules={"pay": "require_approval"}),
    ]
    nodes = [each | {"x": 300 * bool(place), "y": 150 * place} for place, each in enumerate(nodes)]
    blueprint = document(*nodes, *(edge(each["id"], "till") for each in nodes[1:]))
    (tmp_path / "till.json").write_text(json.dumps(blueprint))
    with Shell(tmp_path) as shell:
        await open_studio(studio, shell, nats, "till.json")
        await studio.press("Run")
        await page.get_by_label("Send a prompt").fill("Refund it.")
        await page.keyboard.press("Enter")
        await expect(page.locator(".node[data-activity=waiting] b")).to_have_text(["Till", "Refund"])
        await expect(page.get_by_role("button", name="Deny")).to_be_visible()

        async def the_answer_covers_no_node():
            lowest = await studio.node("Rules").bounding_box()
            return lowest["y"] + lowest["height"] < (await page.locator(".canvas-reply").bounding_box())["y"]

        await until(the_answer_covers_no_node)
        await studio.press("Deny")
        await expect(page.locator(".node[data-activity=completed] b")).to_have_text(["Till", "Model"])
        await expect(page.locator(".node[data-activity=failed] b")).to_have_text(["Refund"])
