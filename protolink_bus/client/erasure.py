"""Deleting a task, or all that a tenant or a conversation has."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import msgspec

from protolink_bus.client.retry import newest_attempt
from protolink_bus.concurrency import for_each
from protolink_bus.data.context import RunContext, check_tenant
from protolink_bus.data.ids import root_of, under_tenant
from protolink_bus.data.wire import DELETED, Cancel, Submission
from protolink_bus.errors import ConflictError, DeletedError, NotFoundError, UsageError
from protolink_bus.memory import access
from protolink_bus.mesh import Mesh, removal, status
from protolink_bus.mesh.journals import locate
from protolink_bus.mesh.queues import session_of
from protolink_bus.mesh.subjects import ROOT, Session, agent_and_lane, task_at
from protolink_bus.storage import StorageError

REASON = "It is being erased."


class Erasure(msgspec.Struct):
    """What `erase` has done. If it is not complete, mend the cause and erase again."""

    removed: list[str] = []
    """The ids of the root tasks whose trees are gone."""
    unfinished: list[str] = []
    """Those that are canceled, but have not ended in time, and so are still there. Their workers may be down."""
    unreachable: list[str] = []
    """The agents that have a storage of their own, and for which no worker has emptied it."""
    shared: list[str] = []
    """Root tasks of no conversation, whose code has used this one, and which are unfinished or have used others too.

    They are left as they are. Cancel and delete them, if the rest of their work may go.
    """

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left that erasure can find."""
        return not (self.unfinished or self.unreachable or self.shared)


class _Root(NamedTuple):
    seq: int
    """Of its queue message."""
    id: str
    agent: str
    session: Session | None


async def delete_task(mesh: Mesh, task_id: str) -> None:
    if not isinstance(task_id, str):
        raise UsageError(f"Delete a task by its id, not by {task_id!r:.200}.")
    if task_id != root_of(task_id):
        raise UsageError(f"Task {task_id} was delegated. Delete its root, {root_of(task_id)}, with its whole tree.")
    try:
        task = await status.get_task(mesh, task_id)
        found = await status.locate(mesh, task_id)
    except DeletedError:  # that may have been cut short
        return await removal.remove(mesh, [task_id])
    if not task.state.ended:
        raise ConflictError(f"Task {task_id} is still {task.state}. Wait for it, or cancel it first.")
    with suppress(ConflictError):  # its retry is deleted already
        found, _ = await newest_attempt(mesh, task_id)
    if found.task_id != task_id and not (await status.get_task(mesh, found.task_id)).state.ended:
        raise ConflictError(f"Task {found.task_id} retries {task_id}, and needs its steps until it has ended.")
    while True:
        tree = await removal.members(mesh, task_id, found.agent)
        if busy := next((each for each in tree if not each.is_at_end), None):
            raise ConflictError(f"Task {busy.task_id} has yet to clean up, in a worker for {busy.agent!r}.")
        if await removal.mark(mesh, tree):
            break
    session = (
        Session(task.context.session_id, task.context.tenant) if task.context and task.context.session_id else None
    )
    return await _remove(mesh, [_Root(0, task_id, found.agent, session)])


async def erase(mesh: Mesh, tenant: str | None, agent: str | None, session_id: str | None, timeout: float) -> Erasure:
    check_tenant(tenant)
    if (agent is None) != (session_id is None) or (tenant is None and agent is None):
        raise UsageError("Erase a tenant=, or a conversation: agent= with session_id=, and its tenant= if it has one.")
    if session_id is not None and not (isinstance(session_id, str) and session_id):
        raise UsageError(f"A session_id is text that is not empty, not {session_id!r}.")
    search, report = _Search(mesh, tenant, agent, session_id), Erasure()
    deadline = time.monotonic() + timeout
    while roots := await search.more():  # a cancel may set off a trigger, and a caller may still be submitting
        unfinished = await _end_and_mark(mesh, roots, timeout)
        await _remove(mesh, marked := [root for root in roots if root not in unfinished])
        report.removed += [root.id for root in marked]
        report.unfinished += [root.id for root in unfinished]
        if time.monotonic() > deadline:
            report.unfinished += [root.id for root in await search.more()]
            break
    report.shared = search.shared
    if left_over := search.marked + report.removed:
        await removal.remove(mesh, left_over)
    if agent is None or session_id is None:
        report.unreachable = await access.erase_tenant(mesh, tenant or "")
        return report
    for name, error in (await access.forget_conversation(mesh, agent, session_id, tenant)).items():
        if isinstance(error, StorageError):
            report.unreachable.append(name)
        elif not (isinstance(error, NotFoundError) and left_over):  # the agent may be gone, and its tasks not
            raise error
    return report


async def _end_and_mark(mesh: Mesh, roots: list[_Root], timeout: float) -> set[_Root]:
    """Gives those that are left once none has ended for `timeout` seconds."""
    canceled: set[str] = set()

    async def cancel(task_id: str, agent: str) -> None:
        if task_id not in canceled:
            canceled.add(task_id)
            await mesh.cancels.send(agent, Cancel(task_id, REASON))

    async def attempt(root: _Root) -> bool:
        head = await mesh.journals.head(root.id, root.agent)
        if head and not head.state.ended:
            await cancel(root.id, root.agent)
            return False
        tree = await removal.members(mesh, root.id, root.agent)
        for member in (busy := [each for each in tree if not each.is_at_end]):
            await cancel(member.task_id, member.agent)
        return not busy and await removal.mark(mesh, tree)

    # The newest first, or each would begin as the one before it ends.
    left, pause, deadline = sorted(roots, key=lambda root: -root.seq), 0.01, time.monotonic() + timeout
    while True:
        is_marked = await for_each(attempt, left)
        left = [root for root, is_done in zip(left, is_marked, strict=True) if not is_done]
        if any(is_marked):
            deadline = time.monotonic() + timeout
        if not left or time.monotonic() >= deadline:
            return set(left)
        await asyncio.sleep(pause := min(2 * pause, 0.5))


async def _remove(mesh: Mesh, roots: list[_Root]) -> None:
    if roots:
        await removal.remove(mesh, [root.id for root in roots])
    # A turn that no worker has ended has not woken the next.
    conversations = {(root.agent, root.session) for root in roots if root.session}
    await for_each(lambda each: mesh.turns.wake_first(*each), list(conversations))


class _Search:
    """For the root tasks of a tenant or a conversation."""

    def __init__(self, mesh: Mesh, tenant: str | None, agent: str | None, session_id: str | None) -> None:
        self._mesh, self._tenant, self._agent, self._session_id = mesh, tenant, agent, session_id
        self._seen: set[str] = set()
        self.marked: list[str] = []
        """Those that were marked before. Nothing tells any more whose they are, or whether all is gone."""
        self.shared: list[str] = []
        self._unbound: dict[str, _Root] = {}
        """Those of no conversation. Their code may have named this one for a delegate."""

    async def more(self) -> list[_Root]:
        """Those that it has not found before. The queues are listed first, since tasks go from there to journals."""
        bus, names = self._mesh.bus, self._mesh.subjects
        queued = await bus.subjects(names.tasks_stream, f"{names.prefix}.tasks.*.submit.*.*.{ROOT}")
        found = {task_at(*each[-2:]): agent_and_lane(each[-5])[0] for each in (each.split(".") for each in queued)}
        found |= map(locate, await bus.subjects(names.journal_stream, f"{names.prefix}.journal.*.{ROOT}.*"))
        possible = [
            (id, agent)
            for id, agent in found.items()
            if id not in self._seen and self._agent in (None, agent) and id == under_tenant(self._tenant, id)
        ]
        self._seen.update(id for id, _ in possible)
        roots = [root for root in await for_each(lambda task: self._examine(*task), possible) if root]
        return roots + await self._by_delegates()

    async def _by_delegates(self) -> list[_Root]:
        """The ended trees that have used this conversation, and no other."""
        mesh, unbound, self._unbound = self._mesh, self._unbound, {}
        if not unbound:
            return []
        journals = await mesh.bus.subjects(mesh.subjects.journal_stream, f"{mesh.subjects.prefix}.journal.>")
        children = [(id, agent) for id, agent in map(locate, journals) if id not in unbound and root_of(id) in unbound]
        used: dict[str, set[str]] = defaultdict(set)
        for (id, _), child in zip(
            children, await for_each(lambda task: self._submission(*task), children), strict=True
        ):
            if child is None:  # a removal was cut short
                await self._note_if_marked(root_of(id), unbound[root_of(id)].agent)
            elif (context := child[1].task.context) and context.memory and context.memory.session_id is not None:
                used[root_of(id)].add(context.memory.session_id)
        found = []
        for root in (unbound[id] for id, sessions in used.items() if self._session_id in sessions):
            head = await mesh.journals.head(root.id, root.agent)
            if len(used[root.id]) == 1 and head and head.state.ended:
                found.append(root)
            else:
                self.shared.append(root.id)
        return found

    async def _examine(self, task_id: str, agent: str) -> _Root | None:
        if not (found := await self._submission(task_id, agent)):
            await self._note_if_marked(task_id, agent)
            return None
        seq, submission = found
        context = submission.task.context or RunContext()
        root = _Root(seq, task_id, agent, session_of(submission))
        if context.tenant != self._tenant:
            return None
        if self._session_id is not None and context.session_id is None:
            self._unbound[task_id] = root
        return root if self._session_id in (None, context.session_id) else None

    async def _note_if_marked(self, task_id: str, agent: str) -> None:
        head = await self._mesh.journals.head(task_id, agent)
        if head and head.replica == DELETED:
            self.marked.append(task_id)

    async def _submission(self, task_id: str, agent: str) -> tuple[int, Submission] | None:
        journals = self._mesh.journals
        found = await journals.opening(task_id, agent) or await self._mesh.queues.find(task_id)
        found = found or await journals.opening(task_id, agent)  # it may have passed from the one to the other
        return (status.queued_seq(found), status.submission_of(found)) if found else None
