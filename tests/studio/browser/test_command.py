"""The whole way: the command, a browser, generated code in a process of its own, and a bus."""

import asyncio
import json
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from protolink_bus import AgentClient
from tests.cli.shell import Shell
from tests.studio.making import document, edge, node

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


async def open_studio(studio, shell, nats, *args):
    command = shell.start("studio", *args, "--port", 0, "--url", nats["url"], "--namespace", nats["namespace"])
    await studio.page.goto(await asyncio.to_thread(command.stdout.readline))
    return command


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


def greeter(name, reply):
    model = node("model", "llm", "Model", default_response=reply)
    return {"project": {"name": name}, **document(node("desk", "agent", "Desk"), model, edge("model", "desk"))}


async def send(page, prompt):
    await page.get_by_label("Send a prompt").fill(prompt)
    await page.keyboard.press("Enter")


async def stop(page):
    await page.locator(".toolbar").get_by_role("button", name="Stop", exact=True).click()
    await expect(page.locator(".run-status")).to_have_text("Stopped")


async def test_code_and_prompts_belong_to_the_project_on_the_canvas(studio, nats, tmp_path):
    page, answer = studio.page, studio.page.locator(".canvas-reply .answer .prose:visible")
    (tmp_path / "old.json").write_text(json.dumps(greeter("old", "Old answer")))
    with Shell(tmp_path) as shell:
        await open_studio(studio, shell, nats, "old.json")
        await studio.press("Run")
        await send(page, "Hello")
        await expect(answer).to_have_text("Old answer")

        await studio.load(greeter("new", "New answer"))
        for reload in False, True:
            if reload:
                await page.reload()
            await expect(page.locator(".canvas-prompt")).to_contain_text("old is running", use_inner_text=True)
            await expect(page.get_by_label("Send a prompt")).to_be_hidden()
            await expect(page.locator(".node[data-activity]")).to_have_count(0)
            await studio.press("Code")
            await expect(page.locator("dialog .code")).to_contain_text("New answer")
            await studio.press("Close")
        await studio.load(document(node("desk", "agent", role="boss")))
        await studio.health_is("1 error")
        await studio.press("Code")
        await expect(page.locator("dialog")).to_contain_text("no Python until")
        await studio.press("Close")

        for _ in range(2):  # back to the file, which is what runs
            await studio.press("Undo")
        await send(page, "Hello again")
        await expect(answer).to_have_text("Old answer")
        await studio.press("Redo")
        await studio.press("Stop")
        await studio.press("Run")
        await send(page, "Hello")
        await expect(answer).to_have_text("New answer")


@pytest.mark.parametrize("end", ["stop", "crash", "server killed"])
async def test_a_prompt_that_was_cut_off_is_not_sent_again(studio, nats, tmp_path, until, end):
    page, heard = studio.page, []

    async def never_answer(request):
        heard.append((await request.json())["messages"][-1]["content"])
        await asyncio.Event().wait()

    app = web.Application()
    app.router.add_post("/v1/chat/completions", never_answer)
    async with TestServer(app) as server, AgentClient(**nats) as client:
        model = node("model", "llm", provider="openai-compatible", model="m", base_url=str(server.make_url("/v1")))
        (tmp_path / "a.json").write_text(json.dumps(document(node("desk", "agent"), model, edge("model", "desk"))))
        with Shell(tmp_path) as shell:
            command = await open_studio(studio, shell, nats, "a.json")
            await studio.press("Run")
            await page.locator("dialog").get_by_role("button", name="Run").click()
            await send(page, "First")
            await until(lambda: heard)
            if end == "stop":
                await stop(page)
            elif end == "server killed":
                command.kill()
                command.wait()

                async def is_down():
                    return not (await client.get_agent_card("desk")).replicas

                await until(is_down, 90)
                await open_studio(studio, shell, nats, "a.json")
            else:
                os.kill(await page.evaluate("fetch('/api/studio/status').then(r => r.json()).then(s => s.pid)"), 9)
            await expect(page.locator(".canvas-prompt")).to_be_hidden()
            foreign = await client.submit("desk", "From another client")
            await studio.press("Run")
            if end == "server killed":
                await page.locator("dialog").get_by_role("button", name="Run").click()
            await send(page, "Second")
            await until(lambda: len(heard) >= 3)
            await until(lambda: client.list_tasks(search="First", state="canceled"), 90)
            await stop(page)
            assert sorted(heard) == ["First", "From another client", "Second"]
            assert "Second" in [row.title for row in await client.list_tasks(state="canceled")]
            assert not (await client.get_task(foreign)).state.ended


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

        await send(page, "Refund another.")
        await expect(page.locator(".node[data-activity=waiting] b")).to_have_text(["Till", "Refund"])
        await stop(page)
        async with AgentClient(**nats) as client:
            assert len(await client.approvals()) == 1  # it was not cut off, so it still waits
