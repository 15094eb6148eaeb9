"""What a function in a flow is given: the task, the run, or the previous output as its annotated type."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import msgspec
import pydantic

from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text, encode, restore
from protolink_bus.errors import FlowError, UsageError
from protolink_bus.flows.visit import Visit
from protolink_bus.runtime.run import Run
from protolink_bus.tools.signature import BYTES_AS_BASE64, describe


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        self._wants = _wants(function, name)
        self._kind = next((kind for kind in self._wants if kind not in (Task, Run)), Any)
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if self._kind not in (Any, str, bytes):
            with suppress(pydantic.PydanticUserError):  # a type that only msgspec knows, or none that JSON has
                self._adapter = pydantic.TypeAdapter(tuple[self._kind], config=BYTES_AS_BASE64)  # type: ignore[name-defined]

    @property
    def schema(self) -> dict[str, Any] | None:
        """What the step before must produce, if that is a pydantic model."""
        return self._kind.model_json_schema() if hasattr(self._kind, "model_json_schema") else None

    def fill(self, visit: Visit) -> list[Any]:
        return [
            visit.snapshot() if kind is Task else visit.run if kind is Run else self._typed(visit)
            for kind in self._wants
        ]

    def _typed(self, visit: Visit) -> Any:
        value = visit.value
        if self._kind is Any:
            return deepcopy(value)
        if self._kind is str:
            return as_text(value)
        if self._kind is bytes:
            return visit.input[-1].data if visit.input and visit.input[-1].type == "file" else as_text(value).encode()
        if self._adapter is None:
            return restore(deepcopy(as_data(value)), self._kind)
        if isinstance(value, str):
            with suppress(pydantic.ValidationError):
                return self._adapter.validate_json(encode([value]))[0]
        try:
            return self._adapter.validate_json(encode([as_data(value)]))[0]
        except pydantic.ValidationError as error:
            raise FlowError(f"The step {self._name!r} cannot take the output before it: {describe(error, 1)}") from None


def _wants(function: Callable[..., Any], name: str) -> list[Any]:
    """What to pass, in order: `Task`, `Run`, or the type that the previous output should have."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-ins have none
        return [Any]
    wants: list[Any] = []
    for each in signature.parameters.values():
        positional, kind = each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD), _annotation(each, function)
        if not positional or (
            wants and kind not in (Task, Run) and (each.default is not each.empty or each.kind is each.VAR_POSITIONAL)
        ):
            break
        wants.append(kind)
    try:
        signature.bind(*wants)
        fits = sum(kind not in (Task, Run) for kind in wants) <= 1
    except TypeError:
        fits = False
    if not fits:
        raise UsageError(f"The step {name}{signature} can take the previous output, `task` and `run`, and no more.")
    return wants


def _annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Each on its own, so that a type which is local, or imported only for checkers, spoils no other."""
    if isinstance(kind := parameter.annotation, str):
        inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
        names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
        with suppress(NameError):
            return eval(kind, {"Task": Task, "Run": Run, **names})
    elif kind is not parameter.empty:
        return kind
    return {"task": Task, "run": Run}.get(parameter.name, Any)


def as_data(value: Any) -> Any:
    """A value, or the JSON in it if it is a model's text, with or without a code fence."""
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("```"):
            text = text.strip("`").removeprefix("json")
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text)
    return value
