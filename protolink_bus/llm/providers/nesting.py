"""Whether JSON text that comes in fragments has come to its end."""

import re
from collections.abc import Sequence


class Nesting:
    """It reads each fragment once, however often it is asked."""

    def __init__(self) -> None:
        self._read = self._depth = 0
        self._in_string = False
        self._backslash = ""
        """One that ended a fragment, and escapes the first character of the next."""

    def is_open(self, fragments: Sequence[str]) -> bool:
        """`fragments` may only have grown since the last call."""
        text = self._backslash + "".join(fragments[self._read :])
        self._read, self._backslash = len(fragments), ""
        for mark in re.findall(r'\\.?|["{}]', text, re.DOTALL):
            if mark == "\\":
                self._backslash = mark
            elif mark == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (mark == "{") - (mark == "}")
        return self._depth > 0
