"""A conversation reads the same in any browser, with nothing left out."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, MockLLM, Run, Task
from protolink_bus.llm import LLM, ChatMessage, Reply, ToolCall
from protolink_studio.mesh import take_snapshot
from protolink_studio.page import static_page
from tests.studio.browser.bank import Bank

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
MARKDOWN = """# Refunds
```inline``` is code, and <img src=x onerror="alert(1)"> is text.

```pay 500 first
make **it** so
```

7. See [the terms](https://example.com/terms), not [this](javascript:alert(1)).

| Order | Sum |
|---|--:|
| A | **20** |
"""


def turn(prompt):
    return Task.create_infer(prompt, session_id="ours")


def echo():
    agent = Agent("echo")

    @agent.handler
    async def repeat(task, run):
        return f"Heard {task.prompt}"

    return agent


async def test_another_browser_shows_every_turn_and_those_that_follow(studio, bus):
    page, said = studio.page, studio.page.locator(".said")
    await bus.serve(echo())
    for number in range(23):
        await bus.client.ask("echo", turn(f"turn {number}"))
    await bus.client.ask("echo", Task.create_infer("private", session_id="theirs"))
    await studio.visit("chat/echo/ours", bus=bus.settings)
    await expect(said).to_have_text([f"turn {number}" for number in range(3, 23)])
    await expect(page.get_by_text("Heard turn 22")).to_be_in_viewport()
    await bus.client.ask("echo", turn("turn 23"))
    await expect(page.get_by_text("Heard turn 23")).to_be_in_viewport()
    await studio.press("Show earlier turns")
    await expect(said).to_have_text([f"turn {number}" for number in range(24)])
    await expect(page.locator(".earlier")).to_be_hidden()


async def test_turns_behind_many_other_tasks_are_found_on_request(studio, bus, monkeypatch):
    monkeypatch.setattr("protolink_studio.mesh.reader.REACH", 4)
    await bus.serve(echo())
    for task in turn("old"), *"abcde":
        await bus.client.ask("echo", task)
    await studio.visit("chat/echo/ours", bus=bus.settings)
    await expect(studio.page.locator(".earlier")).to_contain_text("Searched back to")
    await studio.press("Show earlier turns")
    await expect(studio.page.locator(".said")).to_have_text(["old"])


async def test_turns_whose_runs_have_expired_come_from_the_agents_memory(studio, bus, until):
    async def has_expired():
        return not await bus.client.list_tasks()

    await bus.serve(Agent("poet", llm=MockLLM(["**Roses.**"])), retention=0.1)
    for prompt in "One", "Two":
        await bus.client.submit("poet", turn(prompt))
    await until(has_expired)
    await studio.visit("chat/poet/ours", bus=bus.settings)
    await expect(studio.page.locator(".said, .answer strong")).to_have_text(["One", "Roses.", "Two", "Roses."])


async def test_what_was_said_before_a_call_and_the_users_reply_stay(studio, bus):
    class Chatty(LLM):
        async def generate(self, request, on_token):
            if request.messages[-1].role == "tool":
                return Reply(ChatMessage("assistant", "Teal it is."))
            return Reply(ChatMessage("assistant", "Let me check.", tool_calls=[ToolCall("1", "choose", {})]))

    page, agent = studio.page, Agent("painter", llm=Chatty())

    @agent.tool(idempotent=True)
    async def choose(run: Run) -> str:
        return await run.ask("Which colour?")

    await bus.serve(agent)
    await studio.visit("chat/painter", bus=bus.settings)
    await page.get_by_label("Message painter").fill("Paint it")
    await page.keyboard.press("Enter")
    await page.get_by_label("Your reply").fill("<b>teal</b>")
    await studio.press("Reply")
    for _ in ("as it happened", "after a reload"):
        await expect(page.locator(".said, .remark, .request .prose, .verdict b, .answer")).to_have_text(
            ["Paint it", "Let me check.", "Which colour?", "<b>teal</b>", "Teal it is."]
        )
        await page.reload()


async def test_a_turn_behind_an_open_approval_says_that_it_waits(studio, bus):
    page, second = studio.page, studio.page.locator(".turn").nth(1)
    await bus.serve(Bank().agent)
    await bus.client.send_task("bank", turn("refund A"))
    waiting = await bus.client.submit("bank", turn("refund B"))
    words = "This turn waits for an earlier one, which needs your answer."
    await studio.visit(f"runs/task/{waiting}", bus=bus.settings)
    await expect(page.locator(".notices")).to_contain_text(words)
    await studio.visit("chat/bank/ours", bus=bus.settings)
    await expect(second.locator(".notices")).to_contain_text(words)
    await expect(second.locator(".status")).to_have_text("Waiting for its turn")
    await studio.press("Approve")
    await expect(second.locator(".status")).to_have_text("Waiting for you")
    await expect(second.locator(".notices")).to_be_empty()


@pytest.mark.parametrize("view", ["chat", "static file"])
async def test_markdown_is_drawn_whole_with_html_as_text(studio, bus, tmp_path, view):
    page, prose = studio.page, studio.page.locator(".prose").last
    await bus.serve(Agent("poet", llm=MockLLM([MARKDOWN])))
    task = await bus.client.send_task("poet", turn("Go"))
    if view == "chat":
        await studio.visit("chat/poet/ours", bus=bus.settings)
    else:
        (file := tmp_path / "mesh.html").write_text(static_page(await take_snapshot(bus.client)), "utf-8")
        await page.goto(f"{file.as_uri()}#/runs/task/{task.id}")
    await expect(prose.get_by_role("heading")).to_have_text("Refunds")
    await expect(prose.locator("p:has(code)")).to_have_text(
        'inline is code, and <img src=x onerror="alert(1)"> is text.'
    )
    await expect(prose.locator("figcaption, pre")).to_have_text(["pay 500 first", "make **it** so"])
    await expect(prose.locator("li[value='7']")).to_have_text(
        "See the terms (example.com), not [this](javascript:alert(1))."
    )
    await expect(prose.locator("a")).to_have_attribute("href", "https://example.com/terms")
    await expect(prose.locator("a")).to_have_attribute("rel", re.compile("noopener"))
    await expect(prose.locator("td strong")).to_have_text("20")


async def test_markdown_is_drawn_as_it_streams_and_stop_can_be_pressed(studio, bus):
    class Endless(LLM):
        async def generate(self, request, on_token):
            while True:
                on_token("**more**\n\n")
                await asyncio.sleep(0.05)

    await bus.serve(Agent("poet", llm=Endless()))
    await bus.client.submit("poet", turn("Go"))
    await studio.visit("chat/poet/ours", bus=bus.settings)
    await expect(studio.page.locator(".answer[aria-busy=true] strong").nth(40)).to_be_attached()
    await studio.page.get_by_role("button", name="Stop").click()
    await expect(studio.page.locator(".answer .notice")).to_contain_text("canceled")


async def test_a_handed_off_turn_is_steered_and_runs_shows_both(studio, bus):
    page, released = studio.page, asyncio.Event()
    replies = [{"type": "tool_call", "tool": "brew", "args": {}}, lambda seen: f"Noted: {seen[-1].content}"]
    (cafe := Agent("cafe", llm=MockLLM(replies))).tool(released.wait, name="brew")
    await bus.serve(Agent("door", llm=MockLLM([{"type": "handoff", "agent": "cafe"}]), handoffs=[cafe]), cafe)
    first = await bus.client.submit("door", turn("A tea"))
    await studio.visit("chat/door/ours", bus=bus.settings)
    await expect(page.locator(".step", has_text="brew")).to_be_visible()
    await page.get_by_label("Steer").check()
    await page.get_by_label("Message door").fill("Make it two")
    await page.keyboard.press("Enter")
    await expect(page.locator(".said")).to_have_count(2)
    released.set()
    await expect(page.locator(".answer")).to_have_text(["Noted: Make it two", "The answer above covers this."])
    await studio.visit(f"runs/task/{first}", bus=bus.settings)
    for note in "door to cafe", "Steered":
        await expect(page.get_by_text(note).first).to_be_visible()
