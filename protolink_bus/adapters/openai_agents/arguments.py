"""The arguments of a `@function_tool`. The SDK validates them only as it calls, which is too late for a policy."""

import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from agents import ModelBehaviorError
from agents.function_schema import FuncSchema, function_schema
from agents.tool_context import ToolContext
from pydantic import BaseModel, ValidationError

from protolink_bus.adapters import ForeignTool
from protolink_bus.errors import UsageError

Args = dict[str, Any]


class Arguments:
    """Raises `ModelBehaviorError`, as the SDK does, for those that do not fit."""

    def __init__(self, name: str, function: Callable[..., Any], raw: Args) -> None:
        is_plain = inspect.isroutine(function) or inspect.isclass(function)
        self.function: Callable[..., Any] = function if is_plain else function.__call__  # type: ignore[operator]
        self._name, self._raw, self._schema = name, raw, _schema_of(self.function)
        self._parsed = self._parse(raw)
        self.validated = _by_alias(self._parsed)

    def bind(self, tool: ForeignTool, judged: Args, context: ToolContext[Any]) -> Callable[[], Any]:
        """The call on the values that were judged. Validating those again could apply a validator twice."""
        parsed = self._parsed
        if differing := tool.differing(judged):
            parsed = self._parse(self._raw | {name: judged[name] for name in differing})
            if changed := replace(tool, validated=_by_alias(parsed)).differing(judged):
                raise UsageError(f"It recorded another {changed[0]!r} for tool {self._name!r} than this code makes.")
        args, kwargs = self._schema.to_call_args(parsed)
        return partial(self.function, *([context] if self._schema.takes_context else []), *args, **kwargs)

    def _parse(self, args: Args) -> BaseModel:
        try:
            return self._schema.params_pydantic_model.model_validate_json(json.dumps(args))
        except ValidationError as error:
            places = ", ".join(".".join(map(str, each["loc"])) for each in error.errors())
            raise ModelBehaviorError(f"Invalid JSON input for tool {self._name}: {places}") from None


@lru_cache(1024)
def _schema_of(function: Callable[..., Any]) -> FuncSchema:
    return function_schema(function, name_override="tool", use_docstring_info=False, strict_json_schema=False)


def _by_alias(parsed: BaseModel) -> Args:
    aliases = {name: field.validation_alias for name, field in type(parsed).model_fields.items()}
    return {alias if isinstance(alias := aliases[name], str) else name: each for name, each in vars(parsed).items()}
