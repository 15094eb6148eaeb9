"""The sets of `subjects/permissions.json`, on a server that enforces them."""

import asyncio
import json
import re
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack

import aiohttp
import nats
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from protolink_bridges import Bridge
from protolink_bus import Agent, AgentClient, RunContext, Task, Worker
from protolink_bus.data.requests import Answer
from protolink_bus.data.values import encode
from protolink_bus.errors import NotFoundError, PermissionDeniedError
from protolink_bus.mesh.subjects import SIGNALS
from subjects.permissions import ROLES, permissions
from tests.bridge.calling import Caller
from tests.contract import contract, mixed
from tests.nats_server import NatsServer

USERS = {
    "sam": (["submitter"], []),
    "ann": (["approver"], []),
    "olga": (["observer"], []),
    "audit": (["consumer"], []),
    "gate": (["bridge"], ["desk"]),
    "clerks": (["worker"], ["clerk"]),
    "desks": (["worker"], ["desk", "thinker"]),
    "ushers": (["worker"], ["usher"]),
    "door": (["submitter"], ["usher"]),
    "erin": (["eraser"], []),
    "sweeper": (["expiry"], ["clerk"]),
}


class Guarded:
    """A server with those users, an `admin` with every right, and `lax`, a submitter who also has direct gets."""

    def __init__(self, folder, stack):
        self.stack, self.namespace = stack, "shop"
        self.rights = {user: permissions(user, *given, self.namespace) for user, given in USERS.items()}
        self.rights["lax"] = permissions("lax", ["submitter"], [], self.namespace)
        self.rights["lax"]["publish"]["allow"].append("$JS.API.DIRECT.GET.>")
        self.rights["deaf"] = permissions("deaf", ["observer"], [], self.namespace)
        self.rights["deaf"]["subscribe"]["deny"] = ["protolink.v1.ns.shop.events.>"]
        users = [{"user": user, "password": "pw", "permissions": each} for user, each in self.rights.items()]
        config = {"users": [*users, {"user": "admin", "password": "pw"}]}
        self.server = stack.enter_context(NatsServer(folder, f"authorization {json.dumps(config, indent=1)}"))

    def settings(self, user):
        login = {"user": user, "password": "pw", "inbox_prefix": f"_INBOX.{user}"}
        return {"url": self.server.url, "namespace": self.namespace, **login}

    async def client(self, user):
        return await self.stack.enter_async_context(AgentClient(**self.settings(user)))

    async def worker(self, user, *agents, **options):
        return await self.stack.enter_async_context(Worker(*agents, **self.settings(user), **{"linger": 0, **options}))

    async def raw(self, user):
        async def ignore(error):
            pass

        prefix = f"_INBOX.{user}"
        link = await nats.connect(self.server.url, user=user, password="pw", inbox_prefix=prefix, error_cb=ignore)
        self.stack.push_async_callback(link.close)
        return link


@pytest.fixture
async def guarded(tmp_path):
    async with AsyncExitStack() as stack:
        guarded = Guarded(tmp_path, stack)
        guarded.admin = await guarded.client("admin")  # it makes the streams
        yield guarded


def matches(pattern, subject):
    return re.fullmatch(re.escape(pattern).replace(r"\*", "[^.]+").replace(">", ".+"), subject)


async def test_each_role_can_do_its_job(guarded, until, caplog):
    sam, ann, olga, audit = [await guarded.client(user) for user in ("sam", "ann", "olga", "audit")]
    clerks = await guarded.worker("clerks", mixed.clerk())
    desks = await guarded.worker("desks", mixed.desk(), mixed.thinker())
    await mixed.submit_work(sam, ann)
    assert await guarded.admin.list_conversations("desk") == []
    await desks.stop()
    await guarded.worker("desks", mixed.desk(), linger=30)  # a parent in memory is told of its child directly
    task = await sam.send_task("desk", "delegate")
    await ann.approve(task.requests[0].id)
    assert (await olga.wait(task.id, until_end=True)).result == "saved"

    assert await olga.queue_depth("clerk") == 0
    assert len(await olga.list_tasks()) > 10
    assert [each async for each in audit.consume("audit", follow=False)]
    assert "denied" not in caplog.text and "ERROR" not in caplog.text

    await clerks.stop()
    await guarded.admin.remove_consumer("audit")
    await guarded.worker("sweeper", mixed.clerk(), retention=0.01)

    async def expired():
        return not await olga.list_tasks(agent="clerk")

    await until(expired)
    with pytest.raises(NotFoundError):
        await olga.get_task("order-1")


async def test_tenants_limits_priorities_delays_and_erasure_need_no_more_than_their_roles(guarded, caplog):
    await guarded.worker("ushers", agent := mixed.usher())
    await guarded.worker("desks", mixed.thinker())
    await guarded.worker("clerks", mixed.clerk())
    door, erin = await guarded.client("door"), await guarded.client("erin")
    await guarded.admin.ask("thinker", "Greet.", context=RunContext(session_id="s"))
    await mixed.serve_tenant(door, erin, agent)
    assert len((await erin.erase(agent="thinker", session_id="s")).removed) == 1
    assert await guarded.admin.list_conversations("thinker") == []
    assert "denied" not in caplog.text and "ERROR" not in caplog.text

    task = await guarded.admin.send_task("usher", "Stay.")
    with pytest.raises(PermissionDeniedError):
        await door.delete_task(task.id)
    assert (await door.get_task(task.id)).state == "completed"


async def test_a_worker_keeps_its_own_schedules_and_an_observer_reads_them(guarded, caplog):
    await guarded.worker("clerks", mixed.scheduled(mixed.clerk(), mixed.echo("tick")))
    assert (await mixed.scheduled_run(await guarded.client("olga"), "clerk")).result == "tick"
    assert "denied" not in caplog.text and "ERROR" not in caplog.text
    for other in await guarded.worker("desks", mixed.desk()), await guarded.client("sam"):
        stored = await other.mesh.schedules.load("clerk", "each second")
        with pytest.raises(PermissionDeniedError, match="schedules"):
            await stored.save(stored.record)


async def test_the_bridge_can_do_its_job(guarded, until, caplog):
    pushed = []

    async def webhook(request):
        pushed.append(await request.text())
        return web.Response()

    await guarded.worker("desks", mixed.desk())
    bridge = Bridge("desk", port=0, openai=True, allowed_webhooks=["127.0.0.1"], **guarded.settings("gate"))
    async with bridge, RawTestServer(webhook) as hook, aiohttp.ClientSession() as http:
        call, push = Caller(http, bridge.address), {"taskPushNotificationConfig": {"url": str(hook.make_url("/"))}}
        await call.send("blue", taskId=(await call.send("ask", configuration=push))["id"])
        await until(lambda: "TASK_STATE_COMPLETED" in "".join(pushed))
        canceled = await call("CancelTask", id=(await call.send("ask"))["id"])
        assert canceled["status"]["state"] == "TASK_STATE_CANCELED"
        assert len((await call("ListTasks"))["tasks"]) == 2
        chat = {"model": "desk", "messages": [{"role": "user", "content": "ask"}]}
        assert (await http.post(f"{bridge.address}/v1/chat/completions", json=chat)).status == 200
    assert "denied" not in caplog.text and "ERROR" not in caplog.text


async def waiting_for_approval(guarded):
    """A parked task's request, and the subject and body that would approve it."""
    await guarded.worker("clerks", mixed.clerk())
    [request] = (await guarded.admin.send_task("clerk", mixed.save())).requests
    subject = guarded.admin.mesh.subjects.queue("clerk", "decisions", request.id, request.task_id, SIGNALS)
    return request, subject, encode(Answer(request.id, request.digest, "approve"))


async def assert_still_undecided(guarded, request):
    await guarded.admin.deny(request.id, by="admin")
    task = await guarded.admin.wait(request.task_id, until_end=True)
    assert task.error == "'save' was denied by admin."


async def test_only_an_approver_decides_and_a_denial_is_reported_as_one(guarded):
    request, subject, _ = await waiting_for_approval(guarded)
    for user in "sam", "olga", "gate":
        with pytest.raises(PermissionDeniedError, match=re.escape(subject)):
            await (await guarded.client(user)).approve(request.id)
    for user in "ann", "olga":
        client = await guarded.client(user)
        with pytest.raises(PermissionDeniedError):
            await client.submit("clerk", mixed.echo("hi"))
        with pytest.raises(PermissionDeniedError):
            await client.cancel_task(request.task_id)
    with pytest.raises(PermissionDeniedError):
        await (await guarded.client("gate")).submit("clerk", mixed.echo("hi"))
    await assert_still_undecided(guarded, request)


async def test_a_submitter_cannot_use_an_approval_again_by_a_retry(guarded):
    request, _, _ = await waiting_for_approval(guarded)
    await guarded.admin.approve(request.id)
    sam = await guarded.client("sam")
    assert (await sam.wait(request.task_id, until_end=True)).result == "saved"
    again = await sam.wait(await sam.retry(request.task_id, from_step="save", repeat_effects=True))
    assert [each.kind for each in again.requests] == ["approval"]


async def test_a_denied_subscription_is_reported_too(guarded):
    with pytest.raises(PermissionDeniedError, match="inbox_prefix"):
        await AgentClient(**guarded.settings("sam") | {"inbox_prefix": "_INBOX.ann"}).__aenter__()
    with pytest.raises(PermissionDeniedError, match="events"):
        await anext((await guarded.client("deaf")).live_events())


async def relay(guarded, user, body, target, **options):
    """Store a body where the user may, and ask the server in each way to send it on to the target."""
    link, names = await guarded.raw(user), guarded.admin.mesh.subjects
    source = f"$O.{names.objects_bucket}.C.{uuid.uuid4().hex}"
    stored = await link.jetstream().publish(source, body)
    await link.publish(source, body, reply=target)
    for api in "STREAM.MSG.GET", "DIRECT.GET":
        query = json.dumps({"seq": stored.seq, **options}).encode()
        await link.publish(f"$JS.API.{api}.{names.objects_stream}", query, reply=target)


async def replies_on(guarded, target):
    heard = []

    async def hear(message):
        heard.append(message.data)

    link = await guarded.raw("admin")
    await link.subscribe(target, cb=hear)
    await link.request("$JS.API.INFO", timeout=10)
    return heard


@pytest.mark.parametrize("options", [{}, {"no_hdr": True}], ids=["plain", "without headers"])
async def test_a_submitter_cannot_have_the_server_send_its_approval(guarded, until, options):
    request, subject, approval = await waiting_for_approval(guarded)
    heard = await replies_on(guarded, subject)
    await relay(guarded, "sam", approval, subject, **options)
    await until(lambda: len(heard) >= 2)  # the server's own replies do get there
    await assert_still_undecided(guarded, request)
    assert approval not in heard


async def test_an_approval_that_a_direct_get_relayed_with_its_headers_does_not_count(guarded, until):
    request, subject, approval = await waiting_for_approval(guarded)
    heard = await replies_on(guarded, subject)
    await relay(guarded, "lax", approval, subject)
    await until(lambda: approval in heard)
    await assert_still_undecided(guarded, request)


def test_no_role_has_direct_gets():
    """Newer servers leave the headers off on request, and a relayed body then looks like any other."""
    assert not any(
        matches(each, "$JS.API.DIRECT.GET.PROTOLINK_JOURNAL") for role in ROLES.values() for each in role["publish"]
    )


async def test_a_worker_cannot_act_as_another_agent(guarded, until):
    request, decisions, approval = await waiting_for_approval(guarded)
    with pytest.raises(PermissionDeniedError):
        await guarded.worker("desks", Agent("clerk"))
    worker = await guarded.worker("desks", Agent("desk"))
    mesh, names = worker.mesh, worker.mesh.subjects
    journal = names.journal(request.task_id, "clerk")
    ending = {"type": "task.status", "task_id": request.task_id, "agent_name": "clerk", "sequence": 9, "final": True}
    ending |= {"version": "1.0", "timestamp": request.created_at, "payload": {"state": "completed"}}
    forged = encode({"format": 1, "state": "completed", "events": [ending], "replica": "x"})
    contract.check("protolink.v1.journal.a.root.clerk", forged)
    for subject in journal, decisions, f"{names.registry}.cards.clerk":
        with pytest.raises(PermissionDeniedError, match=re.escape(subject)):
            await mesh.bus.append("", subject, forged)
    with pytest.raises(PermissionDeniedError):
        await mesh.bus.delete(names.journal_stream, 1)

    heard = await replies_on(guarded, journal)
    await relay(guarded, "desks", forged, journal, no_hdr=True)
    await until(lambda: len(heard) >= 2)
    # Nor can it have its own queue delivered there.
    await worker.stop()
    link = await guarded.raw("desks")
    pull = next(each for each in guarded.rights["desks"]["publish"]["allow"] if ".MSG.NEXT." in each)
    for target, body in (journal, forged), (decisions, approval):
        heard = await replies_on(guarded, target)
        await link.jetstream().publish(names.queue("desk", "wake", None, "t"), body)
        await link.publish(pull, b"1", reply=target)
        await until(lambda: body in heard)  # noqa: B023
    await assert_still_undecided(guarded, request)


async def test_a_worker_can_replace_a_broken_consumer_of_its_own_and_no_other(guarded):
    await guarded.worker("clerks", mixed.clerk())
    queues = (await guarded.worker("desks", mixed.desk())).mesh.queues
    for lane in "", SIGNALS:
        assert (await queues.backlog("desk", lane)).waiting == 0
    await queues.remove("desk")
    assert (await guarded.admin.send_task("desk", "ask")).requests
    with pytest.raises(PermissionDeniedError, match=r"CONSUMER\.DELETE"):
        await queues.remove("clerk")


def test_the_script_prints_what_a_server_accepts(tmp_path):
    script = [sys.executable, contract.FOLDER / "permissions.py", "w", "worker"]
    assert "Name the agents" in subprocess.run(script, capture_output=True, text=True).stderr
    printed = subprocess.run([*script, "--agent", "a b"], capture_output=True, text=True, check=True).stdout

    async def serve(url):
        async with (
            AgentClient(url, user="admin", password="pw") as client,
            Worker(
                Agent("a b", tools=[mixed.clerk().tools["echo"]]),
                url=url,
                user="w",
                password="pw",
                inbox_prefix="_INBOX.w",
            ),
        ):
            return await client.ask("a b", Task.create_tool_call("echo", {"text": "hi"}))

    users = f"{{user: admin, password: pw}}, {{user: w, password: pw, {printed}}}"
    with NatsServer(tmp_path, f"authorization {{ users: [{users}] }}") as server:
        assert asyncio.run(serve(server.url)) == "hi"
