"""Reading JSON as ProtoJSON allows it to be written."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.types import State

T = TypeVar("T")

MAX_DEPTH = 64

_ENUMS: dict[str, dict[int, str]] = {
    "role": {1: "ROLE_USER", 2: "ROLE_AGENT"},
    "state": dict(enumerate(State)),
    "status": dict(enumerate(State)),
}

encode = msgspec.json.Encoder().encode


def decode(data: bytes) -> Any:
    try:
        value = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise A2AError(Reason.PARSE_ERROR, f"The body is not JSON: {error}.") from None
    except RecursionError:
        raise _too_deep() from None
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inside = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
            level = [item for items in inside for item in items if type(item) in (dict, list)]
        if level:
            raise _too_deep()
    return value


def _too_deep() -> A2AError:
    return A2AError(Reason.INVALID_REQUEST, f"The body nests more than {MAX_DEPTH} deep.")


def read(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(_canonical(value), kind, strict=False)
    except msgspec.ValidationError as error:
        raise A2AError(Reason.INVALID_PARAMS, f"{str(error)[:500]}.") from None


def _canonical(value: Any) -> Any:
    """With camelCase keys, enums by name and no nulls. `data` and `metadata` are the user's, and stay as they are."""
    if type(value) is list:
        return [_canonical(each) for each in value]
    if type(value) is not dict:
        return value
    fields = {}
    for key, item in value.items():
        if "_" in key:
            key = re.sub(r"_([a-z])", lambda letter: letter[1].upper(), key)
        if type(item) is str or key == "data":
            fields[key] = item
        elif type(item) is int and key in _ENUMS:
            fields[key] = _ENUMS[key].get(item, item)
        elif item is not None:
            fields[key] = item if key == "metadata" else _canonical(item)
    return fields
