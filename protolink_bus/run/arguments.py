"""An action's arguments as they are recorded, judged and shown, which must be those that it runs on."""

from collections import deque
from collections.abc import Mapping, Set
from enum import Enum
from typing import Any

import msgspec

from protolink_bus.data.classes import fields_of, is_model, is_secret, is_text_like
from protolink_bus.data.objects import hidden_state, open_state
from protolink_bus.data.values import MAX_DEPTH, canonical, encode_checked, to_json, to_steady_json
from protolink_bus.errors import InvalidArgumentsError, ProtolinkError
from protolink_bus.tools.tool import Tool

_SCALARS = (str, int, bool, type(None))


def show(arguments: Mapping[str, Any], are_from_json: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments as JSON, and the types of those that hold more than they show.

    A field that its class keeps out of JSON may be a secret, unless a caller has just sent it as JSON.
    """
    shown, hidden = {}, {}
    for name, value in arguments.items():
        if type(value) in _SCALARS:
            shown[name] = value
            continue
        view = _View(are_from_json)
        shown[name] = view.of(value, 0)
        if view.hidden:
            hidden[name] = view.hidden
    return shown, hidden


class _View:
    """Goes past serializers, which may round a value or leave it out."""

    def __init__(self, is_from_json: bool) -> None:
        self._is_from_json = is_from_json
        self.hidden: str | None = None
        self.has_secret = False
        self._path: set[int] = set()

    def of(self, value: Any, depth: int) -> Any:
        if type(value) in _SCALARS:
            return value
        if depth > MAX_DEPTH // 2 or id(value) in self._path:
            return self._hide(value)
        self._path.add(id(value))
        shown = self._by_kind(value, depth + 1)
        self._path.remove(id(value))
        return shown

    def _by_kind(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.has_secret = self.has_secret or is_secret(kind)
        if isinstance(value, Enum) or is_secret(kind) or is_text_like(kind):
            return to_json(value, "An argument")
        if fields_of(kind) is not None and not isinstance(value, tuple | msgspec.Struct):
            return self._fields(value, depth)
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, Mapping | list | tuple | deque | Set | str) and attributes:
            self._hide(value)
        if isinstance(value, Mapping):
            keys = to_json(dict.fromkeys(value), "An argument") if _has_json_form(dict.fromkeys(value)) else ()
            if len(keys) != len(value):
                return self._hide(value)
            return self._mapping(value, depth)
        if isinstance(value, list | tuple | deque):
            return [self.of(each, depth) for each in value]
        if isinstance(value, Set):
            return sorted((self.of(each, depth) for each in value), key=canonical)
        if _has_json_form(value):
            return to_steady_json(value, "An argument")
        # An object with private attributes, such as a client, may hold keys.
        if not attributes or callable(value) or any(name.startswith("_") for name in attributes):
            return self._hide(value)
        return self._mapping(attributes, depth)

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        return {key if type(key) is str else _as_key(key): self.of(each, depth) for key, each in value.items()}

    def _fields(self, value: Any, depth: int) -> Any:
        state, declared = open_state(value), getattr(type(value), "__pydantic_fields__", {})
        for name, each in hidden_state(value).items():
            if name in declared and name not in getattr(value, "__pydantic_fields_set__", declared):
                continue  # its class's own default
            if name.startswith("_") or (name in declared and not self._is_from_json):
                self._hide(value)
            else:
                state[name] = each
        if is_model(type(value)) and value.__pydantic_root_model__:
            return self.of(value.root, depth)
        aliases = {name: field.validation_alias for name, field in declared.items()}
        named = {alias if isinstance(alias := aliases.get(name), str) else name: each for name, each in state.items()}
        return self._mapping(named, depth)

    def _hide(self, value: Any) -> str:
        self.hidden = self.hidden or type(value).__qualname__
        return f"<{type(value).__qualname__}>"


def _as_key(key: Any) -> str:
    return str(next(iter(to_json({key: None}, "An argument"))))


def _has_json_form(value: Any) -> bool:
    try:
        encode_checked(value, "An argument")
    except ProtolinkError:
        return False
    return True


def holds_secret(value: Any) -> bool:
    view = _View(is_from_json=True)
    view.of(value, 0)
    return view.has_secret


def is_object(value: Any) -> bool:
    """Whether a step's key shows it by its type alone."""
    return type(value) not in _SCALARS and not _has_json_form(value)


def differing(shown: Mapping[str, Any], recorded: Mapping[str, Any]) -> list[str]:
    return [name for name in shown if name in recorded and canonical(shown[name]) != canonical(recorded[name])]


def as_recorded(tool: Tool, kwargs: dict[str, Any], recorded: Mapping[str, Any], was_asked: bool) -> dict[str, Any]:
    """Validating again may give other values, as a default that is random does. Those are read from the record.

    A parameter with a default may come or go like any other code, unless a person was asked about this call.
    """
    kwargs = dict(kwargs)
    for name in differing(show(kwargs, True)[0], recorded):
        kwargs[name] = tool.signature.read(name, recorded[name])
    changed = differing(show(kwargs, True)[0], recorded) + (
        sorted(kwargs.keys() ^ recorded.keys()) if was_asked else []
    )
    if changed:
        raise InvalidArgumentsError(f"It recorded another {changed[0]!r} for tool {tool.name!r} than this code makes.")
    return kwargs
