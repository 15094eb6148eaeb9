"""A typed answer: its schema, the check that a reply fits, and the value."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import pydantic

from protolink_bus.data.values import encode, with_ordered_sets
from protolink_bus.errors import UsageError
from protolink_bus.llm.parser import may_be
from protolink_bus.tools.signature import describe, schema_checker

_KINDS = {
    str: ["string"],
    int: ["integer", "number"],
    float: ["number"],
    bool: ["boolean"],
    list: ["array"],
    dict: ["object"],
    type(None): ["null"],
}


class Output:
    """Made from JSON Schema, or from a type that pydantic knows."""

    def __init__(self, declared: Any) -> None:
        self._declared = declared
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(declared, Mapping):
            self.schema = dict(declared)
            return
        try:
            self._adapter, self.schema = _adapted(declared)
        except (pydantic.PydanticUserError, TypeError, NameError):
            raise UsageError(
                f"An output is JSON Schema or a type such as a pydantic model, not {declared!r}."
            ) from None

    @property
    def is_type(self) -> bool:
        return self._adapter is not None

    @property
    def is_text(self) -> bool:
        return self._declared is str

    @property
    def kind(self) -> Any:
        """The annotation of its values."""
        return self._declared if self.is_type else Any

    async def read(self, value: Any) -> Any:
        """From a JSON value, or from text that holds one. Raises a `ValueError` that says what does not fit."""
        try:
            return await self._read_json(encode(value))
        except ValueError:
            if isinstance(value, str):
                with suppress(ValueError, msgspec.DecodeError, RecursionError):
                    return await self._read_json(value.encode())
            raise

    async def _read_json(self, data: bytes) -> Any:
        if self._adapter is None:
            value = msgspec.json.decode(data)
            if wrong := await asyncio.to_thread(lambda: schema_checker(self.schema)(value)):
                raise ValueError(wrong)
            return value
        try:
            return with_ordered_sets(self._adapter.validate_json(data), self._declared)
        except pydantic.ValidationError as error:
            raise ValueError(describe(error)) from None

    def verify(self) -> None:
        """Raise if the schema itself is wrong. Like `problem`, it may be slow, and belongs off the event loop."""
        if self._adapter is None:
            from jsonschema import SchemaError
            from jsonschema.validators import validator_for

            try:
                validator_for(self.schema).check_schema(self.schema)
            except SchemaError as error:
                raise UsageError(f"The output schema is not valid JSON Schema: {error.message[:300]}.") from None

    def problem(self, answer: str) -> str | None:
        """What to tell the model about an answer that does not fit."""
        try:
            value = self.value(answer)
            wrong = "" if self._adapter else schema_checker(self.schema)(value)
        except pydantic.ValidationError as error:
            wrong = describe(error)
        except (msgspec.DecodeError, RecursionError):
            wrong = "it is not JSON"
        return f"That answer does not fit the schema: {wrong}. Give it again, as JSON only." if wrong else None

    def value(self, answer: str) -> Any:
        if self._is_bare_text(answer):
            answer = msgspec.json.encode(answer).decode()
        if self._adapter is None:
            return msgspec.json.decode(answer)
        return with_ordered_sets(self._adapter.validate_json(answer), self._declared)

    def _is_bare_text(self, answer: str) -> bool:
        """The content of a `final` action has lost its quotes."""
        if not may_be("string", self.schema):
            return False
        try:
            value = msgspec.json.decode(answer)
        except (msgspec.DecodeError, RecursionError):
            return True
        return not any(may_be(kind, self.schema) for kind in _KINDS[type(value)])


@lru_cache(256)
def _adapted(kind: Any) -> tuple[pydantic.TypeAdapter[Any], dict[str, Any]]:
    if isinstance(kind, str):  # pydantic would evaluate it, and it may come from a caller
        raise TypeError
    adapter = pydantic.TypeAdapter(kind)
    return adapter, adapter.json_schema()
