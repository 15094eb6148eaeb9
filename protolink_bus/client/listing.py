"""Task lists, newest first. The journal stream is read backwards, so a page costs no more as tasks pile up."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import msgspec

from protolink_bus.bus import Stored
from protolink_bus.bus.base import EVERYTHING
from protolink_bus.data.context import RunContext, check_tenant
from protolink_bus.data.ids import now
from protolink_bus.data.task import Task, TaskState, TaskSummary
from protolink_bus.data.wire import JournalEntry, Submission
from protolink_bus.errors import NotFoundError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.journals import locate
from protolink_bus.mesh.status import get_task
from protolink_bus.mesh.subjects import ROOT, agent_and_lane, token


def matching(
    session_id: str | None,
    since: datetime | None,
    until: datetime | None,
    search: str | None,
    metadata: Mapping[str, Any] | None,
    tenant: str | None = None,
) -> Callable[[TaskSummary], bool]:
    """The filters of a task list that go by what was submitted."""
    check_tenant(tenant)
    return lambda row: (
        session_id in (None, row.context.session_id)
        and tenant in (None, row.context.tenant)
        and (since is None or row.created_at.timestamp() >= since.timestamp())
        and (until is None or row.created_at.timestamp() < until.timestamp())
        and (search is None or _is_found(search, row))
        and all(row.context.metadata.get(key) == value for key, value in (metadata or {}).items())
    )


def _is_found(search: str, row: TaskSummary) -> bool:
    """The whole search is in the id or the title, or each of its words begins a word of the title."""
    search, title = _folded(search), _folded(row.title)
    if search in f"{_folded(row.id)} {title}":
        return True
    return all(word in title and re.search(f"(?<![a-z0-9]){re.escape(word)}", title) for word in search.split())


def _folded(text: str) -> str:
    """Without case or accents."""
    return (
        text.lower()
        if text.isascii()
        else re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    )


async def summaries(
    mesh: Mesh,
    agent: str | None,
    children: bool,
    before: str | None,
    since: datetime | None,
    wanted: Callable[[TaskSummary], bool],
    stop: Callable[[TaskSummary], bool],
) -> AsyncGenerator[TaskSummary, None]:
    """Those still in a queue, then those with a journal. `wanted` is asked before a row's state is read."""
    if not (cursor := re.fullmatch(r"([qj])(\d{1,18})", before or "q0")):
        raise UsageError(f"{str(before)[:40]!r} is no cursor. Take one from a task list.")
    subjects, who, child = mesh.subjects, "*" if agent is None else token(agent), "*" if children else ROOT
    queued: set[str] = set()
    if cursor[1] == "q":
        subject = f"{subjects.prefix}.tasks.*.submit.*.*.{child}"
        async for page in _backwards(mesh, subjects.tasks_stream, subject, int(cursor[2]), since):
            for message in page:
                is_wanted = agent in (None, agent_and_lane(message.subject.split(".")[-5])[0])
                found = await mesh.queues.read(message) if is_wanted else None
                if found and isinstance(found.body, Submission) and found.task_id not in queued:
                    row = _row(found.body.task, found.agent, message, "q")
                    if stop(row):
                        return
                    if wanted(row) and not await mesh.journals.head(row.id, row.agent):
                        queued.add(row.id)
                        yield await _with_state(mesh, row, found.body.due)
    subject = EVERYTHING if agent is None else f"{subjects.prefix}.journal.*.{child}.{who}"
    async for page in _backwards(mesh, subjects.journal_stream, subject, int(cursor[2]) * (cursor[1] == "j"), since):
        rows = []
        for message in page:
            entry = await mesh.journals.decode(message) if child in ("*", message.subject.split(".")[-2]) else None
            if entry and entry.events and entry.events[0].sequence == 1:
                task = msgspec.convert(entry.events[0].payload["submission"], Submission).task
                rows.append(_row(task, locate(message.subject)[1], message, "j"))
        seen = list(takewhile(lambda row: not stop(row), rows))
        stopped, rows = len(seen) < len(rows), [row for row in seen if row.id not in queued and wanted(row)]
        for start in range(0, len(rows), 50):
            for row in await asyncio.gather(*(_with_state(mesh, row) for row in rows[start : start + 50])):
                yield row
        if stopped:
            return


async def _backwards(
    mesh: Mesh, stream: str, subject: str, before: int, since: datetime | None
) -> AsyncIterator[list[Stored]]:
    first, last = await mesh.bus.bounds(stream)
    end, width = before - 1 if before else last, 128
    while end >= max(first, 1):
        start = max(end - width, first - 1, 0)
        found = [each for each in await mesh.bus.read(stream, subject, start, 256) if each.seq <= end]
        if len(found) == 256 and found[-1].seq < end:  # too wide a window after a gap
            width //= 4
            continue
        yield found[::-1]
        if since:  # a window may hold no match, so any message tells its age
            oldest = found or await mesh.bus.read(stream, EVERYTHING, start, 1)
            if oldest and oldest[0].time < since.timestamp():
                return
        end, width = start, width * 2 if len(found) < 128 else width


def title_of(task: Task) -> str:
    parts = task.messages[-1].parts if task.messages else []
    call = parts[0].content if parts and parts[0].type == "tool_call" else None
    return (f"{call.get('tool_name')}()" if isinstance(call, dict) else " ".join(task.prompt[:400].split()))[:120]


def _row(task: Task, agent: str, message: Stored, source: str) -> TaskSummary:
    at = datetime.fromtimestamp(message.time, UTC)
    context = task.context or RunContext()
    return TaskSummary(task.id, agent, TaskState.SUBMITTED, title_of(task), at, at, context, f"{source}{message.seq}")


async def _with_state(mesh: Mesh, row: TaskSummary, due: datetime | None = None) -> TaskSummary:
    head = await mesh.journals.head(row.id, row.agent)
    if head and head.state.ended:
        row.state, row.updated_at = head.state, head.events[-1].timestamp if head.events else row.updated_at
        return row
    try:
        task = await get_task(mesh, row.id)
    except NotFoundError:  # it has just expired
        return row
    row.state, row.updated_at = task.state, task.updated_at or row.updated_at
    if head and _is_held(head, task):
        row.waiting = "held"
    elif due and due > now() and task.state is TaskState.SUBMITTED:
        row.waiting, row.due = "delayed", due
    return row


def _is_held(head: JournalEntry, task: Task) -> bool:
    """Only a limit keeps a task that has a journal from beginning. One that has begun parks as it is held."""
    if task.state is TaskState.SUBMITTED:
        return head.state is TaskState.SUBMITTED
    return task.state is TaskState.WORKING and any(event.type == "task.held" for event in head.events[-1:])
