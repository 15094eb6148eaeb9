"""A damaged request gets an answer or a clear refusal on each binding: no internal error, and no silence.

No request here holds a URL, so no damage can make the bridge call out.
"""

import asyncio
import json
from collections import Counter
from random import Random
from urllib.parse import quote

import aiohttp
import grpc
import pytest
from a2a.types import a2a_pb2
from google.protobuf import json_format
from yarl import URL

from protolink_bridges import Bridge
from protolink_bridges.inbound.bindings.grpc import DEFINITION
from protolink_bridges.inbound.bindings.http import ROUTES
from protolink_bus import Agent, MockLLM
from tests.bridge.calling import Caller, state
from tests.fuzz import damage

ROUNDS = 400
HEADERS = {"A2A-Version": "1.0", "Content-Type": "application/json"}
PARTS = [{"text": "a"}, {"data": {"tool": "add", "args": {"a": 1}}}, {"raw": "AA==", "mediaType": "text/plain"}]
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "contextId": "c", "metadata": {"k": 1}, "referenceTaskIds": ["t"]}
SEND = {"configuration": {"historyLength": 1, "acceptedOutputModes": ["text/plain"]}, "metadata": {"k": [1]}}
LIST = {"pageSize": 2, "contextId": "d", "status": "TASK_STATE_COMPLETED", "includeArtifacts": True}
LIST |= {"statusTimestampAfter": "2020-01-01T00:00:00Z", "pageToken": "20990101T000000.0Z_a"}


@pytest.fixture
def settings(nats):
    return nats


class Fuzzer:
    def __init__(self, bridge, http, id):
        self.bridge, self.http, self.random, self.outcomes = bridge, http, Random(1), Counter()
        sends = [SEND | {"message": MESSAGE | {"parts": [part]}} for part in PARTS]
        self.requests = [
            *((method, send) for method in ("SendMessage", "SendStreamingMessage") for send in sends),
            ("SendMessage", {"message": MESSAGE | {"parts": PARTS[:1], "taskId": id}}),
            *((method, {"id": id}) for method in ("CancelTask", "SubscribeToTask")),
            ("GetTask", {"id": id, "historyLength": 1}),
            ("ListTasks", LIST),
            ("ListTaskPushNotificationConfigs", {"taskId": id, "pageSize": 1, "pageToken": "a"}),
            *((f"{verb}TaskPushNotificationConfig", {"taskId": id, "id": "a"}) for verb in ("Get", "Delete")),
        ]

    def judge(self, answer, sent):
        if error := answer.get("error"):
            assert error["code"] not in (-32603, 500, 503) and error["message"], sent
        self.outcomes["refused" if error else "answered"] += 1

    async def post(self, verb, url, body, headers=HEADERS):
        async with self.http.request(verb, url, data=body, headers=headers) as response:
            assert response.status < 500, (url, body)
            if response.status == 405:  # with its id gone, the path is another route's
                return
            data = await response.read()
        streamed = [line[5:] for line in data.splitlines() if line.startswith(b"data:")]
        for each in streamed or [data]:
            self.judge(json.loads(each), (url, body))

    def frame(self, method, params):
        return damage.in_json(self.random, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    async def jsonrpc(self, method, params):
        await self.post("POST", self.bridge.address, self.frame(method, params))

    async def legacy(self, method, params):
        names = {"SendMessage": "message/send", "SendStreamingMessage": "message/stream", "CancelTask": "tasks/cancel"}
        if "message" in params:
            parts = [{"kind": "text", "text": "a"}, {"kind": "file", "file": {"bytes": "AA==", "name": "a.txt"}}]
            params = {"message": params["message"] | {"role": "user", "parts": parts}}
        frame = self.frame(names.get(method, "tasks/get"), params)
        await self.post("POST", self.bridge.address, frame, HEADERS | {"A2A-Version": "0.3"})

    async def rest(self, method, params):
        verb, path = next(route[:2] for route in ROUTES if route[2] == method)
        spoilt = params | {self.random.choice(list(params)): self.random.choice(damage.JUNK)}
        text = {key: quote(str(value), safe="", errors="surrogatepass") for key, value in spoilt.items()}
        url = f"{self.bridge.address}{path.format(**text)}?{'&'.join(map('='.join, text.items()))}"
        await self.post(verb, URL(url, encoded=True), damage.in_json(self.random, params) if verb == "POST" else None)

    async def websocket(self, method, params):
        async with self.http.ws_connect(f"{self.bridge.address}/ws") as socket:
            await socket.send_bytes(frame := self.frame(method, params))
            self.judge(answer := await socket.receive_json(), frame)
            while "Stream" in method and "result" in answer:
                self.judge(answer := await socket.receive_json(), frame)

    async def grpc(self, method, params):
        request = getattr(a2a_pb2, DEFINITION.methods_by_name[method].input_type.name)()
        try:
            data = json_format.ParseDict(damage.in_shape(self.random, params), request).SerializeToString()
        except (json_format.ParseError, TypeError, SystemError):  # protobuf cannot say that, so spoil its bytes
            data = damage.in_bytes(self.random, json_format.ParseDict(params, request).SerializeToString())
        async with grpc.aio.insecure_channel(f"127.0.0.1:{self.bridge.grpc_port}") as channel:
            try:
                assert [each async for each in channel.unary_stream(f"/{DEFINITION.full_name}/{method}")(data)]
                self.outcomes["answered"] += 1
            except grpc.aio.AioRpcError as error:
                assert error.code().name not in ("INTERNAL", "UNKNOWN", "UNAVAILABLE") and error.details(), data
                self.outcomes["refused"] += 1


@pytest.mark.filterwarnings("ignore::FutureWarning:google.protobuf.json_format")  # about the junk that it is given
@pytest.mark.parametrize("binding", ["jsonrpc", "legacy", "rest", "websocket", "grpc"])
async def test_a_damaged_request_is_answered_or_clearly_refused(binding, settings, serve):
    agent = Agent("helper", llm=MockLLM(["Hello."]))

    @agent.tool
    async def add(a: int) -> int:
        return a + 1

    await serve(agent)
    async with Bridge("helper", port=0, grpc_port=0, **settings) as bridge, aiohttp.ClientSession() as http:
        call = Caller(http, bridge.address)
        fuzzer = Fuzzer(bridge, http, (await call.send("Hi.", contextId="c"))["id"])
        for _ in range(ROUNDS):
            await asyncio.wait_for(getattr(fuzzer, binding)(*fuzzer.random.choice(fuzzer.requests)), 30)
        assert min(fuzzer.outcomes["answered"], fuzzer.outcomes["refused"]) > 10
        assert state(await call.send("Still there?")) == "completed"
