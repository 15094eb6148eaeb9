"""The check of a value against a JSON Schema that somebody else wrote. This module imports `jsonschema`.

Such a schema may be of another draft or dialect, or plain wrong. A keyword that cannot be judged refuses nothing,
and all the others still hold.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import Any

import msgspec
import regex
from jsonschema import Draft7Validator, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry

from protolink_bus.tools.json_text import Problem

Keyword = Callable[[Any, Any, Any, Any], Any]

# Under these, a part that passes can make the whole fail. So if one part cannot be judged, neither can the whole.
_BRANCHING = {"oneOf", "not", "if", "contains", "unevaluatedItems", "unevaluatedProperties"}
_in_branch = ContextVar("in_branch", default=False)
_references: ContextVar[tuple[tuple[int, int], ...]] = ContextVar("references", default=())
"""The `$ref`s that are being followed, each with the value that it is applied to."""


class SchemaChecker:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        draft = validator_for(schema if isinstance(schema.get("$schema"), str) else {})
        # With `$schema`, a reference to the root would go back to the library's own class.
        rest = {key: value for key, value in schema.items() if key != "$schema"}
        if not isinstance(rest.get("$id"), str):
            rest.pop("$id", None)
        # An empty registry: a schema's `$ref` must never make this process fetch a URL.
        self._validator = _tolerant(draft)(rest, registry=Registry())

    def problems(self, value: Any) -> list[Problem]:
        try:
            errors = list(self._validator.iter_errors(value))
        except RecursionError:
            return [Problem((), "it is nested too deeply")]
        return [Problem(tuple(each.path), each.message[:200], tuple(_mistyped(each))) for each in errors]


def _mistyped(error: ValidationError) -> Iterator[tuple[str | int, ...]]:
    if error.validator == "type":
        yield tuple(error.absolute_path)
    for each in error.context or ():
        yield from _mistyped(each)


@cache
def _tolerant(draft: Any) -> Any:
    keywords: dict[str, Keyword] = {**draft.VALIDATORS, "pattern": _pattern, "multipleOf": _multiple_of}
    keywords["items"] = partial(_items, keywords["items"])
    keywords["$ref"] = partial(_reference, keywords["$ref"])
    tolerant = {name: partial(_judge, draft, name, each) for name, each in keywords.items()}
    return extend(draft, tolerant)  # type: ignore[no-untyped-call]


def _judge(
    draft: Any, name: str, keyword: Keyword, validator: Any, rule: Any, value: Any, schema: Any
) -> list[ValidationError]:
    if value is None and schema.get("nullable") is True:  # OpenAPI's way to allow null
        return []
    in_branch = _in_branch.get()
    token = _in_branch.set(in_branch or name in _BRANCHING)
    try:
        errors = list(keyword(validator, rule, value, schema) or ())
        # A rule such as `"required": "name"` raises nothing, and yet means something else to its author.
        is_own = any(not each.schema_path and not each.context for each in errors)
        if is_own and not _is_well_formed(draft, msgspec.json.encode({name: rule})):
            raise ValueError(name)
        return errors
    except Exception as error:
        if in_branch or isinstance(error, RecursionError):
            raise
        return []
    finally:
        _in_branch.reset(token)


@lru_cache(1024)
def _is_well_formed(draft: Any, schema: bytes) -> bool:
    return bool(draft(draft.META_SCHEMA).is_valid(msgspec.json.decode(schema)))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Unlike `re`, `regex` knows the classes of other languages, such as `\\p{L}` and `[[:alpha:]]`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, unit: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal, as JSON has them. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
        yield ValidationError(f"{value!r} is not a multiple of {unit}")


def _items(own: Keyword, validator: Any, items: Any, value: Any, schema: Any) -> Any:
    """A list is a tuple, as in draft 7, which many write without saying so."""
    keyword: Keyword = Draft7Validator.VALIDATORS["items"] if isinstance(items, list) else own
    return keyword(validator, items, value, schema)


def _reference(own: Keyword, validator: Any, target: str, value: Any, schema: Any) -> list[ValidationError]:
    if (visit := (id(schema), id(value))) in _references.get():
        raise ValueError("a reference leads to itself")
    token = _references.set((*_references.get(), visit))
    try:
        return list(own(validator, target, value, schema))
    finally:
        _references.reset(token)
