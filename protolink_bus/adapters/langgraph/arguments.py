"""A tool's arguments are validated once, and the tool runs on those that were judged."""

from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool, InjectedToolCallId
from pydantic import BaseModel, ConfigDict, TypeAdapter

from protolink_bus.data.values import to_json


class Arguments:
    def __init__(self, tool: BaseTool, call: ToolCall, given: dict[str, Any]) -> None:
        """`given` has what ToolNode injects, beside the model's arguments. Raises `ValidationError`."""
        self._tool, self._call, raw = tool, call, call["args"]
        self._injected = {name: each for name, each in given.items() if name not in raw or each is not raw[name]}
        schema = tool.args_schema
        self._schema = schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None
        if self._schema:
            fields = self._schema.model_fields
            self._injected |= {name: call["id"] for name, each in fields.items() if _wants_call_id(each.metadata)}
            model = self._schema.model_validate(given | self._injected)
            unset = {"args", "kwargs"} - model.model_fields_set  # these stand for *args and **kwargs
            given = {name: each for name, each in model if name not in unset}
        self.validated = {name: each for name, each in given.items() if name not in self._injected}

    def to_run(self, recorded: dict[str, Any]) -> tuple[BaseTool, dict[str, Any]]:
        """A tool that does not validate them again, which might change them, and its call."""
        tool = self._tool.model_copy(update={"args_schema": {"type": "object"}}) if self._schema else self._tool
        args = {name: self._typed(name, each) for name, each in recorded.items()}
        return tool, {**self._call, "type": "tool_call", "args": args | self._injected}

    def _typed(self, name: str, recorded: Any) -> Any:
        if name in self.validated and to_json(self.validated[name], "The arguments") == recorded:
            return self.validated[name]
        # A default or a validator has given another value this time.
        field = self._schema.model_fields.get(name) if self._schema else None
        if field is None:
            return recorded
        kind: Any = tuple[field.annotation]  # type: ignore[name-defined]
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python([recorded])[0]


def _wants_call_id(metadata: list[Any]) -> bool:
    return any(each is InjectedToolCallId or isinstance(each, InjectedToolCallId) for each in metadata)
