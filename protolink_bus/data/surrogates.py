"""Half of a UTF-16 pair, which Python's text may hold but UTF-8 may not."""

import json
import re
from typing import Any

# An escaped backslash and a whole pair are matched too, so that no match begins inside one.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def mend(text: str) -> str:
    """Halves that stand side by side become their character, and a lone one becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def mend_json(value: Any) -> Any:
    """`mend` for all the text in a JSON value."""
    return json.loads(mend(json.dumps(value, ensure_ascii=False)))


def mend_escapes(text: str) -> str:
    """`mend` for JSON text, in which the halves are escaped."""
    return _ESCAPE.sub(lambda found: "\ufffd" if found[1] else found[0], text)
