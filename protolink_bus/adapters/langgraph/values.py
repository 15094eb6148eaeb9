"""A graph's values as JSON and back. What is plain stays plain, and the rest is tagged.

Reading imports nothing and calls no constructor of the user's, since a person who settles a step writes such JSON too.
"""

import base64
import dataclasses
import math
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel, SecretStr

from protolink_bus.data.classes import Classes, name_of, parts_of
from protolink_bus.data.values import canonical, to_json
from protolink_bus.errors import UsageError

TAG = "$langgraph"

_STRICT = JsonPlusSerializer(allowed_msgpack_modules=None)
"""It reads only the types that LangGraph lists as safe: dates, decimals, paths and the like."""
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_known: WeakValueDictionary[str, type] = WeakValueDictionary()
"""A class that was made inside a function cannot be found in its module."""


def note_classes(schema: Any) -> None:
    _known.update((name_of(each), each) for each in parts_of(schema) if isinstance(each, type))


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [encode(each) for each in value]
    if isinstance(value, dict):
        if TAG not in value and all(type(key) is str for key in value):
            return {key: encode(each) for key, each in value.items()}
        return {TAG: "dict", "value": [[encode(key), encode(each)] for key, each in value.items()]}
    if kind in _COLLECTIONS.values():
        items = [encode(each) for each in value]
        return {TAG: kind.__name__, "value": items if kind is tuple else sorted(items, key=canonical)}
    if isinstance(value, BaseMessage) and kind.__module__.startswith("langchain_core."):
        return {TAG: "message", "value": message_fields(value)}
    if isinstance(value, Send):
        return {TAG: "send", "value": encode([value.node, value.arg, value.timeout])}
    if isinstance(value, SecretStr):
        return str(value)
    if (fields := _fields(value)) is not None:
        _known[name_of(kind)] = kind
        return {TAG: "object", "class": name_of(kind), "value": encode(fields)}
    if isinstance(value, str):  # as a message's `text` is
        return str.__str__(value)
    return _packed(value)


def has_tag(recorded: Any, tag: str) -> bool:
    return isinstance(recorded, dict) and recorded.get(TAG) == tag


def message_fields(message: BaseMessage) -> dict[str, Any]:
    """Without those that are empty by default."""
    fields = {name: encode(each) for name, each in message if each is not None}
    return {name: each for name, each in fields.items() if name in ("content", "artifact") or each not in ([], {})}


def message_from(fields: dict[str, Any]) -> BaseMessage:
    return messages_from_dict([{"type": fields["type"], "data": decode(fields)}])[0]


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Enum):
        return {"value": value.value}
    if isinstance(value, BaseModel):
        return {"fields": dict(value), "set": sorted(value.model_fields_set)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def _packed(value: Any) -> Any:
    try:
        format, data = _STRICT.dumps_typed(value)
        if type(_STRICT.loads_typed((format, data))) is type(value):
            return {TAG: "packed", "format": format, "value": base64.b64encode(data).decode()}
    except TypeError:
        pass
    if type(value).__module__ == "numpy" and hasattr(value, "item"):
        return encode(value.item())
    raise UsageError(f"A {type(value).__name__} cannot be recorded. Keep it in the graph's context, not in its state.")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    match value.get(TAG):
        case None:
            return {key: decode(each) for key, each in value.items()}
        case "message":
            return message_from(value["value"])
        case "dict":
            return dict(decode(value["value"]))
        case "tuple" | "set" | "frozenset" as name:
            return _COLLECTIONS[name](decode(value["value"]))
        case "send":
            node, arg, timeout = decode(value["value"])
            return Send(node, arg, timeout=timeout)
        case "object":
            return _build(_known.get(value["class"]) or Classes(BaseModel).find(value["class"]), decode(value["value"]))
        case "packed":
            return _STRICT.loads_typed((value["format"], base64.b64decode(value["value"])))
    raise UsageError(f"{value[TAG]!r} is no kind of recorded value.")


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, Enum):
        return kind(fields["value"])
    if issubclass(kind, BaseModel):
        return kind.model_construct(set(fields["set"]), **fields["fields"])
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    if not dataclasses.is_dataclass(kind):
        raise UsageError(f"A recorded value names {kind.__name__}, which is no model, dataclass or enum.")
    made: Any = object.__new__(kind)  # type: ignore[arg-type]
    for name, each in fields.items():
        object.__setattr__(made, name, each)
    return made


def shown(value: Any) -> Any:
    """Its JSON form, for people and callers. It cannot be read back."""
    if isinstance(value, BaseMessage):
        role = {"human": "user", "ai": "assistant"}.get(value.type, value.type)
        return {"role": role, "content": value.content}
    if isinstance(value, dict):
        return {key: shown(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [shown(each) for each in value]
    return to_json(value, "The graph's state")
