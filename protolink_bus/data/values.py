"""Users' values as JSON, and back as their annotated types."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import msgspec

from protolink_bus.data.sets import may_hold_sets, order_sets
from protolink_bus.errors import TooLargeError, UsageError

MAX_BYTES = 100 * 2**20
"""The most that a task or one result may take as JSON. 64 MiB of binary data fits."""
MAX_DEPTH = 200
"""Of nested lists and objects. Much deeper, and a value could be written that its readers cannot decode."""

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_BRACKETS, _OTHERS = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b"{}[]"))


def too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    brackets = _STRINGS.sub(b"", data).translate(_BRACKETS, _OTHERS)
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _is_model(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _simplify(value: Any) -> Any:
    if _is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _simplify_or_name(value: Any) -> Any:
    try:
        return _in_order(_simplify(value), value)
    except TypeError:
        return f"<{type(value).__qualname__}>"


def _in_order(dumped: Any, source: Any) -> Any:
    """A model dumps a set in the order of its hashes, which differs from process to process."""
    if _is_model(type(source)):
        source = source.model_dump(by_alias=True, round_trip=True)
    if isinstance(source, set | frozenset) and type(dumped) is list:
        return sorted(dumped, key=canonical)
    if isinstance(source, list | tuple) and type(dumped) is list and len(source) == len(dumped):
        return list(map(_in_order, dumped, source))
    if isinstance(source, dict) and type(dumped) is dict and len(source) == len(dumped):
        return dict(zip(dumped, map(_in_order, dumped.values(), source.values()), strict=True))
    return dumped


encode = msgspec.json.Encoder(enc_hook=_simplify).encode
_packed = msgspec.msgpack.Encoder(enc_hook=_simplify).encode
_sorted = msgspec.json.Encoder(enc_hook=_simplify_or_name, order="deterministic").encode


def encode_checked(value: Any, what: str) -> bytes:
    try:
        data = encode(value)
        if b"null" in data:
            data = _with_nan_as_text(value) or data
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{what} cannot be stored as JSON: {error}.") from None
    if len(data) > MAX_BYTES:
        raise TooLargeError(f"{what} takes {len(data) >> 20} MiB as JSON, and the limit is {MAX_BYTES >> 20} MiB.")
    if too_deep(data):
        raise TooLargeError(f"{what} is nested more than {MAX_DEPTH} deep.")
    return data


def _with_nan_as_text(value: Any) -> bytes | None:
    """JSON has no NaN or infinity, and the encoder writes null. As text, they come back wherever a float is wanted."""
    with suppress(OverflowError):  # a quick look first: in MessagePack, they all start alike
        if not _NOT_FINITE.search(_packed(value)):
            return None
    return encode(json.loads(json.dumps(outline(value)), parse_constant=str))


def to_json(value: Any, what: str) -> Any:
    """The value as it will be read back."""
    if value is None or (type(value) is str and len(value) < 2**20 and value.isascii()):
        return value
    return msgspec.json.decode(encode_checked(value, what))


def outline(value: Any) -> Any:
    """Like `to_json`, but what has no JSON form, such as a connection, is shown by its type's name."""
    return msgspec.to_builtins(value, enc_hook=_simplify_or_name, str_keys=True)


def canonical(value: Any) -> bytes:
    """Equal bytes for equal values."""
    try:
        return _sorted(value)
    except TypeError:  # keys that are not text
        return _sorted(outline(value))


def restore(value: Any, kind: Any) -> Any:
    """A stored value as the type that it was declared to be. One that never was of that type stays plain."""
    if kind is Any or type(value) is kind:
        return value
    with suppress(TypeError, ValueError, msgspec.ValidationError):
        return with_ordered_sets(_reader(kind)(value), kind)
    return value


def with_ordered_sets(value: Any, kind: Any) -> Any:
    """A value just built as this type, with sets that iterate alike in every process."""
    return order_sets(value, canonical) if may_hold_sets(kind) else value


@lru_cache(1024)
def _reader(kind: Any) -> Callable[[Any], Any]:
    def build(wanted: Any, value: Any) -> Any:
        if _is_model(wanted):
            return wanted.model_validate_json(encode(value), strict=False)
        return wanted(value) if _is_path(wanted) else value

    try:
        msgspec.json.Decoder(kind, dec_hook=build)
    except TypeError:  # a union that only pydantic can tell apart
        from pydantic import TypeAdapter

        return TypeAdapter(kind).validate_python
    return partial(msgspec.convert, type=kind, dec_hook=build, str_keys=True, strict=False)


def _is_path(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, PurePath)


def as_text(value: Any) -> str:
    """A value for a model or a person to read: text as it is, anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()
