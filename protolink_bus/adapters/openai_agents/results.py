"""What is recorded of a tool or a callback: its result, and what it has changed in the run's context."""

from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from agents import GuardrailFunctionOutput, ToolGuardrailFunctionOutput

from protolink_bus.data.results import Typed, record
from protolink_bus.data.values import MASK, encode_checked
from protolink_bus.errors import UsageError


@dataclass
class WithChanges:
    """Stored results name this class, so it must keep its name and its place."""

    result: Any
    changed: dict[str, Any]
    removed: list[str]


class Outcome:
    """Of one step. The SDK's users keep state in the context, which a step that does not run again must still leave."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._before: dict[str, bytes | None] | None = None

    def begin(self) -> None:
        self._before = _snapshot(self._context)

    def pack(self, result: Any) -> Any:
        """Inside the step, at its end."""
        assert self._before is not None
        before, after, values = self._before, _snapshot(self._context), _fields(self._context)
        differing = (name for name, form in after.items() if form not in (None, before.get(name)))
        changed = {name: values[name] for name in differing if name in values and _can_come_back(values[name])}
        removed = [name for name in before if name not in after]
        return WithChanges(_storable(result), changed, removed) if changed or removed else _storable(result)

    def unpack(self, recorded: Any) -> Any:
        if not isinstance(recorded, WithChanges):
            return recorded
        if self._before is None:  # the step has not run here
            context = self._context
            for name, value in recorded.changed.items():
                if isinstance(context, dict):
                    context[name] = value
                else:
                    object.__setattr__(context, name, value)  # validated already, and perhaps inside a frozen class
            for name in _fields(context).keys() & recorded.removed:
                (context if isinstance(context, dict) else vars(context)).pop(name)
        return recorded.result


def _fields(context: Any) -> dict[str, Any]:
    if is_dataclass(context):
        return {each.name: getattr(context, each.name, None) for each in fields(context)}
    return dict(context if isinstance(context, dict) else getattr(context, "__dict__", {}))


def _snapshot(context: Any) -> dict[str, bytes | None]:
    """None for what is no data, such as a client, or holds a secret."""
    forms: dict[str, bytes | None] = {}
    for name, value in _fields(context).items():
        if isinstance(name, str):
            forms[name] = None
            with suppress(UsageError):
                if MASK.encode() not in (form := encode_checked(value, "A field")):
                    forms[name] = form
    return forms


def _storable(value: Any) -> Any:
    """What a record cannot hold becomes the text that the SDK would show its model."""
    if isinstance(value, GuardrailFunctionOutput | ToolGuardrailFunctionOutput):
        return replace(value, output_info=_storable(value.output_info))
    return value if _can_come_back(value) else str(value)


def _can_come_back(value: Any) -> bool:
    if value is None or type(value) in (str, bool, int):
        return True
    try:
        recorded = record(value, object, "")
    except UsageError:
        return False
    return not (isinstance(recorded, Typed) and recorded.is_lost)
