"""Values as text that cannot command a terminal."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from protolink_bus import Part

# Control characters but for tab and line ends, those that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def safe(text: str) -> str:
    """Such characters are spelled out as JSON spells them, so JSON stays JSON and keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_json(value: Any, indent: int = 0) -> str:
    return safe(msgspec.json.format(msgspec.json.encode(value), indent=indent).decode())


def as_text(value: Any) -> str:
    return safe(value) if isinstance(value, str) else as_json(value, indent=2)


def brief(value: Any, width: int = 100) -> str:
    """On one line, cut to about that width."""
    text = (value if isinstance(value, str) else as_json(value)).strip()
    line = " ".join(safe(text[: width * 4]).split())
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 1]}…"


def headline(value: Any, width: int = 100) -> str:
    """Of a longer text, the first line and the number of the others."""
    if isinstance(value, str) and (others := value.strip().count("\n")):
        return f"{brief(value.strip().partition(chr(10))[0], width)} (+{plural(others, 'line')})"
    return brief(value, width)


def call(name: str, args: Mapping[str, Any]) -> str:
    return brief(f"{name}({', '.join(f'{key}={_argument(value)}' for key, value in args.items())})", 160)


def _argument(value: Any) -> str:
    if isinstance(value, str) and (lines := value.strip().count("\n") + 1) > 2:
        return f"<{lines:,} lines>"
    return brief(as_json(value), 60)


def asked(parts: Sequence[Part]) -> str:
    """What a message asks for, in a line."""
    return " ".join(map(_part, parts))


def _part(part: Part) -> str:
    content = part.content
    if part.type == "tool_call" and isinstance(content, dict) and isinstance(content.get("args"), dict):
        return call(str(content.get("tool_name")), content["args"])
    return headline(f"[{part.filename or part.media_type}]" if part.type == "file" else content, 160)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return "just now" if seconds < 1 else f"{duration(seconds)} ago"


def duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"
