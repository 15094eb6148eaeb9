"""The A2A bridge beside the official SDK's server, on each binding and door, and with many streams open.

usage: python -m benchmarks.bridge [--seconds S] [--rounds N] [--streams N] [--alone] [BINDING...]

Caller, bridge, worker and server are separate processes, and every task is stored. The peer keeps its tasks in memory,
and is driven by the same caller as "json-rpc". The figures are the medians of the rounds.
"""

import argparse
import asyncio
import itertools
import json
import resource
import uuid
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from statistics import median

import aiohttp
import psutil
import uvloop

from benchmarks import harness
from benchmarks.peers import TEXT
from protolink_bus import Agent, MockLLM
from tests.nats_server import free_port

PEER, TOKENS = "a2a-memory", 100
STORY = " ".join(["word"] * TOKENS)


class Paced(MockLLM):
    """Each token in a turn of its own, as from a network, so that each is an event of its own."""

    async def generate(self, request, on_token):
        for token in [*["word "] * (TOKENS - 1), "word"]:
            on_token(token)
            await asyncio.sleep(0)
        return await super().generate(request, None)


echo, sleeper, teller = Agent("echo"), Agent("sleeper"), Agent("teller", llm=Paced([STORY]))


@echo.handler
async def repeat(task, run):
    return task.prompt


@sleeper.handler
async def sleep(task, run):
    await run.sleep(3600)


@contextmanager
def stage():
    """The agents' URL, the gRPC address, and the processes."""
    agents, port, grpc_port = (
        [f"benchmarks.bridge:{name}" for name in ("echo", "sleeper", "teller")],
        free_port(),
        free_port(),
    )
    command = (
        "-m",
        "protolink_cli",
        "bridge",
        "--port",
        str(port),
        "--grpc-port",
        str(grpc_port),
        "--mcp",
        "--openai",
        "--max-streams",
        "99999",
    )
    with (
        harness.server() as server,
        harness.worker(server.url, *agents) as worker,
        harness.process(*command, NATS_URL=server.url) as bridge,
    ):
        yield f"http://127.0.0.1:{port}/agents", f"127.0.0.1:{grpc_port}", (bridge, worker, server.process)


def params():
    return {"message": {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": TEXT}]}}


def rpc(method, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params()}


def check(task):
    assert task["artifacts"][0]["parts"][0]["text"] == TEXT


async def json_rpc(stack, http, url, _):
    async def call():
        async with http.post(f"{url}/echo", json=rpc("SendMessage")) as response:
            check((await response.json())["result"]["task"])

    return call


async def rest(stack, http, url, _):
    async def call():
        async with http.post(f"{url}/echo/message:send", json=params()) as response:
            check((await response.json())["task"])

    return call


async def legacy(stack, http, url, _):
    async def call():
        body = rpc("message/send")
        body["params"]["message"]["role"] = "user"
        async with http.post(f"{url}/echo", json=body, headers={"A2A-Version": "0.3"}) as response:
            check((await response.json())["result"])

    return call


async def websocket(stack, http, url, _):
    socket, ids, waiting = await stack.enter_async_context(http.ws_connect(f"{url}/echo/ws")), itertools.count(), {}

    async def read():
        async for frame in socket:
            waiting.pop((answer := frame.json())["id"]).set_result(answer)

    async def call():
        answer = waiting[id := next(ids)] = asyncio.get_running_loop().create_future()
        await socket.send_json(rpc("SendMessage", id))
        check((await answer)["result"]["task"])

    stack.callback(asyncio.create_task(read()).cancel)
    return call


async def over_grpc(stack, http, _, address):
    import grpc
    from a2a.types import a2a_pb2, a2a_pb2_grpc

    stub = a2a_pb2_grpc.A2AServiceStub(await stack.enter_async_context(grpc.aio.insecure_channel(address)))

    async def call():
        message = {"message_id": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": TEXT}]}
        answer = await stub.SendMessage(a2a_pb2.SendMessageRequest(tenant="echo", message=message))
        assert answer.task.artifacts[0].parts[0].text == TEXT

    return call


async def streaming(agent, expected, stack, http, url, _):
    async def call():
        text = ""
        async with http.post(f"{url}/{agent}", json=rpc("SendStreamingMessage")) as response:
            for event in (await response.text()).split("data: ")[1:]:
                if chunk := json.loads(event)["result"].get("artifactUpdate"):
                    text = text * chunk.get("append", False) + chunk["artifact"]["parts"][0]["text"]
        assert text == expected

    return call


MCP_HEADERS = {"Accept": "application/json, text/event-stream"}
MCP_CALL = {"name": "echo", "arguments": {"prompt": TEXT}}


async def mcp_post(http, url, headers, method, params, id=1):
    body = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
    async with http.post(url.replace("agents", "mcp"), json=body, headers=MCP_HEADERS | headers) as response:
        return response.headers, json.loads((await response.text()).rpartition("data: ")[2])["result"]


async def mcp(stack, http, url, _):
    version = "2026-07-28"
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": "tools/call", "Mcp-Name": "echo"}
    meta = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}

    async def call():
        _, result = await mcp_post(http, url, headers, "tools/call", MCP_CALL | {"_meta": meta})
        assert result["content"][0]["text"] == TEXT

    return call


async def mcp_session(stack, http, url, _):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    opened, _ = await mcp_post(http, url, {}, "initialize", hello)
    headers, ids = {"Mcp-Session-Id": opened["Mcp-Session-Id"]}, itertools.count(2)

    async def call():
        _, result = await mcp_post(http, url, headers, "tools/call", MCP_CALL, next(ids))
        assert result["content"][0]["text"] == TEXT

    return call


async def chat(agent, expected, stream, stack, http, url, _):
    async def call():
        messages = [{"role": "user", "content": TEXT}]
        body = {"model": agent, "messages": messages, "stream": stream, "user": uuid.uuid4().hex}
        async with http.post(url.replace("agents", "v1/chat/completions"), json=body) as response:
            if stream:
                chunks = map(json.loads, (await response.text()).split("data: ")[1:-1])
                text = "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)
            else:
                text = (await response.json())["choices"][0]["message"]["content"]
        assert text == expected

    return call


BINDINGS = {
    "json-rpc": json_rpc,
    "http+json": rest,
    "json-rpc-0.3": legacy,
    "websocket": websocket,
    "grpc": over_grpc,
    "stream": partial(streaming, "echo", TEXT),
    f"stream-{TOKENS}-tokens": partial(streaming, "teller", STORY),
    "mcp": mcp,
    "mcp-session": mcp_session,
    "openai": partial(chat, "echo", TEXT, False),
    "openai-stream": partial(chat, "echo", TEXT, True),
    f"openai-stream-{TOKENS}-tokens": partial(chat, "teller", STORY, True),
}


def session():
    return aiohttp.ClientSession(headers={"A2A-Version": "1.0"}, connector=aiohttp.TCPConnector(limit=0))


async def ours(binding, seconds):
    with stage() as (url, grpc_address, processes):
        async with session() as http, AsyncExitStack() as stack:
            call = await BINDINGS[binding](stack, http, url, grpc_address)
            return {n: await harness.measure(call, n, seconds, *processes) for n in (1, 64)}


async def open_streams(count):
    """Each stream follows a task of its own."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, count + 1000), most))
    with stage() as (url, _, processes):
        bridge = psutil.Process(processes[0].pid)
        async with session() as http, AsyncExitStack() as stack:

            async def open_one():
                response = await stack.enter_async_context(
                    http.post(f"{url}/sleeper", json=rpc("SendStreamingMessage"))
                )
                while b"WORKING" not in (line := await response.content.readline()):
                    assert line, "a stream has ended"

            before = bridge.memory_info().rss
            for start in range(0, count, 100):
                await asyncio.gather(*(open_one() for _ in range(min(100, count - start))))
            await asyncio.sleep(10)  # until the streams only poll
            bridge.cpu_percent()
            await asyncio.sleep(10)
            metrics = await (await http.get(url.replace("agents", "metrics"))).text()
            assert f"open_streams {count}\n" in metrics, metrics
            memory = f"{bridge.memory_info().rss / 1e6:.0f} MB resident ({before / 1e6:.0f} MB with none)"
            print(f"\n{count:,} open streams: {memory}, {bridge.cpu_percent():.0f}% of a core")


def report(rounds):
    def figure(name, callers, field="per_s"):
        return median(each[name][callers][field] for each in rounds)

    base = PEER if PEER in rounds[0] else next(iter(rounds[0]))
    print(f"| SendMessage | 1 caller, tasks/s | ÷ {base} | 64 callers, tasks/s | ÷ {base} | CPU µs a task |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in rounds[0]:
        cells = [f"{figure(name, n):,.0f} | {figure(name, n) / figure(base, n):.2f}" for n in (1, 64)]
        print(f"| {name} | {' | '.join(cells)} | {figure(name, 64, 'cpu_us'):,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--alone", action="store_true", help="leave out the peer")
    parser.add_argument("bindings", nargs="*", default=list(BINDINGS))
    args = parser.parse_args()
    rounds = []
    for _ in range(args.rounds):
        rounds.append({} if args.alone else {PEER: harness.peer(PEER, args.seconds)})
        rounds[-1] |= {binding: uvloop.run(ours(binding, args.seconds)) for binding in args.bindings}
    if rounds:
        report(rounds)
    if args.streams:
        uvloop.run(open_streams(args.streams))


if __name__ == "__main__":
    main()
