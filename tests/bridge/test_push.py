import asyncio
import logging

import pytest

from tests.bridge import crew
from tests.bridge.calling import Caller, Refused

LOCAL = ["127.0.0.1"]


async def test_a_push_is_retried_and_its_credentials_reach_only_the_webhook(expose, hook, until, client, caplog):
    caplog.set_level(logging.DEBUG, "protolink_bus")
    call, hook.status = await expose(crew.helper(), allowed_webhooks=LOCAL), 307
    config = {
        "url": f"{hook.url}/s3cret",
        "token": "s3cret",
        "authentication": {"scheme": "Bearer", "credentials": "s3cret"},
    }
    task = await call.send("ask", configuration={"taskPushNotificationConfig": config})
    await until(lambda: len(hook.tries) >= 2)
    hook.status = 200
    await call.send("Ada", taskId=task["id"])
    await until(lambda: "completed" in hook.screen.states)
    assert hook.screen.result == "Hello, Ada."
    headers = hook.tries[-1][0]
    assert (headers["Authorization"], headers["X-A2A-Notification-Token"]) == ("Bearer s3cret", "s3cret")
    assert "HTTP 307" in caplog.text
    assert "s3cret" not in caplog.text + str([each async for each in client.stored_events(follow=False)])


async def test_what_a_killed_bridge_owed_is_delivered_by_the_next(serve, bridge_process, bridge, http, hook, until):
    await serve(crew.helper())
    doomed = await asyncio.to_thread(bridge_process, "--agent", "helper", "--allow-webhook", *LOCAL, "--lease", "1")
    hook.status = 500
    await Caller(http, doomed.url).send("Hello", configuration={"taskPushNotificationConfig": {"url": hook.url}})
    await until(lambda: hook.tries)
    doomed.kill()
    doomed.wait()
    hook.status = 200
    await bridge(allowed_webhooks=LOCAL, lease=1)
    await until(lambda: "completed" in hook.screen.states)
    assert hook.screen.result == "Hello"


async def test_a_webhook_deleted_through_another_bridge_gets_no_more(expose, bridge, http, hook, until, client):
    call = await expose(crew.helper(), allowed_webhooks=LOCAL)
    id = (await call.send("ask"))["id"]
    config = await call("CreateTaskPushNotificationConfig", taskId=id, url=hook.url)
    await until(lambda: hook.tries)
    other = Caller(http, (await bridge("helper")).address)
    assert await other("GetTaskPushNotificationConfig", taskId=id, id=config["id"]) == config
    await other("DeleteTaskPushNotificationConfig", taskId=id, id=config["id"])
    await call.send("Ada", taskId=id)

    async def nothing_is_owed():
        return not await client.storage("a2a-push").keys("owed/")

    await until(nothing_is_owed)
    assert hook.screen.states == ["input_required"]


async def test_webhooks_are_paged_and_limited(expose, hook):
    call = await expose(crew.helper(), allowed_webhooks=LOCAL)
    id = (await call.send("ask"))["id"]
    for number in range(10):
        await call("CreateTaskPushNotificationConfig", taskId=id, url=f"{hook.url}/{number}")
    with pytest.raises(Refused, match="limit is 10"):
        await call("CreateTaskPushNotificationConfig", taskId=id, url=hook.url)
    first = await call("ListTaskPushNotificationConfigs", taskId=id, pageSize=7)
    second = await call("ListTaskPushNotificationConfigs", taskId=id, pageToken=first["nextPageToken"])
    assert sorted(each["url"][-1] for each in first["configs"] + second["configs"]) == list("0123456789")


async def test_a_private_webhook_is_refused_before_any_task_is_made(expose, hook):
    call = await expose(crew.helper())
    for config, complaint in [
        ({"url": hook.url}, "not a public address"),
        ({"url": hook.url.replace("127.0.0.1", "localhost")}, "not a public address"),
        ({"url": hook.url.replace("http", "ftp")}, r"http\(s\) URL"),
        ({"url": hook.url, "token": "a\r\nb"}, "token"),
    ]:
        with pytest.raises(Refused, match=complaint):
            await call.send("Hello", configuration={"taskPushNotificationConfig": config})
    assert (await call("ListTasks"))["totalSize"] == 0 and not hook.tries


async def test_a_webhook_of_the_old_version_gets_bare_tasks(expose, http, hook, until):
    old = Caller(http, (await expose(crew.helper(), allowed_webhooks=LOCAL)).url, **{"A2A-Version": ""})
    sent = {"kind": "message", "messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "Hello"}]}
    await old("message/send", message=sent, configuration={"pushNotificationConfig": {"url": hook.url}})
    await until(lambda: hook.tries and hook.tries[-1][1]["status"]["state"] == "completed")
    assert {body["kind"] for _, body in hook.tries} == {"task"}


async def test_a_caller_has_only_so_many_webhooks_pending(expose, http, hook):
    keys = {"ann": "a" * 16, "bob": "b" * 16}
    options = {"allowed_webhooks": LOCAL, "api_keys": keys, "max_streams": 2}
    push = {"taskPushNotificationConfig": {"url": hook.url}}
    url = (await expose(crew.helper(), **options)).url
    ann, bob = (Caller(http, url, **{"X-API-Key": key}) for key in keys.values())
    sent = await asyncio.gather(*(ann.send("ask", configuration=push) for _ in range(4)), return_exceptions=True)
    assert ["2 pending webhooks" in str(each) for each in sent if isinstance(each, Refused)] == [True, True]
    assert (await ann("ListTasks"))["totalSize"] == 2
    await bob.send("ask", configuration=push)

    id = next(each["id"] for each in sent if isinstance(each, dict))
    await ann("CreateTaskPushNotificationConfig", taskId=id, url=hook.url)  # a replacement takes no more room
    await ann("DeleteTaskPushNotificationConfig", taskId=id, id=id)
    await ann.send("ask", configuration=push)


async def test_one_callers_silent_webhooks_do_not_hold_up_anothers(expose, http, site, hook, until):
    keys, held = {"ann": "a" * 16, "bob": "b" * 16}, []

    async def silent(request):
        held.append(request)
        await asyncio.Future()

    url, nowhere = (await expose(crew.helper(), allowed_webhooks=LOCAL, api_keys=keys)).url, await site(silent)
    ann, bob = (Caller(http, url, **{"X-API-Key": key}) for key in keys.values())
    for _ in range(11):
        id = (await ann.send("Hello"))["id"]
        for number in range(10):
            await ann("CreateTaskPushNotificationConfig", taskId=id, url=nowhere, id=str(number))
    await until(lambda: held)
    await bob.send("Hello", configuration={"taskPushNotificationConfig": {"url": hook.url}})
    await until(lambda: "completed" in hook.screen.states)
    assert len(held) < 100  # which is all the connections that a bridge has
