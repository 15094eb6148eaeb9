"""A delayed task stays among the signals until it is due. Only then does it join its lane and its conversation."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec.structs import replace

from protolink_bus.client import busy
from protolink_bus.data.ids import now
from protolink_bus.errors import NotFoundError
from protolink_bus.mesh import Mesh, status
from protolink_bus.mesh.queues import Queued, conversation_of
from protolink_bus.mesh.subjects import Session

REMEMBERED = 100_000


class Delays:
    """Timers fire in any order, and on any replica. So whoever releases a turn releases all that are due, in order."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._locks: WeakValueDictionary[Session, asyncio.Lock] = WeakValueDictionary()
        self._released: OrderedDict[tuple[int, float], None] = OrderedDict()

    async def release(self, message: Queued) -> None:
        """Submit it again if it is delayed. After a crash that is repeated, and the journal's fence runs it once."""
        if not (submission := status.submission_of(message)).due:
            return
        if (session := conversation_of(submission)) is None:
            await self._submit(message)
            return
        async with self._locks.setdefault(session, asyncio.Lock()):
            if (message.seq, message.time) not in self._released:
                for each in *await self._due_in(message.agent, session), message:
                    await self._submit_once(each)

    async def _due_in(self, agent: str, session: Session) -> list[Queued]:
        until, found = now(), []
        async for message in self._mesh.queues.delayed(agent, session):
            if (due := status.submission_of(message).due) and due <= until:
                found.append((due, message))
        return [message for _, message in sorted(found, key=lambda each: each[0])]

    async def _submit_once(self, message: Queued) -> None:
        if (key := (message.seq, message.time)) not in self._released:
            await self._submit(message)
            self._released[key] = None
            if len(self._released) > REMEMBERED:
                self._released.popitem(last=False)

    async def _submit(self, message: Queued) -> None:
        mesh, submission = self._mesh, replace(status.submission_of(message), due=None)
        # With no journal, it may also have ended and expired while we held it. That removes its message first.
        if not await mesh.journals.head(message.task_id, message.agent) and await mesh.queues.is_stored(message):
            await mesh.queues.submit(message.agent, submission, is_accepted=True)
        session = conversation_of(submission)
        if session and submission.if_busy == "interrupt" and not await mesh.cancels.find([message.task_id]):
            with suppress(NotFoundError):  # it has been erased
                await busy.interrupt(mesh, message.agent, session, message.task_id)
