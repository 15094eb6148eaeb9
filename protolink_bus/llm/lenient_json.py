"""JSON as small models write it. Nothing here completes an unfinished value or changes the text of a string."""

import re
from typing import Any

import msgspec

# An apostrophe inside a word opens no string. A string that is never closed runs to the end of the text.
_STRING = r"""(?P<string>"(?:[^"\\]++|\\.)*+"?|(?<!\w)'(?:[^'\\]++|\\.)*+'?)"""
_COMMENT = r"(?P<comment>(?<!:)//[^\n]*+)"
_NESTING = re.compile(rf"{_STRING}|{_COMMENT}|[{{}}]", re.DOTALL)
_LOOSE = re.compile(
    rf"{_STRING}|{_COMMENT}|(?P<comma>,(?=\s*+[}}\]]))|\b(?P<key>[A-Za-z_]\w*+)(?=\s*+:)|\b(?:True|False|None)\b",
    re.DOTALL,
)
_INSIDE_STRING = re.compile(r'\\.|["\x00-\x1f]', re.DOTALL)
_ESCAPES = {"\\'": "'", '"': '\\"'} | {chr(code): f"\\u{code:04x}" for code in range(32)}
_LITERALS = {"True": "true", "False": "false", "None": "null"}


def object_end(text: str, start: int) -> int | None:
    """Where the object that opens at `start` ends, or None if it never does."""
    depth = 0
    for token in _NESTING.finditer(text, start):
        if token.lastgroup is None:
            depth += 1 if token[0] == "{" else -1
            if depth == 0:
                return token.end()
    return None


def load_object(text: str) -> dict[str, Any] | None:
    """Read one object, allowing single quotes, bare keys, trailing commas, comments, Python's literals and raw
    newlines. None if it is anything else."""
    value = load_strict_object(text)
    return load_strict_object(_LOOSE.sub(_tidy, text)) if value is None else value


def load_strict_object(text: str) -> dict[str, Any] | None:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return value if isinstance(value, dict) else None


def dump(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _tidy(token: re.Match[str]) -> str:
    text = token[0]
    match token.lastgroup:
        case "string":
            return '"' + _INSIDE_STRING.sub(lambda found: _ESCAPES.get(found[0], found[0]), text[1:-1]) + '"'
        case "key":
            return f'"{text}"'
        case _:
            return _LITERALS.get(text, "")
