"""Half of a UTF-16 pair, which Python's text may hold but UTF-8 may not."""

import json
from typing import Any


def mend(text: str) -> str:
    """Halves that stand side by side become their character, and a lone one becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def mend_json(value: Any) -> Any:
    """`mend` for all the text in a JSON value."""
    return json.loads(mend(json.dumps(value, ensure_ascii=False)))
