import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from protolink_bus import AgentClient, Worker
from protolink_studio.server import create_app, listen
from tests.studio.chromium import launch

PATIENCE = 60_000
"""In milliseconds, for each wait. Only a failure uses it up."""
expect.set_options(timeout=PATIENCE)


class Studio:
    """The editor, as a person works it."""

    def __init__(self, page, stack):
        self.page, self._stack = page, stack

    async def visit(self, path, **options):
        await self.page.goto(await self._stack.enter_async_context(listen(create_app(**options), 0)) + path)

    async def open(self, **options):
        await self.visit("studio", **options)
        await self.page.locator(".canvas").wait_for()

    def node(self, label):
        return self.page.locator(".node").filter(has=self.page.locator("b").get_by_text(label, exact=True))

    def field(self, label):
        return self.page.locator(".inspector").get_by_label(label, exact=True)

    async def press(self, name):
        dialog = self.page.locator("dialog[open]")
        await (dialog if await dialog.count() else self.page).get_by_role("button", name=name, exact=True).click()

    async def add(self, kind, label):
        await self.press(f"Add {kind}")
        await self.field("Label").fill(label)

    async def grab(self, locator):
        await locator.hover()
        await self.page.mouse.down()

    async def connect(self, source, target):
        await self.grab(self.node(source).locator(".port.right"))
        await self.node(target).hover()
        await self.page.mouse.up()

    async def load(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        await self.page.set_input_files("[type=file]", {"name": "a.json", "mimeType": "text/plain", "buffer": data})

    async def export(self):
        async with self.page.expect_download() as download:
            await self.press("Export")
        return json.loads(Path(await (await download.value).path()).read_text())

    async def health_is(self, text):
        await expect(self.page.locator(".health")).to_have_text(text)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright, await launch(playwright) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def studio(browser):
    """Any script error, breach of the page's policy or request to another host fails the test."""
    faults, local = [], ("http://127.0.0.1:", "file:", "data:", "blob:")
    async with AsyncExitStack() as stack, await browser.new_context(viewport={"width": 1600, "height": 900}) as context:
        context.set_default_timeout(PATIENCE)
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        yield Studio(page, stack)
    assert faults == []


class Bus:
    def __init__(self, settings, stack, client):
        self.settings, self.client, self._stack = settings, client, stack

    async def serve(self, *agents, **options):
        return await self._stack.enter_async_context(Worker(*agents, **self.settings, drain_timeout=0.2, **options))


@pytest_asyncio.fixture(loop_scope="module")
async def bus(nats):
    async with AsyncExitStack() as stack:
        yield Bus(nats, stack, await stack.enter_async_context(AgentClient(**nats)))
