"""The parts that the models are made of. A field's hints serve both validation and the inspector's form."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

JsonObject = dict[str, Any]
ENV_NAME = r"^[A-Za-z_][A-Za-z0-9_]{0,127}$"


def form(
    title: str,
    description: str | None = None,
    *,
    group: str | None = None,
    widget: Literal["text", "json", "hidden", "member"] | None = None,
    when: Mapping[str, Sequence[str]] | None = None,
    derived: str | None = None,
    choices: tuple[str, Mapping[str, Sequence[str]]] | None = None,
) -> Any:
    """A field's hints.

    `when` lists the values of other fields under which this one applies. `derived` is a default made from the
    node's `{label}` or its `{slug}`. `choices` names a field, and this one's options for each of its values.
    """
    hints: JsonObject = {"group": group, "widget": widget, "when": when, "derived": derived, "choices": choices}
    extra = {f"x-{name}": hint for name, hint in hints.items() if hint}
    return Field(title=title, description=description, json_schema_extra=extra)


class Section(BaseModel):
    """An object of the format. Null means "not given", and so does `""` where the default is nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, validate_default=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = cls.prepare({key: value for key, value in data.items() if not cls.is_unset(key, value)})
        numbers = [key for key, field in cls.model_fields.items() if key in given and _is_number(field.annotation)]
        return given | {key: as_number(given[key]) for key in numbers}

    @classmethod
    def is_unset(cls, key: str, value: object) -> bool:
        if (field := cls.model_fields.get(key)) is None:
            return False
        if value is None:
            return type(None) not in get_args(field.annotation)
        return value == "" and field.default is None

    @classmethod
    def prepare(cls, data: JsonObject) -> JsonObject:
        """Bring the other spellings that the format allows to the one that the fields declare."""
        return data

    @classmethod
    def hint(cls, key: str, name: str) -> Any:
        extra = cls.model_fields[key].json_schema_extra
        return extra.get(f"x-{name}") if isinstance(extra, dict) else None

    @classmethod
    def applies(cls, key: str, values: Mapping[str, Any]) -> bool:
        """Whether a field has any effect beside these other values."""
        return all(values.get(other) in allowed for other, allowed in (cls.hint(key, "when") or {}).items())

    def in_effect(self) -> JsonObject:
        """The fields that apply, without the leftovers of other providers or module types."""
        values = dict(self)
        return {key: value for key, value in values.items() if self.applies(key, values)}


class Sparse(Section):
    """A section that is written with only the keys that it was given."""

    @model_serializer(mode="wrap")
    def _given(self, write: SerializerFunctionWrapHandler) -> JsonObject:
        return {key: value for key, value in write(self).items() if key in self.model_fields_set}


def as_number(value: Any) -> Any:
    """`"15"` and `15.0` are the number 15. Anything else, a bool too, is left for validation to refuse."""
    with suppress(ValueError):
        if isinstance(value, str | float) and math.isfinite(number := float(value)):
            return int(number) if number.is_integer() else number
    return value


def _is_number(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_is_number, get_args(annotation)))


def check_url(url: str, schemes: Sequence[str]) -> str:
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname:
        raise ValueError(f"must start with {' or '.join(f'{scheme}://' for scheme in schemes)} and name a host")
    if len(url) > 2048 or any(char.isspace() for char in url):
        raise ValueError("must have no spaces, and 2048 characters at most")
    _ = parts.port  # raises for a port that is no number or out of range
    return url


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


NonBlank = Annotated[str, AfterValidator(_not_blank)]
WebUrl = Annotated[str, AfterValidator(lambda url: check_url(url, ("http", "https")))]
EnvName = Annotated[str, Field(pattern=ENV_NAME)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(ge=0.001)]
Verbosity = Annotated[int, Field(ge=0, le=2)]
Reserved = Annotated[JsonObject, Field(max_length=0), form("Advanced", widget="hidden")]
