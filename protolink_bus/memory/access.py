"""A client's way to an agent's conversations: straight to the bus, or through a worker that has the agent's storage."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

import msgspec

from protolink_bus.background import Background
from protolink_bus.data.failure import Failure
from protolink_bus.data.values import encode, to_json
from protolink_bus.errors import PermissionDeniedError, ProtolinkError, UsageError
from protolink_bus.memory.conversations import Conversations
from protolink_bus.memory.home import storage_of
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token
from protolink_bus.storage import Storage, StorageError

OWN_STORAGE = "own_storage"
"""The capability on the card of an agent whose memory is not on the bus."""


class Inquiry(msgspec.Struct, omit_defaults=True):
    action: Literal["list", "export", "delete"]
    session_id: str = ""


class Response(msgspec.Struct, omit_defaults=True):
    result: Any = None
    failure: Failure | None = None


async def inquire(mesh: Mesh, agent: str, inquiry: Inquiry) -> Any:
    """The result as plain JSON."""
    if not isinstance(inquiry.session_id, str):
        raise UsageError(f"A session_id is text, not {inquiry.session_id!r}.")
    card = (await mesh.registry.cards()).get(agent)
    if card is None or not card.capabilities.get(OWN_STORAGE):
        storage = storage_of(mesh, agent, None)
        if card is None and not await storage.keys():  # an agent that was removed may have left some
            await mesh.registry.require(agent)
        return to_json(await _perform(storage, inquiry), "The conversation")
    body = await mesh.bus.request(_subject(mesh, agent), encode(inquiry), mesh.settings.outage_timeout)
    if body is None:
        raise StorageError(f"Agent {agent!r} has a storage of its own, and none of its workers answered. Start one.")
    if (data := await mesh.objects.resolve(body)) is not body:
        with suppress(PermissionDeniedError):
            await mesh.objects.remove(body)
    response = msgspec.json.decode(data, type=Response)
    if response.failure:
        raise response.failure.exception()
    return response.result


class Answering:
    """The plugin that answers clients' inquiries."""

    def __init__(self, agent: str, storage: Storage) -> None:
        self._agent, self._storage = agent, storage

    @asynccontextmanager
    async def attach(self, mesh: Mesh) -> AsyncIterator[None]:
        background, subject = Background(), _subject(mesh, self._agent)

        def hear(_: str, data: bytes, reply: str) -> None:
            if reply:
                background.start(self._answer(mesh, data, reply))

        stop = await mesh.bus.subscribe(subject, hear, group="workers")
        try:
            await mesh.bus.confirm(subject)
            yield
        finally:
            stop()
            await background.close(grace=1)

    async def _answer(self, mesh: Mesh, data: bytes, reply: str) -> None:
        try:
            inquiry = msgspec.json.decode(data, type=Inquiry)
            body = encode(Response(await _perform(storage_of(mesh, self._agent, self._storage), inquiry)))
        except (ProtolinkError, msgspec.DecodeError) as error:
            body = encode(Response(failure=Failure.of(error)))
        if len(body) > mesh.bus.max_payload:
            body = await mesh.objects.put(f"=agent-{token(self._agent)}", body)
        mesh.bus.publish(reply, body)


def _subject(mesh: Mesh, agent: str) -> str:
    return f"{mesh.subjects.prefix}.conversations.{token(agent)}"


async def _perform(storage: Storage, inquiry: Inquiry) -> Any:
    conversations = Conversations(storage)
    if inquiry.action == "list":
        return await conversations.all()
    if inquiry.action == "export":
        return await conversations.export(inquiry.session_id)
    return await conversations.delete(inquiry.session_id)
