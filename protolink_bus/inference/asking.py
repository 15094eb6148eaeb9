"""Getting the model's next reply, even when its server refuses the conversation as it stands.

Servers word their refusals as they like, so the cause is found by experiment: what is served once it is left out?
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from protolink_bus.errors import ModelError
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
        if not self._setup.window:
            return await self._insist()
        await self._compactor.fit()
        reply = await self._insist()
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
            # An outage is the likelier cause of a 500, and must not cost the conversation its files.
            if not (has_tried_less or _is_too_long(error) or (error.retryable and not is_history)):
                has_tried_less = True
                try:
                    if reply := await self._ask_with_less():
                        return reply
                except ContextOverflowError as overflow:
                    error = overflow
            is_overflow = isinstance(error, ContextOverflowError)
            if not (is_overflow or is_history):
                if not (is_history := await self._is_sample_served()):
                    raise error
                continue  # the server may only just have come round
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

    async def _ask_with_less(self) -> Reply | None:
        """Leave out one kind of thing at a time, and then all of them. What helps is left out from now on."""
        new_files = self._transcript.has_new_files
        if new_files and (reply := await self._try((), new_files=True)):  # a picture, for a model that cannot see
            return reply
        if not (self._has_history and self._run.patched(RECOVERY)):
            return None
        extras = await self._run._record("refused", self._extras)
        for extra in extras:
            if reply := await self._try([extra], new_files=False):
                return reply
        return await self._try(extras, new_files) if len(extras) + new_files > 1 else None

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

    async def _try(self, extras: Collection[Extra], new_files: bool) -> Reply | None:
        lighter = self._transcript.lighter(extras, new_files)
        try:
            reply = await self._ask(lighter)
        except ModelError as error:
            if _is_too_long(error):  # so it has come past the first refusal
                self._transcript.adopt(lighter)
            elif may_be_about_content(error):
                return None
            raise
        self._transcript.adopt(lighter)
        return reply

    async def _is_sample_served(self) -> bool:
        """If the request is refused even without its history, no summary of that would help."""
        if self._has_history and self._run.patched(RECOVERY):
            system = ChatMessage("system", f"{self._setup.system}\n\n{_PROBE}")
            request = self._request([system, *self._transcript.sample()])
            with suppress(ModelError):
                return bool(await get_reply(self._run, self._llm, request, retries=False))
        return False

    async def _ask(self, turn: Turn) -> Reply:
        async def with_past() -> Request:
            return self._request([self._system, *await self._transcript.earlier(turn), *turn.shown()])

        asked = with_past if self._transcript.has_past else self._request([self._system, *turn.shown()])
        return await get_reply(self._run, self._llm, asked, self._output, self._transcript.follow)

    def _request(self, messages: Sequence[ChatMessage]) -> Request:
        return Request(list(messages), self._tools(), self._output.schema if self._output else None, self._number)
