import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from protolink_bridges import Bridge
from tests.bridge.calling import Caller, Screen
from tests.cli.shell import Shell


@pytest.fixture
def settings(nats):
    return nats


@pytest.fixture
async def stack(serve):
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def bridge(settings, stack):
    """`await bridge(*agents, **options)` starts a bridge in this process."""
    return lambda *agents, **options: stack.enter_async_context(Bridge(*agents, port=0, **settings | options))


@pytest.fixture
def expose(serve, bridge, http):
    """`await expose(*agents, **options)` serves them behind a bridge, and gives a caller of the first."""

    async def expose(*agents, **options):
        await serve(*agents)
        caller = Caller(http, f"{(started := await bridge(**options)).address}/agents/{agents[0].name}")
        caller.bridge = started
        return caller

    return expose


@pytest.fixture
def shell(settings, tmp_path):
    with Shell(tmp_path, NATS_URL=settings["url"], PROTOLINK_NAMESPACE=settings["namespace"]) as shell:
        yield shell


@pytest.fixture
def bridge_process(shell):
    """Starts `protolink-bus bridge`, and gives the process with its `url`."""

    def start(*args, **variables):
        process = shell.start("bridge", "--port", "0", "--json", *args, **variables)
        process.url = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))["url"]
        return process

    return start


@pytest.fixture
def site(stack):
    """`await site(handler)` answers every request on a loopback port, and gives its URL."""

    async def site(handler):
        runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    return site


@pytest.fixture
async def hook(site):
    class Hook:
        status, tries, screen = 200, [], Screen()

    async def receive(request):
        Hook.tries.append((request.headers, body := await request.json()))
        if Hook.status == 200 and "kind" not in body:
            Hook.screen.show(body)
        return web.Response(status=Hook.status, headers={"Location": "/elsewhere"})

    Hook.url = await site(receive)
    return Hook
