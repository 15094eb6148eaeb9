"""An answer as text that only grows, for readers who cannot take back what they have shown."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from protolink_bus.client.answer import AnswerTokens, Piece
from protolink_bus.data.events import RunEvent
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import as_text
from protolink_bus.errors import AnswerReplacedError


async def follow(
    events: AsyncIterator[RunEvent],
    tokens: AnswerTokens,
    get_task: Callable[[str], Awaitable[Task]],
    goes_on: Callable[[Task], Awaitable[bool]] | None = None,
) -> AsyncGenerator[Piece | RunEvent | Task, None]:
    """The speakers' pieces and stored events, and last the task, once it has ended or needs a person.

    `events` are from `client.watch`. `goes_on` is shown a task that needs a person, and says whether to wait for that.
    """
    async for event in events:
        if piece := tokens.see(event):
            yield piece
        elif event.sequence and tokens.is_speaker(event.task_id):
            yield event
        if event.final and event.task_id == tokens.task_id:
            break
        if event.type == "task.status" and event.payload["state"] == "input-required":
            task = await get_task(tokens.task_id)  # the event may be old, or its request answered
            if task.requests and not (goes_on and await goes_on(task)):
                yield task
                return
    yield await get_task(tokens.task_id)


def text_of(task: Task) -> str:
    return "" if task.result is None else as_text(task.result)


class AnswerText:
    """Show it all that `follow` gives, and it says what to send.

    What a model says before it calls tools is not taken back: it is a paragraph of its own, and the answer follows.
    All other text is the start of the answer, and whatever comes in its place must begin with it.
    """

    def __init__(self, task_id: str, drafts: bool = False) -> None:
        self.tokens = AnswerTokens(task_id)
        self._task_id, self._drafts = task_id, drafts
        self._sent = ""
        """Of the open paragraph."""
        self._blank = 0
        """The white space that the current reply began with. It is not sent, as the stored reply may lack it."""
        self._heard = 0
        """How much of the open paragraph the current reply has said itself."""
        self._before = ""

    def see(self, item: Piece | RunEvent | Task) -> str:
        """Raises `AnswerReplacedError` as soon as what was sent turns out not to stand."""
        if isinstance(item, Piece):
            return self._hear(item) if self._drafts or not item.is_draft else ""
        if isinstance(item, Task):
            return self._rest_of(text_of(item)) if item.state is TaskState.COMPLETED else ""
        if self._sent and (self._drafts or self.tokens.is_answering(item)):
            if item.type == "llm.call.started":
                self._heard = 0
            elif item.type == "llm.call.completed" and (message := item.payload["result"]["message"]).get("tool_calls"):
                return self._end_remark(message)
        return ""

    def _hear(self, piece: Piece) -> str:
        text = piece.text
        if not piece.offset:
            self._blank = 0
        if piece.offset == self._blank:
            text = text.lstrip()
            self._blank += len(piece.text) - len(text)
        start = piece.offset + len(piece.text) - len(text) - self._blank
        repeated = self._sent[start : start + len(text)]  # after a crash or a retry
        if not text.startswith(repeated):
            raise self._replaced()
        self._heard = start + len(text)
        return self._send(text[len(repeated) :])

    def _end_remark(self, message: dict[str, Any]) -> str:
        said = message.get("content", "")
        # A reply need not keep the prose round a JSON action, but its model has said that all the same.
        is_own_prose = self._heard == len(self._sent) and not said.lstrip().startswith(self._sent)
        rest = "" if is_own_prose else self._rest_of(said)
        self._sent, self._heard, self._before = "", 0, "\n\n"
        return rest

    def _rest_of(self, whole: str) -> str:
        if not self._sent:
            return self._send(whole)
        if (whole := whole.lstrip()).startswith(self._sent):
            return self._send(whole[len(self._sent) :])
        if whole.rstrip() == self._sent.rstrip():
            return ""
        raise self._replaced()

    def _send(self, text: str) -> str:
        if not text:
            return ""
        self._sent += text
        before, self._before = self._before, ""
        return before + text

    def _replaced(self) -> AnswerReplacedError:
        why = f"The text so far is not the answer of task {self._task_id}: other text has taken its place."
        return AnswerReplacedError(f"{why} Discard it. The task is not affected.", self._task_id)
