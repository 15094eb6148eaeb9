import asyncio
import datetime
import ipaddress
import json
import random
import ssl
import time

import aiohttp
import grpc
import jwt
import pytest
from a2a.types import a2a_pb2, a2a_pb2_grpc
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from protolink_bridges import JWT, Bridge
from protolink_bus import Agent, Budget, MockLLM, Worker
from protolink_bus.errors import UsageError
from tests.bridge import crew
from tests.bridge.calling import Caller, Refused, message, state, text
from tests.nats_server import NatsServer

SECRET = "a-secret-of-more-than-thirty-two-bytes"
KEYS = {"ann": "key-of-ann-0123456789", "bob": "key-of-bob-0123456789"}


def bearer(key=SECRET, algorithm="HS256", kid="one", **claims):
    claims = {"sub": "ann", "iss": "us", "aud": "bridge", "exp": time.time() + 600} | claims
    claims = {name: value for name, value in claims.items() if value is not None}
    return {"Authorization": f"Bearer {jwt.encode(claims, key, algorithm, {'kid': kid})}"}


def as_users(call):
    return [Caller(call.http, call.url, **{"X-API-Key": key}) for key in KEYS.values()]


@pytest.mark.parametrize(
    "options",
    [{"host": "0.0.0.0"}, {"host": ""}, {"public_url": "https://a.invalid"}, {"allowed_hosts": ["a.invalid"]}],
)
def test_anything_but_loopback_needs_authentication(options):
    with pytest.raises(UsageError, match="needs authentication"):
        Bridge(**options)
    Bridge(**options, api_keys=KEYS)


async def test_only_valid_tokens_get_in(expose, http):
    call = await expose(crew.helper(), jwt=JWT(SECRET, issuer="us", audience="bridge", leeway=120))
    for good in bearer(), bearer(exp=time.time() - 5):
        assert state(await Caller(http, call.url, **good).send("Hello")) == "completed"
    wrong = [bearer(SECRET[::-1]), bearer(None, "none"), bearer(iss="them"), bearer(aud="x"), bearer(exp=None)]
    for bad in {}, {"Authorization": "Bearer é"}, bearer(exp=time.time() - 200), bearer(sub=None), *wrong:
        with pytest.raises(Refused, match="UNAUTHENTICATED") as refused:
            await Caller(http, call.url, **bad).send("Hello")
        assert refused.value.status == 401
    for path, status in {"agents": 401, "metrics": 401, "agents/helper/ws": 401, "healthz": 200, "readyz": 200}.items():
        assert (await http.get(f"{call.bridge.address}/{path}")).status == status
    assert "bearer" in (await (await http.get(f"{call.url}/.well-known/agent-card.json")).json())["securitySchemes"]


async def test_tokens_are_checked_against_the_issuers_keys(expose, site, http):
    ours, theirs, reads = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1()), []

    async def keys(request):
        reads.append(1)
        return web.json_response(
            {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(ours.public_key(), True) | {"kid": "one"}]}
        )

    call = await expose(crew.helper(), jwt=JWT(jwks_url=await site(keys), audience="bridge"))
    assert state(await Caller(http, call.url, **bearer(ours, "ES256")).send("Hello")) == "completed"
    for bad in bearer(theirs, "ES256"), bearer(), *[bearer(theirs, "ES256", kid="two")] * 10:
        with pytest.raises(Refused, match="UNAUTHENTICATED"):
            await Caller(http, call.url, **bad).send("Hello")
    assert len(reads) <= 2


async def test_callers_see_only_their_own_tasks(expose, client, http):
    manager, clerk, _ = crew.office()
    clerk.card.expose_a2a = True
    ann, bob = as_users(await expose(manager, clerk, api_keys=KEYS, approvers=["key:bob"]))
    id, inner = (await ann.send("70"))["id"], await client.submit("manager", "1")
    (request,) = await client.approvals(id)
    as_clerk = Caller(http, ann.url.replace("manager", "clerk"), **ann.headers)
    for caller, other in (bob, id), (ann, inner), (as_clerk, id), (as_clerk, request.task_id):
        approval = message({"data": {"request": request.id, "decision": "approve"}}, taskId=other)
        params = {"id": other, "taskId": other, "url": ann.url, "message": approval}
        webhooks = [f"{verb}TaskPushNotificationConfig" for verb in ("Create", "Get", "Delete")]
        tasks = ["SendMessage", "SendStreamingMessage", "GetTask", "CancelTask", "SubscribeToTask"]
        for method in *tasks, *webhooks, "ListTaskPushNotificationConfigs":
            with pytest.raises(Refused, match=f"TASK_NOT_FOUND: There is no task '{other}'.$"):
                await caller(method, **params)
    assert [(await each("ListTasks"))["totalSize"] for each in (ann, bob, as_clerk)] == [1, 0, 0]


async def test_two_callers_with_one_context_id_share_nothing(expose):
    recall = MockLLM([lambda messages: " ".join(each.content for each in messages if each.role == "user")])
    ann, bob = as_users(await expose(Agent("chat", llm=recall), api_keys=KEYS))
    context = (await ann.send("private"))["contextId"]
    assert text((await bob.send("mine", contextId=context))["artifacts"][0]) == "mine"
    assert text((await ann.send("more", contextId=context))["artifacts"][0]) == "private more"


async def test_the_right_to_approve_is_granted_apart(expose, http):
    manager, clerk, paid = crew.office()
    call = await expose(manager, clerk, jwt=JWT(SECRET, audience="bridge"))
    plain, approver = (Caller(http, call.url, **bearer(scope=scope)) for scope in ("read", "read a2a:approve"))
    task = await plain.send("70")
    id = task["status"]["message"]["parts"][1]["data"]["requests"][0]["id"]
    with pytest.raises(Refused, match="PERMISSION_DENIED"):
        await plain.send({"data": {"request": id, "decision": "approve"}}, taskId=task["id"])
    assert paid == []
    await approver.send({"data": {"request": id, "decision": "approve"}}, taskId=task["id"])
    assert paid == [70]


async def test_metadata_sets_no_budget_permission_or_owner(expose, client):
    call = await expose(Agent("thrifty", llm=MockLLM(), budget=Budget(max_llm_calls=0)))
    wish = {"budget": {"max_llm_calls": 9}, "permissions": {"*": "allow"}, "a2a_caller": "key:root"}
    wish |= {"run_context": dict(wish)}
    task = (await call("SendMessage", message=message("Go.", metadata=wish), metadata=wish))["task"]
    stored = await client.get_task(task["id"])
    assert (stored.failure.code, stored.context.budget, stored.context.permissions) == ("budget_exceeded", None, {})
    assert stored.context.metadata["a2a_caller"] == "anonymous"


async def test_metadata_does_not_replace_the_declared_output(expose):
    call = await expose(Agent("counter", llm=MockLLM(["7"]), output=int))
    task = await call.send({"text": "Count.", "metadata": {"output_schema": {"type": "string"}, "mine": 1}})
    assert task["artifacts"][0]["parts"] == [{"data": 7}]
    assert task["history"][0]["parts"][0]["metadata"] == {"mine": 1}


async def test_a_failure_shows_neither_its_traceback_nor_its_text(expose):
    task = await (await expose(crew.helper())).send("crash")
    assert text(task["status"]["message"]) == "The agent failed (ValueError)."
    assert "hunter2" not in str(task) and "Traceback" not in str(task)


async def test_host_and_origin_are_checked_on_websocket_too(expose, http):
    call = await expose(crew.helper(), allowed_origins=["https://app.invalid"])
    for headers in {"Host": "other.invalid"}, {"Origin": "https://other.invalid"}, {"Origin": "null"}:
        assert (await http.post(call.url, json={}, headers=headers)).status == 403
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await http.ws_connect(f"{call.url}/ws", headers=headers)
    for verb in "OPTIONS", "POST":
        allowed = await http.request(verb, call.url, headers={"Origin": "https://app.invalid"})
        assert allowed.ok and allowed.headers["Access-Control-Allow-Origin"] == "https://app.invalid"


async def test_bodies_nesting_and_streams_have_limits(expose, http):
    call = await expose(crew.helper(), max_body=2**21, max_streams=1)
    assert len(text((await call.send("x" * 2**20 + "y"))["artifacts"][0])) == 2**20 + 1
    with pytest.raises(Refused, match="TOO_LARGE"):
        await call.send("x" * 2**21)
    await call.send({"data": json.loads("[" * 50 + "]" * 50)}, *["x"] * 100)
    for depth in 65, 100_000:
        response = await http.post(
            call.url, data="[" * depth + "]" * depth, headers={"Content-Type": "application/json"}
        )
        assert "nests more than 64" in await response.text()
    async with call.stream("SendStreamingMessage", message=message("wait")):
        with pytest.raises(Refused, match="1 open streams"):
            await call("SendStreamingMessage", message=message("Hello"))


async def test_each_caller_has_its_own_rate(expose):
    ann, bob = as_users(await expose(crew.helper(), api_keys=KEYS, rate=0.01))
    await ann("ListTasks")
    with pytest.raises(Refused, match="requests a second") as refused:
        await ann("ListTasks")
    assert refused.value.status == 429
    await bob("ListTasks")


async def test_no_malformed_request_is_an_internal_error(expose, http):
    call, rng = await expose(crew.helper()), random.Random(6)
    junk = [None, True, 0, -1, 1.5, 2**70, "", "é\0", "x" * 600, [], [None], [[]], {}, {"a": {}}]

    def damaged(value):
        if rng.random() < 0.08:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(each) for key, each in value.items() if rng.random() > 0.04}
        return [damaged(each) for each in value] if isinstance(value, list) else value

    id = (await call.send("ask"))["id"]
    parts = [{"kind": "text", "text": "a"}, {"data": {"tool": "add", "args": {"a": 1}}}, {"file": {"bytes": "AA=="}}]
    hook = {"url": call.url, "authentication": {"scheme": "a", "schemes": ["a"]}}
    query = {
        "id": id,
        "taskId": id,
        "pageSize": 1,
        "pageToken": "",
        "status": 3,
        "pushNotificationConfig": hook,
        **hook,
    }
    requests = [
        ("1.0", "SendMessage", {"message": message(*parts[:2], contextId="c"), "configuration": {"historyLength": 1}}),
        ("0.3", "message/send", {"message": message(*parts, role="user"), "configuration": {"blocking": True}}),
        *(("1.0", method, query) for method in ("GetTask", "ListTasks", "CreateTaskPushNotificationConfig")),
        *(("0.3", f"tasks/pushNotificationConfig/{verb}", query) for verb in ("set", "get", "list", "delete")),
    ]
    for version, method, params in requests * 40:
        body = damaged({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        answer = await (await http.post(call.url, json=body, headers={"A2A-Version": version})).json()
        assert answer.get("error", {}).get("code") != -32603, body


async def test_tls_and_keys_hold_for_http_and_grpc(expose, tmp_path):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.datetime.now(),
    )
    day, address = datetime.timedelta(days=2), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = unsigned.add_extension(x509.SubjectAlternativeName([address]), False).sign(key, hashes.SHA256())
    pem, bare = serialization.Encoding.PEM, serialization.NoEncryption()
    (certificate := tmp_path / "cert.pem").write_bytes(signed.public_bytes(pem))
    (private := tmp_path / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, bare))
    call = await expose(crew.helper(), certificate=certificate, private_key=private, api_keys=KEYS, grpc_port=0)

    trusting = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate))
    async with aiohttp.ClientSession(connector=trusting) as http:
        task = await Caller(http, call.url, Authorization=f"Bearer {KEYS['ann']}").send("Hello")
    assert call.url.startswith("https://")
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    async with grpc.aio.secure_channel(f"127.0.0.1:{call.bridge.grpc_port}", credentials) as channel:
        get, query = (
            a2a_pb2_grpc.A2AServiceStub(channel).GetTask,
            a2a_pb2.GetTaskRequest(tenant="helper", id=task["id"]),
        )
        assert (await get(query, metadata=[("x-api-key", KEYS["ann"])])).id == task["id"]
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await get(query)


async def test_a_caller_is_told_that_the_store_is_full(tmp_path, http):
    with NatsServer(tmp_path, "jetstream { max_file_store: 4MB }") as small:
        async with Worker(crew.helper(), url=small.url), Bridge("helper", port=0, url=small.url) as bridge:
            call = Caller(http, bridge.address)
            with pytest.raises(Refused, match=r"UNAVAILABLE.*no room for new work"):
                for _ in range(100):
                    await call.send("x" * 100_000)


async def test_readiness_follows_the_bus_and_metrics_count(server, http, until):
    async with Bridge("helper", port=0, url=server.url, outage_timeout=0.5) as bridge:

        async def answers(status):
            return (await http.get(f"{bridge.address}/readyz")).status == status

        async with Worker(crew.helper(), url=server.url):
            await (call := Caller(http, bridge.address)).send("Hello")
        assert await answers(200)
        await asyncio.to_thread(server.kill)
        await until(lambda: answers(503))
        with pytest.raises(Refused, match="UNAVAILABLE"):
            await call.send("Hello")
        metrics = await (await http.get(f"{bridge.address}/metrics")).text()
    assert 'protolink_bridge_requests_total{method="SendMessage"} 2' in metrics
    assert 'protolink_bridge_errors_total{reason="UNAVAILABLE"} 1' in metrics


def test_the_command_names_what_is_wrong_and_no_secret(shell):
    assert "needs authentication" in shell("bridge", "--public-url", "https://a.invalid", status=2).stderr
    assert "PROTOLINK_JWT_SECRET" in shell("bridge", "--jwt-issuer", "us", status=2).stderr
    complaint = shell("bridge", status=2, PROTOLINK_API_KEYS="just-a-key-0123456789==").stderr
    assert "NAME=KEY" in complaint and "just-a-key" not in complaint
