"""A client's way to an agent's conversations: straight to the bus, or through a worker that has the agent's storage."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from protolink_bus.background import Background
from protolink_bus.concurrency import for_each
from protolink_bus.data.context import check_tenant
from protolink_bus.data.failure import Failure
from protolink_bus.data.values import encode, to_json
from protolink_bus.errors import NotFoundError, PermissionDeniedError, ProtolinkError, UsageError
from protolink_bus.memory.conversations import Conversation, Conversations, Turn
from protolink_bus.memory.delegates import Mark, Owner, marks, unmark
from protolink_bus.memory.home import Folder, of_tenant, storage_of, tenant_prefix
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token, untoken
from protolink_bus.storage import Storage, StorageError

OWN_STORAGE = "own_storage"
"""The capability on the card of an agent whose memory is not on the bus."""
SHORT_TRIES = (1, 1, 1, 1, 2, 2)
"""Seconds. The server picks a worker at random, and that one may be frozen."""


class Inquiry(msgspec.Struct, omit_defaults=True):
    action: Literal["list", "export", "delete", "export_delegated", "delete_delegated", "clear"]
    session_id: str = ""
    owner: str = ""
    """For what the agent remembers as a delegate: whose conversation that lies under."""
    until: float | None = None
    """When the client gives up, by the server's clock. A worker that was frozen must not delete what came later."""


class TenantInquiry(msgspec.Struct):
    """It has a form of its own, so that a worker which knows no tenants refuses it, and touches nobody else's keys."""

    tenant: str
    inquiry: Inquiry


class Response(msgspec.Struct, omit_defaults=True):
    result: Any = None
    failure: Failure | None = None


async def list_conversations(mesh: Mesh, agent: str, tenant: str | None) -> list[Conversation]:
    check_tenant(tenant)
    marked = await marks(mesh, agent, None, tenant)
    own = msgspec.convert(await _inquire(mesh, agent, Inquiry("list"), tenant, bool(marked)), list[Conversation])
    found = {each.session_id: each for each in own}
    for mark in marked:
        conversation = found.setdefault(mark.session_id, Conversation(mark.session_id, 0, mark.updated_at))
        conversation.updated_at = max(conversation.updated_at, mark.updated_at)
    return sorted(found.values(), key=lambda each: each.updated_at, reverse=True)


async def export_conversation(
    mesh: Mesh, agent: str, session_id: str, delegates: bool, tenant: str | None
) -> list[Turn]:
    marked, inquiry = await _marks_in(mesh, agent, session_id, tenant), Inquiry("export", session_id)
    try:
        turns = msgspec.convert(await _inquire(mesh, agent, inquiry, tenant, bool(marked)), list[Turn])
    except NotFoundError:
        if not marked:
            raise
        turns = []
    if not delegates:
        return turns
    for mark in marked:
        for found in await _inquire_of_delegate(mesh, mark, Inquiry("export_delegated", session_id, agent), tenant):
            turns += [replace(turn, agent=mark.agent) for turn in msgspec.convert(found, list[Turn])]
    return sorted(turns, key=lambda turn: turn.timestamp.timestamp() if turn.timestamp else 0)


async def delete_conversation(mesh: Mesh, agent: str, session_id: str, tenant: str | None) -> None:
    for error in (await forget_conversation(mesh, agent, session_id, tenant)).values():
        raise error


async def forget_conversation(mesh: Mesh, agent: str, session_id: str, tenant: str | None) -> dict[str, BaseException]:
    """It removes all that it can reach, and gives what went wrong, by agent. A repeat finds the rest."""
    marked, inquiry = await _marks_in(mesh, agent, session_id, tenant), Inquiry("delete_delegated", session_id, agent)

    async def forget(mark: Mark) -> None:
        await _inquire_of_delegate(mesh, mark, inquiry, tenant)
        await unmark(mesh, mark.agent, Owner(agent, session_id, tenant))
        # A running task may have written while its mark was there.
        await _inquire_of_delegate(mesh, mark, inquiry, tenant)

    own = _inquire(mesh, agent, Inquiry("delete", session_id), tenant, bool(marked))
    results = await asyncio.gather(own, *map(forget, marked), return_exceptions=True)
    named = zip([agent, *(mark.agent for mark in marked)], results, strict=True)
    return {name: result for name, result in named if isinstance(result, BaseException)}


async def erase_tenant(mesh: Mesh, tenant: str) -> list[str]:
    """Remove all that agents remember of it. Gives those whose own storage could not be reached."""

    async def is_cleared(agent: str) -> bool:
        with suppress(StorageError):
            await _ask_worker(mesh, agent, Inquiry("clear"), tenant)
            return True
        return False

    own = [name for name, card in (await mesh.registry.cards()).items() if card.capabilities.get(OWN_STORAGE)]
    unreachable = [name for name, done in zip(own, await for_each(is_cleared, own), strict=True) if not done]
    agents, folder = f"{mesh.subjects.storage}.agents.", tenant_prefix(tenant).replace("/", ".")
    stored = await mesh.bus.subjects(mesh.subjects.storage_stream, f"{agents}*.{folder}>")
    for agent in {untoken(subject.removeprefix(agents).partition(".")[0]) for subject in stored}:
        if agent not in unreachable:  # whose marks still lead to what it has
            await _perform(storage_of(mesh, agent, None), Inquiry("clear"), tenant)
    return unreachable


async def _marks_in(mesh: Mesh, agent: str, session_id: str, tenant: str | None) -> list[Mark]:
    if not isinstance(session_id, str):
        raise UsageError(f"A session_id is text, not {session_id!r}.")
    check_tenant(tenant)
    return await marks(mesh, agent, session_id, tenant)


async def _inquire(mesh: Mesh, agent: str, inquiry: Inquiry, tenant: str | None, is_known: bool) -> Any:
    """The result as plain JSON."""
    card = (await mesh.registry.cards()).get(agent)
    if card and card.capabilities.get(OWN_STORAGE):
        return await _ask_worker(mesh, agent, inquiry, tenant)
    storage = storage_of(mesh, agent, None)
    if card is None and not is_known and not await storage.keys():  # an agent that was removed may have left some
        await mesh.registry.require(agent)
    return to_json(await _perform(storage, inquiry, tenant), "The conversation")


async def _inquire_of_delegate(mesh: Mesh, mark: Mark, inquiry: Inquiry, tenant: str | None) -> list[Any]:
    """A result from the bus, and one from its own storage: it may have moved there in mid-conversation."""
    results = [to_json(await _perform(storage_of(mesh, mark.agent, None), inquiry, tenant), "The conversation")]
    card = (await mesh.registry.cards()).get(mark.agent)
    if card.capabilities.get(OWN_STORAGE) if card else mark.own_storage:
        results.append(await _ask_worker(mesh, mark.agent, inquiry, tenant))
    return results


async def _ask_worker(mesh: Mesh, agent: str, inquiry: Inquiry, tenant: str | None) -> Any:
    longest = mesh.settings.outage_timeout
    for timeout in *(each for each in SHORT_TRIES if each < longest), longest:
        inquiry = replace(inquiry, until=await mesh.registry.now() + timeout)
        question = encode(inquiry if tenant is None else TenantInquiry(tenant, inquiry))
        if (body := await mesh.bus.request(_subject(mesh, agent), question, timeout)) is not None:
            break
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
            inquiry, tenant = _read(data)
            left = None if inquiry.until is None else inquiry.until - await mesh.registry.now()
            if left is not None and left <= 0:
                return
            async with asyncio.timeout(left):
                body = encode(Response(await _perform(storage_of(mesh, self._agent, self._storage), inquiry, tenant)))
        except TimeoutError:  # the client asks again, or has given up
            return
        except (ProtolinkError, msgspec.DecodeError) as error:
            body = encode(Response(failure=Failure.of(error).for_callers()))
        if len(body) > mesh.bus.max_payload:
            body = await mesh.objects.put(f"=agent-{token(self._agent)}", body)
        mesh.bus.publish(reply, body)


def _subject(mesh: Mesh, agent: str) -> str:
    return f"{mesh.subjects.prefix}.conversations.{token(agent)}"


def _read(data: bytes) -> tuple[Inquiry, str | None]:
    if "tenant" not in msgspec.json.decode(data, type=dict):
        return msgspec.json.decode(data, type=Inquiry), None
    asked = msgspec.json.decode(data, type=TenantInquiry)
    return asked.inquiry, asked.tenant


async def _perform(storage: Storage, inquiry: Inquiry, tenant: str | None) -> Any:
    storage = of_tenant(storage, tenant)
    conversations = Conversations(storage)
    if inquiry.action == "clear":
        if tenant is None:
            raise UsageError("Only a tenant's keys can be cleared.")
        return await _clear(storage)
    if inquiry.action == "list":
        return await conversations.all()
    if inquiry.action == "export":
        return await conversations.export(inquiry.session_id)
    if inquiry.action == "delete":
        return await conversations.delete(inquiry.session_id)
    folder = Folder(storage, Owner(inquiry.owner, inquiry.session_id).folder)
    conversations = Conversations(folder)
    if inquiry.action == "export_delegated":
        return [turn for each in await conversations.all() for turn in await conversations.export(each.session_id)]
    return await _clear(folder)


async def _clear(folder: Storage) -> None:
    for prefix in "conversations/", "":  # the heads first, so that nobody reads half a conversation
        await for_each(folder.delete, await folder.keys(prefix))
