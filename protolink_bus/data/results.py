"""What is recorded of a function's result, so that its caller gets an equal value of the same type."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from protolink_bus.data import typed
from protolink_bus.data.classes import Classes, UnknownClassError
from protolink_bus.data.objects import runs_code
from protolink_bus.data.surrogates import mend_json
from protolink_bus.data.values import (
    can_restore,
    copy_json,
    encode,
    encode_checked,
    is_json,
    restore,
    to_json,
    without_surrogates,
)
from protolink_bus.errors import UsageError

Recorded = Annotated[Any, "recorded"]
"""The annotation of a step whose function calls `record` itself, and whose caller wants the record."""

_LOST, WITHHELD = "lost", "withheld"


@dataclass(frozen=True, slots=True)
class Typed:
    """A result whose JSON form and annotation are not enough. Any other is passed around as its JSON form alone."""

    result: Any
    form: list[Any]
    """Its typed form as the only item, or else "lost" and why it has none, or "withheld" and a hook's failure."""

    @property
    def is_withheld(self) -> bool:
        return self.is_lost and self.form[0] == WITHHELD

    @property
    def is_lost(self) -> bool:
        return len(self.form) == 2


def record(value: Any, kind: Any, name: str) -> Any:
    """The JSON form of what the function `name` has returned, as a `Typed` if that is not enough."""
    if type(value) is Typed:
        return value
    what = f"{name!r} ran, but its result"
    try:
        result = to_json(value, what)
    except UsageError:
        is_typed = kind is not Any and kind is not Recorded
        if is_typed and (mended := _mended_copy(value, kind)) is not None:
            return record(mended, kind, name)
        if (mended := without_surrogates(value)) is None:
            raise
        result = to_json(mended, what)
        return Typed(result, [_LOST, "its text has a lone surrogate"]) if is_typed else result
    if kind is Any or kind is Recorded or value is None or (type(value) is kind and kind in (str, int, bool)):
        return result
    if _is_plainly_enough(value, result, kind):
        return result
    try:
        form = _typed_form(value, result, kind)
    except Exception as error:  # the classes' own code runs here, and nothing that it does may undo the effect's record
        if _is_equal(restore(copy_json(result), kind), value):  # a type that only its own schema can read
            return result
        form = [_LOST, str(error) if isinstance(error, TypeError | UsageError) else type(error).__name__]
    return result if form is None else Typed(result, form)


def in_its_place(result: Any, kind: Any, by: str) -> Any:
    """The record of a JSON value that `by` has put in the place of a function's result."""
    is_enough = kind is Any or kind is Recorded or can_restore(copy_json(result), kind)
    return result if is_enough else Typed(result, [_LOST, f"what {by} has made of it does not fit its annotation"])


def give_back(recorded: Any, kind: Any, name: str) -> Any:
    """The value that `record` was given. Raises `UnknownClassError` if this process's classes cannot make it."""
    if kind is Recorded:
        return recorded
    if type(recorded) is not Typed:
        return recorded if kind is Any or type(recorded) is kind else restore(recorded, kind)
    if kind is Any:
        return recorded.result
    if recorded.is_lost:
        raise UsageError(
            f"{name!r} ran, but its result cannot come back as it was: {str(recorded.form[1]).rstrip('.')}. "
            "Return plainer data, or take the return annotation off to get the JSON form."
        )
    try:
        return typed.read(recorded.form[0], Classes(kind))
    except Exception as error:
        raise UnknownClassError(f"The recorded result of {name!r} cannot be read: {error}.") from None


def as_fields(recorded: Any) -> dict[str, Any]:
    """For an event's payload."""
    return {"result": recorded.result, "typed": recorded.form} if type(recorded) is Typed else {"result": recorded}


def from_fields(result: Any, form: list[Any] | None) -> Any:
    """A copy, so that nothing which the code does to it changes the record."""
    return copy_json(result) if form is None else Typed(copy_json(result), form)


def _mended_copy(value: Any, kind: Any) -> Any:
    """With U+FFFD for each lone surrogate. None if it has none, or if the copy would differ in more than that."""
    with suppress(Exception):  # the classes' own code runs here
        form = typed.Writer().write(value)
        if (mended := mend_json(form)) != form:
            copy = typed.read(mended, Classes(kind))
            if typed.Writer(to_compare=True).write(copy) == mend_json(typed.Writer(to_compare=True).write(value)):
                return copy
    return None


def _is_plainly_enough(value: Any, result: Any, kind: Any) -> bool:
    """The usual results, told with no walk in Python."""
    try:
        if type(value) is not type(result) or not is_json(kind) or result != value:
            return False
        return bool((read := restore(result, kind)) is result or read == result)
    except (TypeError, ValueError):  # an annotation that cannot be hashed, or a value that cannot be compared
        return False


def _typed_form(value: Any, result: Any, kind: Any) -> list[Any] | None:
    """None if the JSON form reads back as the value, now and on any later day."""
    wanted, classes = _likeness(value)
    if not any(map(runs_code, classes)):
        with suppress(TypeError):
            if _likeness(restore(copy_json(result), kind)) == (wanted, classes):
                return None
    form = [typed.Writer().write(value)]
    encode_checked([result, form], "with its types, it")
    got, found = _likeness(typed.read(form[0], Classes(kind)))
    if found != classes:
        twins = ", ".join(sorted(each.__qualname__ for each in classes - found))
        raise TypeError(f"another class has the same name as {twins}")
    if got != wanted:
        raise TypeError("it has a private attribute or an excluded field, which is not recorded")
    return form


def _likeness(value: Any) -> tuple[bytes, set[type]]:
    """Equal for values that nothing tells apart. `==` takes 1 for True, and any zone for another."""
    writer = typed.Writer(to_compare=True)
    return encode(writer.write(value)), set(writer.classes)


def _is_equal(one: Any, other: Any) -> bool:
    """By `repr` too, since two times are equal whatever their zones."""
    try:
        return type(one) is type(other) and bool(one == other) and repr(one) == repr(other)
    except Exception:
        return False
