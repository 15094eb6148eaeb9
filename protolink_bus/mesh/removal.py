"""Removes ended trees before they expire.

Each task is first marked as deleted, by a journal entry with no content. It stays until the tree would have expired,
and its fence keeps a redelivery from running the task again. The root is marked last, and only then is anything
removed. So a removal that was cut short is found again by that mark.
"""

import asyncio
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from protolink_bus.concurrency import for_each
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import encode
from protolink_bus.data.wire import DELETED, JournalEntry
from protolink_bus.errors import BusError, ConflictError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token

_MARK = encode(JournalEntry(TaskState.CANCELED, [], DELETED))


class Member(NamedTuple):
    """A task of a tree, with the sequence of its journal's newest entry, or 0 if it has none."""

    task_id: str
    agent: str
    seq: int
    is_at_end: bool
    """It has ended, or has not begun."""
    is_marked: bool


async def members(mesh: Mesh, root: str, agent: str) -> list[Member]:
    """The root first. A child counts from when its parent recorded its start, since it may be on its way."""
    found, level = [], {root: agent}
    while level:
        read = await for_each(lambda task: _read(mesh, *task), list(level.items()))
        found += [member for member, _ in read]
        known = {member.task_id for member in found}
        level = {id: agent for _, children in read for id, agent in children.items() if id not in known}
    return found


async def _read(mesh: Mesh, task_id: str, agent: str) -> tuple[Member, dict[str, str]]:
    seq, newest = 0, None
    children: dict[str, str] = {}
    async for message, entry in mesh.journals.entries(mesh.subjects.journal(task_id, agent)):
        seq, newest = message.seq, entry if entry.replica else newest
        starts = (event.payload for event in entry.events if event.type == "action.started")
        children |= {start["child_id"]: start["name"] for start in starts if "child_id" in start}
    is_at_end, is_marked = newest is None or newest.state.ended, bool(newest and newest.replica == DELETED)
    return Member(task_id, agent, seq, is_at_end, is_marked), children


async def mark(mesh: Mesh, tree: list[Member]) -> bool:
    """For members that are all at their end. False if a worker has begun one meanwhile."""

    async def mark_one(member: Member) -> bool:
        try:
            if not member.is_marked:
                subject = mesh.subjects.journal(member.task_id, member.agent)
                await mesh.bus.append(mesh.subjects.journal_stream, subject, _MARK, member.seq)
        except ConflictError:
            return False
        return True

    return all(await for_each(mark_one, tree[1:])) and await mark_one(tree[0])


async def remove(mesh: Mesh, roots: Collection[str]) -> None:
    """All of these marked trees but their marks."""
    names, prefix, storage = mesh.subjects, mesh.subjects.prefix, mesh.subjects.storage
    matching = partial(_subjects, mesh, {token(root) for root in roots})

    async def clear(stream: str, *patterns: str) -> None:
        for pattern in patterns:
            await for_each(partial(mesh.bus.clear, stream), list(await matching(stream, pattern)))

    await clear(names.tasks_stream, f"{prefix}.tasks.*.*.*.@.*")
    push = f"{storage}.shared.a2a-push"
    await clear(names.storage_stream, f"{storage}.trees.@.>", f"{push}.configs.@.*", f"{push}.owed.*.@.*")
    journals = await matching(names.journal_stream, f"{prefix}.journal.@.*.*")
    await for_each(partial(_keep_mark, mesh), [subject for subject, count in journals.items() if count > 1])
    chunks = await matching(names.objects_stream, f"$O.{names.objects_bucket}.C.@.*")
    await for_each(mesh.objects.remove_named, [subject.split(".", 3)[3] for subject in chunks])
    # Ledgers and cancel records go last: a worker that is late must still find that it may do nothing.
    records = "inbox.@.*.*", "turns.*.*.*.@", "turns.*.steered.@.*", "ids.@", "ledger.@", "cancel.@.*"
    await clear(names.records_stream, *(f"{prefix}.{each}" for each in records))


async def _subjects(mesh: Mesh, roots: set[str], stream: str, pattern: str) -> dict[str, int]:
    """Those with one of the roots in the place of `@`. For many roots, one list of all is quicker than one for each."""
    place = pattern.split(".").index("@")
    found = await mesh.bus.subjects(stream, pattern.replace("@", next(iter(roots)) if len(roots) == 1 else "*"))
    return {subject: count for subject, count in found.items() if subject.split(".")[place] in roots}


async def _keep_mark(mesh: Mesh, subject: str) -> None:
    stream = mesh.subjects.journal_stream
    while page := [each for each in await mesh.bus.read(stream, subject) if each.data != _MARK]:
        if (newest := await mesh.bus.last(stream, subject)) and newest.data != _MARK:  # the fence must outlive it
            await mesh.bus.append(stream, subject, _MARK)
        await asyncio.gather(*(mesh.bus.delete(stream, each.seq) for each in page))
        if await mesh.bus.get(stream, page[0].seq):
            raise BusError(f"The stream {stream} lets no message be deleted.")
