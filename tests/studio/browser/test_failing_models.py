"""A model's server fails in each way, behind the real client."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from playwright.async_api import expect

from protolink_bus import Agent
from protolink_bus.llm import RetryPolicy, create_llm
from tests.nats_server import free_port
from tests.web_server import serve

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
PATIENT = RetryPolicy(initial_delay=300, max_delay=300)


async def begin(request, text):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await send(response, {"content": text})
    return response


async def send(response, delta, finish=None):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())


async def answer(request):
    await send(response := await begin(request, "Hello."), {}, "stop")
    return response


async def hang(_):
    await asyncio.Event().wait()


async def end_early(request):
    return await begin(request, "Hel")


def refuse(status, message, **headers):
    async def handler(_):
        return web.json_response({"error": {"message": message}}, status=status, headers=headers)

    return handler


def in_turn(*handlers):
    remaining = iter(handlers)
    return lambda request: next(remaining)(request)


async def chat(studio, bus, url, **options):
    llm = create_llm("openai-compatible", "tiny", base_url=f"{url}/v1", api_key="none", **options)
    await bus.serve(Agent("poet", llm=llm))
    await studio.visit("chat/poet", bus=bus.settings)
    await studio.page.get_by_label("Message poet").fill("Hi")
    await studio.page.keyboard.press("Enter")
    return studio.page.locator(".notices")


async def test_a_server_that_is_down(studio, bus):
    page, url = studio.page, f"http://127.0.0.1:{free_port()}"
    notices = await chat(studio, bus, url, retry=PATIENT)
    words = re.compile(rf"tiny failed on attempt 1: .*{url.removeprefix('http://')}.* Attempt 2 begins in [\d.]+ min")
    await expect(notices).to_contain_text(words)
    await expect(page.locator(".status")).to_have_text("Trying the model again")
    await expect(page.locator(".step")).to_have_count(0)
    await page.get_by_role("link", name="Open run").click()
    await expect(page.locator(".span b").last).to_have_text("Wait for attempt 2")
    await expect(notices).to_contain_text(words)


@pytest.mark.parametrize(
    ("handler", "cause"),
    [(refuse(429, "Slow down"), "Slow down"), (refuse(503, "Overloaded"), "Overloaded"), (end_early, ""), (hang, "")],
    ids=["429", "503", "ends early", "times out"],
)
async def test_a_failure_shows_with_its_attempt(studio, bus, handler, cause):
    async with serve(handler) as server:
        notices = await chat(studio, bus, server.url, retry=PATIENT, timeout=0.3 if handler is hang else 60)
        await expect(notices).to_contain_text(re.compile(f"failed on attempt 1: .*{cause}.* Attempt 2 begins in"))
        [run] = await bus.client.list_tasks()
        [failed] = [each async for each in bus.client.events(run.id, follow=False) if each.type == "llm.call.failed"]
        await expect(notices).to_contain_text(failed.payload["failure"]["message"])
        await expect(studio.page.locator(".answer")).to_be_empty()


async def test_attempts_are_counted_and_silence_is_timed_until_the_answer_comes(studio, bus):
    page, may_answer = studio.page, asyncio.Event()

    async def late(request):
        await may_answer.wait()
        return await answer(request)

    async with serve(in_turn(refuse(500, "Oops"), refuse(429, "Slow down"), late)) as server:
        notices = await chat(studio, bus, server.url, retry=RetryPolicy(initial_delay=0.05))
        await expect(notices).to_contain_text(re.compile(r"silent for .*\d s, on attempt 3. Attempt 2 failed: .*Slow"))
        await page.reload()
        await expect(notices).to_contain_text(re.compile(r"called \d+ s ago, and has been silent for at least \d+ s"))
        may_answer.set()
        await expect(page.locator(".answer")).to_have_text("Hello.")
        await expect(notices).to_be_empty()
        await expect(page.locator(".step")).to_have_count(0)


async def test_a_stream_that_stalls(studio, bus):
    async def stall(request):
        await begin(request, "Once upon")
        await hang(request)

    async with serve(stall) as server:
        notices = await chat(studio, bus, server.url)
        await expect(notices).to_contain_text(re.compile(r"tiny .*has been silent for .*\d s, on attempt 1"))
        await studio.press("Stop")
        await expect(studio.page.locator(".answer")).to_contain_text("canceled")
        await expect(notices).to_be_empty()


@pytest.mark.parametrize("status", [401, 503])
async def test_the_last_failure_ends_the_turn(studio, bus, status):
    async with serve(refuse(status, "Not today")) as server:
        notices = await chat(studio, bus, server.url, retry=RetryPolicy(max_attempts=2, initial_delay=0.05))
        await expect(studio.page.locator(".answer .notice.bad")).to_contain_text("Not today")
        await expect(studio.page.locator(".busy")).to_have_count(0)
        await expect(notices).to_be_empty()
