"""Of the text that a model streams, the part that is meant for the reader."""

import json
import re
from collections.abc import Callable

from protolink_bus.data.surrogates import mend
from protolink_bus.llm.chat import Reply
from protolink_bus.llm.parser import CALL_TAG, THINKING

_LOOKAHEAD = 80
_MARKUP = re.compile(r"[{<`\[]")
_ACTION = re.compile(
    r"""(?:```(?:json)?\s*)?(?:\[\s*)?\{\s*(?:["'\u201c]|\w+\s*:|//)|<tools>|</think|""" + CALL_TAG.pattern
)
_FINAL = re.compile(r'(?:```(?:json)?\s*)?\{\s*"type"\s*:\s*"final"\s*,\s*"content"\s*:\s*"')
# Up to the closing quote, or an escape (or pair of them) that has not all arrived.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?:d[89ab]\w\w\\u\w{4}|(?!d[89ab])\w{4}))*+', re.I)


class TokenFilter:
    """Passes on prose and the content of a `final`. Holds back thinking, and whatever may turn out to be a call.

    Each state takes what it can from `_pending`, and returns whether another should look at the rest.
    """

    def __init__(self, on_token: Callable[[str], None], *, json_actions: bool, has_tools: bool) -> None:
        self._on_token = on_token
        self._json_actions = json_actions
        self._has_tools = has_tools
        self._state: Callable[[], bool] = self._opening
        self._pending = ""
        self._half = ""
        self._closing_tag = ""
        self._sent: list[str] = []

    def feed(self, text: str) -> None:
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":  # the rest of the character comes with the next token
            text, self._half = text[:-1], text[-1]
        self._pending += mend(text)
        while self._pending and self._state():
            pass

    def finish(self, reply: Reply) -> None:
        """Send what was held back, now that it is known to be the answer."""
        answer, sent = reply.message.content, "".join(self._sent)
        if reply.problem:
            return
        if answer.startswith(sent):
            self._send(answer[len(sent) :])
        elif self._json_actions:
            self._send(answer)

    def _send(self, text: str) -> None:
        if text:
            self._sent.append(text)
            self._on_token(text)

    def _take(self, length: int) -> str:
        taken, self._pending = self._pending[:length], self._pending[length:]
        return taken

    def _opening(self) -> bool:
        if self._closing_tag:
            self._pending = self._pending.lstrip()
        text = self._pending.lstrip()
        if opened := THINKING.match(text):
            self._closing_tag, self._state = f"</{opened[1]}>", self._thinking
        elif "<thinking>".startswith(text):
            return False
        elif not self._json_actions and not (self._has_tools and _MARKUP.match(text)):
            self._state = self._plain
        elif _MARKUP.match(text) and len(text) < _LOOKAHEAD and not _FINAL.match(text):
            return False
        elif self._json_actions and (final := _FINAL.match(text)):
            self._pending, self._state = text[final.end() :], self._final
        else:
            self._state = self._held if _ACTION.match(text) else self._prose if self._json_actions else self._plain
        return True

    def _thinking(self) -> bool:
        _, closed, rest = self._pending.partition(self._closing_tag)
        if closed:
            self._pending, self._state = rest, self._opening
        else:
            self._pending = self._pending[-len(self._closing_tag) :]
        return bool(closed)

    def _plain(self) -> bool:
        self._send(self._take(len(self._pending)))
        return False

    def _prose(self) -> bool:
        for markup in _MARKUP.finditer(self._pending):
            is_action = _ACTION.match(self._pending, markup.start())
            if is_action or len(self._pending) - markup.start() < _LOOKAHEAD:
                self._send(self._take(markup.start()))
                self._state = self._held if is_action else self._prose
                return False
        return self._plain()

    def _final(self) -> bool:
        whole = _WHOLE_CHARACTERS.match(self._pending)
        try:
            text = json.loads(f'"{self._take(whole.end() if whole else 0)}"', strict=False)
            text.encode()
        except ValueError:
            self._state = self._held
            return True
        self._send(text)
        if self._pending.startswith('"') or len(self._pending) > _LOOKAHEAD:
            self._state = self._held
        return False

    def _held(self) -> bool:
        self._pending = ""
        return False
