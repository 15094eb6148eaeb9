import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from protolink_bus.errors import InvalidArgumentsError, OutcomeUnknownError, ToolError, UsageError
from protolink_bus.tools import MCPServer
from tests.web_server import serve

EXAMPLE = str(Path(__file__).with_name("mcp_example.py"))


class Stdio:
    def options(self):
        return {"command": sys.executable, "args": [EXAMPLE], "env": {"GIVEN": "yes"}}

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)


class Http:
    """The listening socket outlives the server, as it does under a service manager."""

    def __init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.start()

    def start(self):
        fd = self.socket.fileno()
        self.process = subprocess.Popen([sys.executable, EXAMPLE, str(fd)], pass_fds=[fd])

    def options(self):
        url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp?token=hush"
        return {"url": url, "headers": {"Authorization": "Bearer key\n"}}

    def stop(self):
        self.process.kill()
        self.process.wait()

    def kill(self, pid):
        assert pid == self.process.pid
        self.stop()
        self.start()


@pytest.fixture(scope="module")
def http():
    http = Http()
    with http.socket:
        yield http
        http.stop()


@pytest.fixture(params=["stdio", "http"])
def host(request):
    return Stdio() if request.param == "stdio" else request.getfixturevalue("http")


async def use(tools, name, **args):
    [tool] = [tool for tool in tools if tool.name == name]
    return await tool.call(tool.validate(args))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def kill_in_mid_call(host, tools, log):
    log.touch()
    call = asyncio.create_task(use(tools, "hang_once", log=str(log)))
    await until(lambda: log.read_text() or call.done())
    host.kill(int(log.read_text()))
    return await call


async def test_tools_are_listed_over_all_pages_and_called(host):
    async with MCPServer(**host.options(), prefix="x_", capabilities={"refuse": ["shop.write"]}).open() as tools:
        assert [tool.name for tool in tools] == ["x_add", "x_whoami", "x_refuse", "x_draw", "x_hang_once"]
        assert (tools[0].description, tools[0].idempotent) == ("Add two numbers.", False)
        assert (tools[0].capabilities, tools[2].capabilities) == (("mcp.x_add",), ("shop.write",))
        sums = await asyncio.gather(*(use(tools, "x_add", a=n, b=1) for n in range(20)))
        assert sums == [{"result": n + 1} for n in range(20)]
        assert await use(tools, "x_draw") == {"content": [{"type": "image", "data": "cG5n", "mimeType": "image/png"}]}
        with pytest.raises(InvalidArgumentsError, match="'b' is a required"):
            await use(tools, "x_add", a=1)
        with pytest.raises(ToolError, match="out of stock"):
            await use(tools, "x_refuse")
    with pytest.raises(ToolError, match="closed"):
        await use(tools, "x_add", a=1, b=1)


async def test_a_kill_in_mid_call_leaves_the_outcome_unknown_and_later_calls_reconnect(host, tmp_path):
    async with MCPServer(**host.options()).open() as tools:
        with pytest.raises(OutcomeUnknownError, match="mid-call"):
            await kill_in_mid_call(host, tools, tmp_path / "log")
        answers = await asyncio.gather(*(use(tools, "whoami") for _ in range(5)))
    assert len(set(answers)) == 1
    assert len((tmp_path / "log").read_text().split()) == 1


async def test_a_trusted_idempotent_call_is_made_again_after_a_kill(host, tmp_path):
    async with MCPServer(**host.options(), trusted=True).open() as tools:
        assert [tool.name for tool in tools if tool.idempotent] == ["add", "hang_once"]
        assert await kill_in_mid_call(host, tools, tmp_path / "log") == "done"
    assert len(set((tmp_path / "log").read_text().split())) == 2


async def test_a_child_gets_only_its_env_is_restarted_when_idle_and_ends_with_the_source(monkeypatch):
    monkeypatch.setenv("KEPT_BACK", "secret")
    async with MCPServer(**Stdio().options()).open() as tools:
        first, *env = (await use(tools, "whoami")).split()
        assert env == ["yes", "None"]
        Stdio().kill(int(first))
        await until(lambda: not psutil.pid_exists(int(first)))
        second = (await use(tools, "whoami")).split()[0]
    assert first != second
    assert not psutil.pid_exists(int(second))


async def test_a_server_that_answers_400_to_a_forgotten_session_is_joined_again():
    """As the reference server on the TypeScript SDK does after a restart."""
    sessions = [1]

    async def handle(request):
        message = await request.json() if request.method == "POST" else {}
        if "id" not in message:
            return web.Response(status=202 if message else 405)
        reply, session = {"jsonrpc": "2.0", "id": message["id"]}, str(sessions[-1])
        if message["method"] != "initialize" and request.headers.get("Mcp-Session-Id") != session:
            refusal = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
            return web.json_response(reply | {"error": refusal}, status=400)
        about = {"name": "old", "version": "1"}
        result = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about},
            "tools/list": {"tools": [{"name": "session", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": session}]},
        }.get(message["method"], {})
        return web.json_response(reply | {"result": result}, headers={"Mcp-Session-Id": session})

    async with serve(handle) as server, MCPServer(url=f"http://127.0.0.1:{server.port}/mcp").open() as tools:
        assert await use(tools, "session") == "1"
        sessions.append(2)
        assert await use(tools, "session") == "2"


@pytest.mark.parametrize(("trusted", "error"), [(False, OutcomeUnknownError), (True, ToolError)])
async def test_a_call_times_out(http, tmp_path, trusted, error):
    async with MCPServer(**http.options(), timeout=0.3, trusted=trusted).open() as tools:
        with pytest.raises(error, match=r"within 0\.3 s"):
            await use(tools, "hang_once", log=str(tmp_path / "log"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"command": "http://127.0.0.1/mcp?key=hush"}, "url="),
        ({"command": "npx -y a/server --key hush"}, "one program"),
        ({"command": "npx", "timeout": None}, "timeout"),
    ],
)
def test_a_slip_in_the_options_is_named_and_no_secret(options, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        MCPServer(**options)
    assert "hush" not in str(caught.value)


async def test_a_failure_to_open_names_its_cause_and_no_secret(http):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for options, cause in [
            ({"command": "no-such-program"}, "No such file"),
            ({"command": sys.executable, "args": ["-c", "'hush'"]}, "Connection closed"),
            ({"url": http.options()["url"]}, "HTTP 401"),
            ({"url": f"http://127.0.0.1:{unused.getsockname()[1]}/hush"}, "ConnectError"),
            (http.options() | {"capabilities": {"ad": []}}, "Did you mean 'add'"),
        ]:
            with pytest.raises((ToolError, UsageError), match=cause) as caught:
                async with MCPServer(**options).open():
                    pass
            assert "hush" not in str(caught.value)
