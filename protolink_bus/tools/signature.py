"""A function's parameters as JSON Schema, and the check of arguments against them."""

import inspect
import typing
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Annotated, Any

import msgspec
import pydantic

from protolink_bus.data.annotations import resolve, returns_of
from protolink_bus.data.sets import may_hold_sets, order_sets
from protolink_bus.data.values import canonical, encode, restore
from protolink_bus.errors import InvalidArgumentsError, UsageError
from protolink_bus.tools.descriptions import SchemaGenerator, add_description, annotated_texts, joined, split_docstring
from protolink_bus.tools.json_text import Problem, read_json_text, summarize
from protolink_bus.tools.keywords import ABSENT, keys_of, unpacked

BYTES_AS_BASE64 = pydantic.ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")
"""As they are on the wire."""


class Injected:
    """A parameter of this type is filled in by the runtime, and hidden from callers. `Run` is one."""

    __slots__ = ()


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, declared: Mapping[str, Any] | None = None) -> None:
        self.name = name
        try:
            signature = inspect.signature(function)
        except (NameError, ValueError) as error:
            raise UsageError(f"The annotations of tool {name!r} cannot be read: {error}.") from None
        # What a partial has bound is its author's, and often a secret: callers may neither see it nor replace it.
        self._bound = frozenset(function.keywords if isinstance(function, partial) else ())
        parameters = {key: each for key, each in signature.parameters.items() if key not in self._bound}
        parameters = {key: self._resolved(each, function, declared) for key, each in parameters.items()}
        self.run_parameter = next((key for key, each in parameters.items() if _is_injected(each.annotation)), None)
        parameters.pop(self.run_parameter or "", None)
        self.returns = returns_of(function)
        self.output_schema = _output_schema(self.returns)
        self._kinds: dict[str, Any] = {}
        self._check: Callable[[bytes], dict[str, Any] | list[Problem]]
        is_schema = declared is not None and _is_json_schema(declared)
        fields, about_keywords = ({}, "") if is_schema else self._fields(parameters, declared)
        hidden = dict.fromkeys([*self._bound, self.run_parameter or ""])
        text, notes = split_docstring(function, hidden | {key: kind for key, (kind, _) in fields.items()})
        self.summary = joined([text, about_keywords, *(f"Returns: {each}" for each in annotated_texts(self.returns))])
        if is_schema:
            self.input_schema, self._check = dict(declared or {}), self._check_schema
        else:
            self._model(fields, notes)
            self._check = self._check_model

    def _resolved(
        self, parameter: inspect.Parameter, function: Callable[..., Any], declared: Mapping[str, Any] | None
    ) -> inspect.Parameter:
        try:
            return parameter.replace(annotation=resolve(parameter.annotation, function, {"Run": Injected}))
        except NameError as error:
            if declared is not None:  # that takes the annotation's place
                return parameter
            raise UsageError(
                f"The annotations of tool {self.name!r} cannot be read: {error}. The type of {parameter.name!r} is "
                "needed to check arguments, so define or import it at the top of the module, outside TYPE_CHECKING."
            ) from None

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments are read as the JSON that they are, so what the function changes in them is its own copy."""
        if self._bound and (taken := self._bound.intersection(args)):
            raise InvalidArgumentsError(f"Wrong arguments for tool {self.name!r}: it takes no {min(taken)!r}.")
        data = encode(args)
        while isinstance(checked := self._check(data), list):
            if (read := read_json_text(data, checked)) is None:
                raise InvalidArgumentsError(f"Wrong arguments for tool {self.name!r}: {summarize(checked)}")
            data = read
        return checked

    def read(self, name: str, value: Any) -> Any:
        """One argument from its JSON form, by its type. The validators that stand beside the type do not run again."""
        return restore(value, self._kinds.get(name, Any))

    def _fields(
        self, parameters: dict[str, inspect.Parameter], declared: Mapping[str, Any] | None
    ) -> tuple[dict[str, tuple[Any, Any]], str]:
        """The type and the default of each argument, and the docstring of the `TypedDict` that gives some of them."""
        if declared is not None:
            parameters = {
                key: parameters.get(key, inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)).replace(
                    annotation=kind
                )
                for key, kind in declared.items()
            }
        fields, about_keywords = {}, ""
        self._takes_more = False
        for key, each in parameters.items():
            if each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY):
                raise UsageError(f"Tool {self.name!r} is called by keyword, so it cannot have the parameter {each}.")
            if each.kind is not each.VAR_KEYWORD:
                kind = Any if each.annotation is each.empty else each.annotation
                fields[key] = (kind, ... if each.default is each.empty else each.default)
            elif keywords := unpacked(each.annotation):
                fields |= {key: field for key, field in keys_of(keywords, self.name) if key not in self._bound}
                about_keywords = inspect.cleandoc(keywords.__doc__ or "")
            else:
                self._takes_more = True
        return fields, about_keywords

    def _model(self, named: dict[str, tuple[Any, Any]], notes: dict[str, str]) -> None:
        # Fields go by alias, since a parameter may have a name that pydantic keeps for itself, such as `json`.
        self._names = {f"field_{number}": key for number, key in enumerate(named)}
        fields: dict[str, Any] = {
            field: (Annotated[named[key][0], pydantic.Field(alias=key)], named[key][1])
            for field, key in self._names.items()
        }
        config = BYTES_AS_BASE64 | pydantic.ConfigDict(extra="allow" if self._takes_more else "forbid")
        try:
            model = pydantic.create_model("Arguments", __config__=config, **fields)
            self.input_schema = model.model_json_schema(schema_generator=SchemaGenerator)
        except pydantic.PydanticUserError as error:
            raise UsageError(f"The parameters of tool {self.name!r} are not JSON types: {error.message}") from None
        del self.input_schema["title"]
        for key, schema in self.input_schema["properties"].items():
            add_description(schema, [notes.get(key)])
        self._kinds = {self._names[field]: each.annotation for field, each in model.model_fields.items()}
        self._has_sets = any(may_hold_sets(each.annotation) for each in model.model_fields.values())
        self._parse = model.__pydantic_validator__.validate_json

    def _check_model(self, args: bytes) -> dict[str, Any] | list[Problem]:
        try:
            checked = self._parse(args)
        except pydantic.ValidationError as error:
            return _problems(error)
        names, values = self._names, order_sets(checked.__dict__, canonical) if self._has_sets else checked.__dict__
        given = {names[field]: value for field, value in values.items() if value is not ABSENT}
        return given | (checked.__pydantic_extra__ or {})

    def _check_schema(self, args: bytes) -> dict[str, Any] | list[Problem]:
        checked: dict[str, Any] = msgspec.json.decode(args)
        return self._schema_problems(checked) or checked

    @cached_property
    def _schema_problems(self) -> Callable[[Any], list[Problem]]:
        return _problems_by(self.input_schema)


def describe(error: pydantic.ValidationError, depth: int = 0) -> str:
    """One line that names each wrong field, from this depth down, and repeats no value."""
    return summarize(_problems(error, depth))


def _problems(error: pydantic.ValidationError, depth: int = 0) -> list[Problem]:
    return [
        Problem(each["loc"][depth:], each["msg"], (each["loc"],) if each["type"].endswith("_type") else ())
        for each in error.errors(include_url=False)
    ]


def schema_checker(schema: Mapping[str, Any]) -> Callable[[Any], str]:
    """A function that says what is wrong with a value, or gives "" if it fits the JSON Schema."""
    problems = _problems_by(schema)
    return lambda value: summarize(problems(value))


def _problems_by(schema: Mapping[str, Any]) -> Callable[[Any], list[Problem]]:
    from protolink_bus.tools.schemas import SchemaChecker  # slow to import, and most tools need none

    return SchemaChecker(schema).problems


def _is_injected(annotation: Any) -> bool:
    options = typing.get_args(annotation) if type(None) in typing.get_args(annotation) else (annotation,)
    return any(inspect.isclass(each) and issubclass(each, Injected) for each in options)


def _is_json_schema(declared: Mapping[str, Any]) -> bool:
    return all(isinstance(value, str | int | float | list | dict | None) for value in declared.values())


def _output_schema(returns: Any) -> dict[str, Any] | None:
    try:
        return pydantic.TypeAdapter(returns).json_schema(mode="serialization", schema_generator=SchemaGenerator) or None
    except pydantic.PydanticUserError:
        return None
