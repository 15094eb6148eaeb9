"""What tasks need from people. The index only points at journals, which hold the requests themselves."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from msgspec import structs

from protolink_bus.bus import Bus
from protolink_bus.data.ids import now, short_hash, under_tenant
from protolink_bus.data.requests import VERDICTS, Answer, ApprovalRequest, InboxRequest
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import to_json
from protolink_bus.errors import ConflictError, NotFoundError, UsageError
from protolink_bus.mesh.cancels import Cancels
from protolink_bus.mesh.history import ANSWERS, History
from protolink_bus.mesh.journals import Journals, locate
from protolink_bus.mesh.queues import Queues
from protolink_bus.mesh.subjects import Subjects, place, token


def request_id(task_id: str, key: str) -> str:
    return f"{task_id}@{short_hash(key.encode())[:12]}"


def is_request_id(id: str) -> bool:
    return re.fullmatch(r".{1,400}@[0-9a-f]{12}", id) is not None


def task_of(request: str) -> str:
    return request.rpartition("@")[0]


class Inbox:
    def __init__(self, bus: Bus, subjects: Subjects, queues: Queues, journals: Journals, cancels: Cancels) -> None:
        self._bus, self._subjects, self._queues = bus, subjects, queues
        self._journals, self._cancels = journals, cancels
        self._stream = subjects.records_stream

    async def add(self, task_id: str, agent: str) -> None:
        with suppress(ConflictError):
            await self._bus.append(self._stream, self._subject(task_id, agent), b"{}", 0)

    async def remove(self, task_id: str, agent: str) -> None:
        await self._bus.clear(self._stream, self._subject(task_id, agent))

    def _subject(self, task_id: str, agent: str) -> str:
        return f"{self._subjects.prefix}.inbox.{place(task_id)}.{token(agent)}"

    async def requests(self, under: str | None = None, tenant: str | None = None) -> list[InboxRequest]:
        """The open requests of the mesh, or of one task and its descendants, oldest first."""
        start = f"{self._subjects.prefix}.inbox.*" if under is None else self._subjects.tree("inbox", under)
        places = list({locate(each.subject) async for each in self._bus.scan(self._stream, f"{start}.*.*")})
        if tenant is not None:
            places = [(task_id, agent) for task_id, agent in places if task_id == under_tenant(tenant, task_id)]
        found: list[InboxRequest] = []

        async def read() -> None:
            while places:
                task_id, agent = places.pop()
                head = await self._journals.head(task_id, agent)
                is_asking = head and head.state is TaskState.INPUT_REQUIRED
                history = await self._journals.status(task_id, agent) if is_asking else None
                if history and history.events and (under is None or under in history.lineage):
                    found.extend(await self._open(history) if tenant in (None, history.tenant) else ())

        await asyncio.gather(*(read() for _ in range(min(len(places), 64))))
        return sorted(found, key=lambda request: request.created_at)

    async def _open(self, history: History) -> list[InboxRequest]:
        """A request is closed by a stored answer, a cancel or its expiry, also while no worker is up to record it."""
        if not history.requests or await self._cancels.find(history.lineage):
            return []
        found = [each for each in history.requests.values() if not (_expired(each) or await self.stored_answer(each))]
        # An answer that has left the queue since the journal was read is in the journal by now.
        await self._journals.read_on(history)
        still_open = {each.id for each in history.requests.values()}
        return [structs.replace(_as_of_now(each), tenant=history.tenant) for each in found if each.id in still_open]

    async def stored_answer(self, request: InboxRequest) -> Answer | None:
        """The first valid answer in the queue."""
        for message in await self._queues.answers(request.agent, request.task_id, request.id):
            queued = await self._queues.read(message)
            if queued and isinstance(queued.body, Answer) and counts(queued.body, queued.time, request):
                return queued.body
        return None

    async def find(self, id: str) -> InboxRequest:
        """An open request. If it is not open, the error says what became of it."""
        history = await self._journals.status(task_of(id))
        if history is None or (request := _open_request(history, id)) is None:
            history = history and await self._journals.load(history.task_id, history.agent)
            if answer := history and _recorded(history, id):
                raise _too_late(id, answer["verdict"], answer.get("decided_by"))
            ended = f": its task is {history.state}" if history and history.state.ended else ""
            raise NotFoundError(f"There is no open request {id!r}{ended}.")
        if await self._cancels.find(history.lineage):
            raise NotFoundError(f"There is no open request {id!r}: its task is canceled.")
        return request

    async def answer(self, request: InboxRequest, answer: Answer) -> None:
        """Store the answer, or raise `ConflictError` if another came first."""
        if not answer.fits(request):
            verbs = " or ".join(each for each in VERDICTS[request.kind] if each != "edit")
            raise UsageError(f"Request {request.id} is of kind {request.kind}: its answer is {verbs}.")
        history = await self._journals.status(request.task_id, request.agent)
        while True:
            stored = await self._queues.answers(request.agent, request.task_id, request.id)
            if first := stored and await self.stored_answer(request):
                raise _too_late(request.id, first.verdict, first.decided_by)
            if _expired(request):
                raise _too_late(request.id, "expire", None)
            with suppress(ConflictError):
                await self._queues.answer(request.agent, request.task_id, answer, stored)
                break
        # The queue was empty of answers, so an earlier one, if there was any, is in the journal by now.
        if history and _open_request(history, request.id):
            await self._journals.read_on(history)
        else:
            history = await self._journals.load(request.task_id, request.agent)
        winner = history and _recorded(history, request.id)
        if winner and winner != to_json(answer, "The answer"):
            raise _too_late(request.id, winner["verdict"], winner.get("decided_by"))


def counts(answer: Answer, stored_at: float, request: InboxRequest) -> bool:
    return answer.fits(request) and (request.expires_at is None or stored_at <= request.expires_at.timestamp())


def _as_of_now(request: InboxRequest) -> InboxRequest:
    return request.at(now()) if isinstance(request, ApprovalRequest) else request


def _expired(request: InboxRequest) -> bool:
    return request.expires_at is not None and request.expires_at <= now()


def _open_request(history: History, id: str) -> InboxRequest | None:
    return next((each for each in history.requests.values() if each.id == id), None)


def _recorded(history: History, id: str) -> dict[str, Any] | None:
    answers = (event.payload["answer"] for event in history.events if event.type in ANSWERS.values())
    return next((answer for answer in answers if answer["request_id"] == id), None)


def _too_late(id: str, verdict: str, by: str | None) -> ConflictError:
    what = "has expired" if verdict == "expire" else f"was already answered ({verdict}{f', by {by}' if by else ''})"
    return ConflictError(f"Request {id} {what}.")
