"""Users' values as JSON, and back as their annotated types."""

import json
import re
from collections import deque
from collections.abc import Callable, Set
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from protolink_bus.data.classes import is_model, is_secret, is_text_like
from protolink_bus.data.plain import as_plain
from protolink_bus.data.sets import may_hold_sets, order_sets
from protolink_bus.data.steady import has_fixed_order, steady
from protolink_bus.data.surrogates import mend_json
from protolink_bus.errors import TooLargeError, UsageError

MAX_BYTES = 100 * 2**20
"""The most that a task or one result may take as JSON. 64 MiB of binary data fits."""
MAX_DEPTH = 200
"""Of nested lists and objects. Much deeper, and a value could be written that its readers cannot decode."""
MASK = "**********"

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


def _simplify(value: Any) -> Any:
    """What the encoder does not know, as a value or as a key."""
    kind = type(value)
    if is_model(kind):
        return _dump(value, _simplify)
    if is_text_like(kind):
        return str(value)
    if is_secret(kind):
        return MASK
    if isinstance(value, deque):
        return list(value)
    return as_plain(value)


def _dump(model: Any, fallback: Callable[[Any], Any]) -> Any:
    return model.model_dump(mode="json", by_alias=True, round_trip=True, fallback=fallback)


def _simplify_or_name(value: Any) -> Any:
    """Keys are made with this, so what it has once shown by name must stay so."""
    if is_model(type(value)):
        with suppress(TypeError):
            return _in_order(_dump(value, _simplify_or_name), value)
    return str(value) if isinstance(value, PurePath) else f"<{type(value).__qualname__}>"


def _in_order(dumped: Any, source: Any, sorts_all: bool = True) -> Any:
    """A model dumps a set in the order of its hashes, which differs from process to process."""
    if is_model(type(source)):
        source = source.model_dump(by_alias=True, round_trip=True)
    if isinstance(source, set | frozenset) and type(dumped) is list:
        if any(steady(each, canonical) is not each for each in source):  # sets inside it
            dumped = [outline(each) for each in source]
        return sorted(dumped, key=canonical) if sorts_all or not has_fixed_order(source) else dumped
    inner = partial(_in_order, sorts_all=sorts_all and not isinstance(source, deque))
    if isinstance(source, list | tuple | deque) and type(dumped) is list and len(source) == len(dumped):
        return list(map(inner, dumped, source))
    if isinstance(source, dict) and type(dumped) is dict and len(source) == len(dumped):
        return dict(zip(dumped, map(inner, dumped.values(), source.values()), strict=True))
    return dumped


def _simplify_in_order(value: Any, sorts_all: bool) -> Any:
    simple = _simplify(value)
    if is_model(type(value)):
        try:
            return _in_order(simple, value, sorts_all)
        except TypeError:  # it has a set of models, which only JSON can dump
            return _sets_of_models_in_order(simple, value)
    if isinstance(value, Set):
        return sorted(steady(simple, canonical), key=canonical)
    return steady(simple, canonical)


def _sets_of_models_in_order(dumped: Any, model: Any) -> Any:
    for name, field in type(model).__pydantic_fields__.items():
        key, items = field.serialization_alias or name, getattr(model, name)
        if isinstance(items, set | frozenset) and not has_fixed_order(items) and key in dumped:
            dumped[key].sort(key=canonical)
    return dumped


encode = msgspec.json.Encoder(enc_hook=_simplify).encode
_packed = msgspec.msgpack.Encoder(enc_hook=_simplify).encode
_sorted = msgspec.json.Encoder(enc_hook=_simplify_or_name, order="deterministic").encode
_outlined = partial(msgspec.to_builtins, enc_hook=_simplify_or_name, str_keys=True)


def encode_checked(value: Any, what: str) -> bytes:
    try:
        try:
            data = encode(value)
        except TypeError:  # perhaps only for a key, such as None
            data = encode(value := _builtins(value))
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
    return encode(json.loads(json.dumps(_builtins(value)), parse_constant=str))


def _builtins(value: Any, sorts_all: bool = True) -> Any:
    simplify = partial(_simplify_in_order, sorts_all=sorts_all)
    return msgspec.to_builtins(steady(value, canonical), enc_hook=simplify, str_keys=True)


def to_json(value: Any, what: str) -> Any:
    """The value as it will be read back."""
    if value is None or (type(value) is str and len(value) < 2**20 and value.isascii()):
        return value
    return msgspec.json.decode(encode_checked(value, what))


def without_surrogates(value: Any) -> Any:
    """Its JSON form with U+FFFD for each lone surrogate, or None if it has no JSON form even then."""
    try:
        return mend_json(_builtins(value))
    except (TypeError, ValueError, RecursionError):
        return None


def to_steady_json(value: Any, what: str) -> Any:
    """`to_json` for what goes into a key: its sets are in the same order in every process."""
    result = to_json(value, what)
    if _is_itself(result, value):
        return result
    with suppress(TypeError):  # with NaN, and with odd keys, `to_json` has put it in order
        if not (b"null" in encode(value) and _with_nan_as_text(value)):
            return to_json(_builtins(value, sorts_all=False), what)
    return result


def _is_itself(plain: Any, value: Any) -> bool:
    """Then it holds no set and no odd key, which spares the usual value a walk in Python."""
    try:
        return bool(plain == value)
    except Exception:  # an array, say
        return False


def copy_json(value: Any) -> Any:
    return msgspec.to_builtins(value) if type(value) is dict or type(value) is list else value


def outline(value: Any) -> Any:
    """Like `to_json`, but what has no JSON form, such as a connection, is shown by its type's name."""
    try:
        if _is_itself(plain := _outlined(value), value):
            return plain
    except TypeError:  # a key that JSON cannot have
        pass
    return _outlined(steady(value, canonical))


def canonical(value: Any) -> bytes:
    """Equal bytes for equal values."""
    try:
        data = _sorted(value)
    except TypeError:  # keys that are not text, or a set that cannot be sorted
        return _sorted(outline(value))
    if b"],[" in data and not _is_itself(_outlined(value), value):  # it may hold a set of sets
        return _sorted(steady(value, canonical, is_sorted_later=True))
    return data


def restore(value: Any, kind: Any) -> Any:
    """A stored value as the type that it was declared to be. One that never was of that type stays plain."""
    if kind is Any or type(value) is kind:
        return value
    with suppress(Exception):  # validators and annotations may raise anything
        return _reader(kind)(value)
    return value


def can_restore(value: Any, kind: Any) -> bool:
    """Whether `restore` gives it as that type."""
    try:
        _reader(kind)(value)
    except Exception:
        return False
    return True


def with_ordered_sets(value: Any, kind: Any) -> Any:
    """A value just built as this type, with sets that iterate alike in every process."""
    return order_sets(value, canonical) if may_hold_sets(kind) else value


@lru_cache(1024)
def is_json(kind: Any) -> bool:
    """Whether the annotation names only what JSON has."""
    if get_origin(kind) in (list, dict, Union, UnionType):
        return all(map(is_json, get_args(kind)))
    return kind in (str, int, float, bool, NoneType, list, dict, Any, object)


@lru_cache(1024)
def _reader(kind: Any) -> Callable[[Any], Any]:
    # The usual annotations leave nothing to convert.
    if kind in (object, dict[str, Any], list[Any], list[dict], list[dict[str, Any]]):  # type: ignore[type-arg]
        return lambda value: value
    if is_json(kind):
        with suppress(TypeError):  # `convert` would study the annotation anew each time
            decode = msgspec.json.Decoder(kind, strict=False).decode
            return lambda value: decode(encode(value))
    convert = _converter(kind)
    return lambda value: with_ordered_sets(convert(value), kind)


def _converter(kind: Any) -> Callable[[Any], Any]:
    def build(wanted: Any, value: Any) -> Any:
        if is_model(wanted):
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
