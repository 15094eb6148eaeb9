"""What a chat request asks for: a new task, one that was asked for before, or the answer to a task's request."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound import answers, owners, views
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.doors import chat_notices
from protolink_bridges.inbound.doors.chat_request import ChatRequest, Said
from protolink_bridges.inbound.doors.door import what_was_done, why_no_answer
from protolink_bridges.inbound.doors.receipts import Receipts
from protolink_bus import AgentClient, Message, Part, Task
from protolink_bus.errors import ConflictError

_RECEIPT = "openai_receipt"
_CLOSED = "That request was closed already, so your last message was not used."
_OWED = "Your last message was not used, since the one before it was still unanswered. Send it again after this."


class ChatError(A2AError):
    """One that no client should answer with a retry. Many retry any 409 or 5xx, whatever the headers say."""

    status = 422

    def __init__(self, name: str, message: str) -> None:
        super().__init__(Reason.UNSUPPORTED_OPERATION, message)
        self.name = name


async def _nothing() -> None:
    """For a task that is under way."""


@dataclass
class Plan:
    task_id: str
    begin: Callable[[], Awaitable[object]] = _nothing
    new: Task | None = None
    """The task, if `begin` only submits it."""
    note: str = ""
    """What to say before anything else."""


class Turn:
    def __init__(self, client: AgentClient, receipts: Receipts, caller: Caller, chat: ChatRequest) -> None:
        self._client, self._receipts, self._caller, self._chat = client, receipts, caller, chat
        self._key = self._key_of(chat.messages)
        self.held = ExitStack()
        """Open for as long as the request's connection waits."""

    def _key_of(self, messages: list[Said]) -> str:
        chat, caller = self._chat, self._caller
        who = (caller.id, caller.tenant) if caller.tenant else caller.id
        return owners.digest(who, chat.model, chat.user, chat.safety_identifier, msgspec.json.encode(messages))

    async def plan(self, idempotency_key: str | None, is_retry: bool) -> Plan:
        *history, last = self._chat.messages
        replied = next((each for each in reversed(history) if each.role == "assistant"), None)
        if replied and (found := chat_notices.reference(replied)):
            request_id, task_id = found
            task = await owners.own_task(self._client, self._chat.model, self._caller, task_id)
            if history[-1] is replied or not await self._has_moved_on(task, history):
                return self._answer(task, request_id, replied, last)
        if owed := await self._owed_before(history):
            return Plan(owed, note=_OWED)
        return await self._start(idempotency_key, is_retry)

    async def settle(self, task: Task) -> None:
        """The task's end is about to be given, so from now on an equal request is another one."""
        first = task.context.metadata.get(_RECEIPT) if task.context else None
        for key in {self._key, first or self._key}:
            await self._receipts.settle(key, task.id)

    async def _start(self, idempotency_key: str | None, is_retry: bool) -> Plan:
        task = Task(messages=[chat_notices.without_reference(each).as_message() for each in self._chat.messages])
        if failure := await self._failure_before():
            task.messages.insert(-1, Message("agent", [Part.text(failure)]))
        if idempotency_key:
            task.id = owners.digest(self._caller.id, idempotency_key)
        id = owners.id_of(self._caller, task)
        if idempotency_key:
            with suppress(A2AError):
                earlier = await owners.own_task(self._client, self._chat.model, self._caller, id)
                if earlier.context and earlier.context.metadata.get(_RECEIPT) == self._key:
                    return Plan(id)
        self.held.enter_context(self._receipts.serving(id))
        if not idempotency_key and (claimed := await self._claim(id, is_retry)) != id:
            task.id = id = claimed  # submitting it again does nothing, unless its first bridge died too soon
            self.held.enter_context(self._receipts.serving(id))
        task.context = owners.alone(self._caller, task, **{views.DOOR: "the OpenAI API", _RECEIPT: self._key})
        if idempotency_key:
            return Plan(id, partial(self._submit_with_key, task))
        return Plan(id, partial(self._client.submit, self._chat.model, task), task)

    async def _failure_before(self) -> str | None:
        """An error adds no message to a chat. The model must know what the failed task did, or would do it again."""
        history = self._chat.messages[:-1]
        if history and history[-1].role == "user" and (id := (await self._receipts.read(self._key_of(history))).given):
            with suppress(A2AError):
                task = await owners.own_task(self._client, self._chat.model, self._caller, id)
                if task.state == "completed":
                    return None
                if (done := await what_was_done(self._client, task)) or task.may_have_happened:
                    return f"[{why_no_answer(task, done)}]"
        return None

    async def _claim(self, new_id: str, is_retry: bool) -> str:
        if id := await self._receipts.claim(self._key, new_id, is_retry):
            return id
        given = (await self._receipts.read(self._key)).given
        why = f"This is a retry, and an equal request was just answered by task {given}, so nothing was run."
        raise ChatError("ambiguous_retry", f"{why} If it is another request, send it anew or with an Idempotency-Key.")

    async def _submit_with_key(self, task: Task) -> None:
        try:
            id = await self._client.submit(self._chat.model, task)
        except ConflictError:
            why = "This Idempotency-Key came with another request, or its task has been deleted."
            raise ChatError("idempotency_key_reused", why) from None
        await self._receipts.add(self._key, id)

    async def _owed_before(self, history: list[Said]) -> str | None:
        """The task of the user's previous message, if its answer never arrived. A model would do that work again."""
        asked = [number for number, each in enumerate(history, 1) if each.role == "user"]
        for number in reversed(asked[-20:]):
            receipt = await self._receipts.read(self._key_of(history[:number]))
            has_reply = any(each.role == "assistant" for each in history[number:])
            # A reply may be the start of one that was cut off, unless an answer to these messages was given whole.
            if not (has_reply and receipt.given) and (id := await self._receipts.owed(receipt, not has_reply)):
                with suppress(A2AError):
                    return (await owners.own_task(self._client, self._chat.model, self._caller, id)).id
            if has_reply:
                break
        return None

    async def _has_moved_on(self, task: Task, history: list[Said]) -> bool:
        """An error adds no message to a chat, so the notice of a task that has failed stays the last reply."""
        if not task.state.ended or task.state == "completed":
            return False
        receipt = await self._receipts.read(self._key_of(history))
        return bool(receipt.given or receipt.owed)

    def _answer(self, task: Task, request_id: str, notice: Said, said: Said) -> Plan:
        """Whatever the user has said, it starts no task: the history would make that one ask for the same again."""
        if not (request := next((each for each in task.requests if each.id == request_id), None)):
            return Plan(task.id, note=_CLOSED)
        if chat_notices.is_cancel(request, said):
            return Plan(task.id, partial(self._cancel, task.id))
        answer = chat_notices.answer(request, said)
        if answer and answers.may_answer(self._caller, request.kind) and chat_notices.has_shown(notice, request):
            return Plan(task.id, partial(answers.store, self._client, [answer], f"openai {self._caller.id}"))
        return Plan(task.id)

    async def _cancel(self, task_id: str) -> None:
        with suppress(ConflictError):  # its end tells what became of it
            await self._client.cancel_task(task_id, "Its caller canceled it.")
