import asyncio
import json
import shutil
import tarfile

import nats

from tests.nats_server import NatsServer
from tests.operations import saved_store, saved_waits


async def test_a_store_saved_by_an_earlier_build_is_carried_on(tmp_path):
    with tarfile.open(saved_store.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with NatsServer(tmp_path) as server:
        await saved_store.finish(server.url)


async def test_tasks_that_release_0_1_0_left_midway_finish_with_no_effect_repeated(tmp_path):
    with tarfile.open(saved_waits.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with NatsServer(tmp_path) as server:
        await saved_waits.finish(server.url, tmp_path)


async def test_a_copy_of_a_stopped_servers_folder_is_a_backup(server, tmp_path):
    await saved_store.fill(server.url)
    server.kill()  # which leaves what a disk's snapshot would hold
    shutil.copytree(server.folder / "jetstream", tmp_path / "copy/jetstream")
    with NatsServer(tmp_path / "copy") as restored:
        await saved_store.finish(restored.url)


async def api(link, subject, body=None):
    reply = json.loads((await link.request(subject, json.dumps(body).encode() if body else b"", timeout=30)).data)
    assert "error" not in reply
    return reply


async def snapshot(link, stream):
    """What `nats stream backup` asks of the server."""
    chunks, inbox = [], await link.subscribe(link.new_inbox())
    about = await api(link, f"$JS.API.STREAM.SNAPSHOT.{stream}", {"deliver_subject": inbox.subject})
    while (chunk := await inbox.next_msg(30)).data:
        chunks.append(chunk.data)
        if chunk.reply:
            await chunk.respond(b"")
    return {"config": about["config"], "state": about["state"]}, chunks


async def restore(link, about, chunks):
    """What `nats stream restore` does."""
    subject = (await api(link, f"$JS.API.STREAM.RESTORE.{about['config']['name']}", about))["deliver_subject"]
    for chunk in chunks:
        await link.request(subject, chunk, timeout=30)
    await api(link, subject)


async def test_snapshots_of_the_streams_of_an_idle_mesh_are_a_backup(server, tmp_path):
    await saved_store.fill(server.url)
    with NatsServer(tmp_path / "new") as restored:
        async with await nats.connect(server.url) as old, await nats.connect(restored.url) as new:
            streams = (await api(old, "$JS.API.STREAM.NAMES"))["streams"]
            for backup in await asyncio.gather(*(snapshot(old, stream) for stream in streams)):
                await restore(new, *backup)
        await saved_store.finish(restored.url)
