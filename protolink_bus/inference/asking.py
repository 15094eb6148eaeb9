"""Getting the model's next reply, even when its server refuses the conversation as it stands.

Servers word their refusals as they like, so the cause is found by experiment: what is served once it is left out?
A server may also fail for a moment, whatever it is sent. So nothing goes until the unchanged request is refused again.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from protolink_bus.errors import ModelError, RejectedError
from protolink_bus.inference.attempts import get_reply
from protolink_bus.inference.compaction import RECOVERY, Compactor
from protolink_bus.inference.setup import Setup
from protolink_bus.inference.transcript import Transcript
from protolink_bus.llm import LLM, ChatMessage, ContextOverflowError, Reply, Request, ToolSpec
from protolink_bus.llm.chat import Extra
from protolink_bus.llm.errors import may_be_about_content
from protolink_bus.llm.output import Output
from protolink_bus.memory.conversations import Turn
from protolink_bus.run.run import Run

_MAX_SHRINKS = 4
_ROUNDS, _ROUNDS_IF_SHORT = 2, 4
"""How often a sample must be served and the whole request then refused, before the history is blamed."""
_PROBE = "This is only a test of the connection. Call no tool, and reply with the one word OK."


def _is_too_long(error: ModelError) -> bool:
    """In tokens. A 413 counts bytes, of which files have the most."""
    return isinstance(error, ContextOverflowError) and error.status != 413


class Asker:
    def __init__(
        self,
        run: Run,
        llm: LLM,
        setup: Setup,
        transcript: Transcript,
        tools: Callable[[], tuple[ToolSpec, ...]],
        output: Output | None,
    ) -> None:
        self._run, self._llm, self._setup, self._transcript = run, llm, setup, transcript
        self._tools, self._output = tools, output
        self._system = ChatMessage("system", setup.system)
        self._compactor = Compactor(run, llm, setup, transcript)
        self._number = 0

    async def reply(self) -> Reply:
        self._number = self._run._next_call_number()
        try:
            if not self._setup.window:
                return await self._insist()
            await self._compactor.fit()
            reply = await self._insist()
        except RejectedError:
            self._transcript.withhold(self._transcript.settled)
            raise
        self._compactor.learn(reply)
        return reply

    async def _insist(self) -> Reply:
        shrinks, is_history, has_tried_less = 0, False, False
        while True:
            try:
                return await self._ask(self._transcript.turn)
            except ModelError as raised:
                error = raised
            if not (_is_too_long(error) or may_be_about_content(error)):
                raise error
            try:
                # An outage is the likelier cause of a 500, and must not cost the conversation its files.
                if not (has_tried_less or _is_too_long(error) or (error.retryable and not is_history)):
                    has_tried_less = True
                    if reply := await self._ask_with_less(error):
                        return reply
                if not (isinstance(error, ContextOverflowError) or is_history):
                    if reply := await self._test_history(error):
                        return reply
                    is_history = True
                    continue  # a second refusal in a row, which a server that fails every other request never gives
            except ContextOverflowError as overflow:
                error = overflow
            is_overflow = isinstance(error, ContextOverflowError)
            # What is refused for another cause than its length may be among the newest messages.
            keep = is_overflow or shrinks < 2
            if (shrinks := shrinks + 1) > _MAX_SHRINKS or not await self._shrink(is_overflow, keep):
                raise error

    async def _shrink(self, is_overflow: bool, keep: bool) -> bool:
        shrink = partial(self._compactor.shrink, is_overflow=is_overflow)
        return await shrink(keep=keep) or (keep and not is_overflow and await shrink(keep=False))

    @property
    def _has_history(self) -> bool:
        return self._transcript.has_past or self._transcript.settled > 0

    async def _ask_with_less(self, error: ModelError) -> Reply | None:
        """Leave out one kind of thing at a time, and then all of them. What helps is left out from now on."""
        new_files = self._transcript.has_new_files  # such as a picture, for a model that cannot see
        is_recovering = self._has_history and self._run.patched(RECOVERY)
        extras = await self._run._record("refused", self._extras) if is_recovering else []
        trials: list[tuple[list[Extra], bool]] = [([], True)] if new_files else []
        trials += [([extra], False) for extra in extras]
        trials += [(extras, new_files)] if len(trials) > 1 else []
        if trials and not error.retryable and (reply := await self._control(error)):
            return reply
        for trial in trials:
            if reply := await self._try(self._transcript.lighter(*trial), error):
                return reply
        return None

    async def _extras(self) -> Any:
        """Those that the request has in what has had an answer."""
        turn = self._transcript.turn
        shown = turn.shown()
        old = [*await self._transcript.earlier(), *shown[: len(shown) - len(turn.messages) + self._transcript.settled]]
        files = [file for message in old for file in message.attachments]
        present = {
            "links": any(file.url for file in files),
            "reasoning": any(message.native for message in old),
            "files": any(not file.url for file in files),
        }
        return [extra for extra in get_args(Extra) if present[extra]]

    async def _try(self, lighter: Turn, refusal: ModelError) -> Reply | None:
        reply = overflow = None
        try:
            reply = await self._ask(lighter)
        except ModelError as error:
            if _is_too_long(error):  # so it has come past the first refusal
                overflow = error
            elif may_be_about_content(error):
                return None
            else:
                raise
        if whole := await self._control(refusal):
            return whole
        self._transcript.adopt(lighter)
        if overflow:
            raise overflow
        return reply

    async def _control(self, refusal: ModelError) -> Reply | None:
        """The reply to the unchanged request, or None if that is still refused."""
        if not self._run.patched(RECOVERY):
            return None
        try:
            return await self._ask(self._transcript.turn, retries=not refusal.retryable)  # it has had its retries
        except ModelError as error:
            if _is_too_long(error) or not may_be_about_content(error):
                raise
        return None

    async def _test_history(self, refusal: ModelError) -> Reply | None:
        """The reply if the server comes round, or None if the history is at fault. Else it raises the refusal."""
        for _ in range(_ROUNDS_IF_SHORT if self._compactor.is_short else _ROUNDS):
            if not await self._is_sample_served():
                raise refusal
            if reply := await self._control(refusal):
                return reply
        return None

    async def _is_sample_served(self) -> bool:
        """If the request is refused even without its history, no summary of that would help."""
        if self._has_history and self._run.patched(RECOVERY):
            system = ChatMessage("system", f"{self._setup.system}\n\n{_PROBE}")
            request = self._request([system, *self._transcript.sample()])
            with suppress(ModelError):
                return bool(await get_reply(self._run, self._llm, request, retries=False))
        return False

    async def _ask(self, turn: Turn, retries: bool = True) -> Reply:
        async def with_past() -> Request:
            return self._request([self._system, *await self._transcript.earlier(turn), *turn.shown()])

        asked = with_past if self._transcript.has_past else self._request([self._system, *turn.shown()])
        return await get_reply(self._run, self._llm, asked, self._output, self._transcript.follow, retries)

    def _request(self, messages: Sequence[ChatMessage]) -> Request:
        return Request(list(messages), self._tools(), self._output.schema if self._output else None, self._number)
