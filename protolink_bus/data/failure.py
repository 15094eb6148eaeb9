"""An exception in a form that can be stored, and raised again on a resume."""

import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any, Self

from msgspec import Struct

from protolink_bus.data.values import to_json
from protolink_bus.errors import ProtolinkError, StepError

_MAX_TEXT = 20_000


class Failure(Struct, omit_defaults=True):
    code: str
    """A `ProtolinkError`'s code, or the name of another exception's class."""
    message: str
    traceback: str | None = None
    classes: list[str] = []
    args: list[Any] | None = None
    attributes: dict[str, Any] = {}

    def __str__(self) -> str:
        return self.message if self.code.islower() else f"{self.code}: {self.message}".removesuffix(": ")

    @classmethod
    def of(cls, raised: BaseException) -> Self:
        try:
            return cls._of(raised)
        except Exception:  # its class can do anything, and its task must end all the same
            return cls(_clean(type(raised).__name__), "")

    @classmethod
    def _of(cls, raised: BaseException) -> Self:
        error = raised
        while isinstance(error, BaseExceptionGroup):  # a task group's says nothing; the traceback has all its members
            error = error.exceptions[0]
        ours = isinstance(error, ProtolinkError)
        code = error.code if isinstance(error, ProtolinkError) else None
        failure = cls(_clean(code if type(code) is str else type(error).__name__), "")
        with suppress(Exception):
            failure.message = _clean(str(error))
        failure.classes = [_clean(f"{each.__module__}:{each.__qualname__}") for each in type(error).__mro__[:-3]]
        if not ours or error.__cause__ or error is not raised:
            failure.traceback = _clean("".join(_format(raised))[-_MAX_TEXT:])

        def harmless(value: Any) -> bool:  # what others' errors do not show may be a request, with its key
            return ours or isinstance(value, int | float) or any(f(value) in failure.message for f in (str, repr))

        with suppress(Exception):
            args = to_json(error.args, "An error") if all(map(harmless, error.args)) else None
            failure.args = args if len(str(args)) < _MAX_TEXT else None
        slots = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
        with suppress(Exception):
            for name, value in ({name: getattr(error, name) for name in slots} | vars(error)).items():
                if type(name) is str and (ours or (isinstance(value, str | int | float) and harmless(value))):
                    with suppress(ProtolinkError):
                        failure.attributes[_clean(name)] = to_json(value, "An error")
        return failure

    def exception(self) -> Exception:
        """An exception that says the same, and that `except` takes for the original class or its nearest base."""
        for name in self.classes:
            module, _, path = name.partition(":")
            for build in self._rebuilt, self._stand_in:
                with suppress(Exception):
                    kind: Any = reduce(getattr, path.split("."), sys.modules[module])
                    if issubclass(kind, Exception) and str(error := build(kind)) == self.message:
                        getattr(error, "__notes__", None)  # printing it must work too
                        return error
        return StepError(str(self))

    def _rebuilt(self, kind: type[Exception]) -> Exception:
        error = kind.__new__(kind)
        error.args = (self.message,) if self.args is None else tuple(self.args)
        for name, value in self.attributes.items():
            setattr(error, name, value)
        return error

    def _stand_in(self, kind: type[Exception]) -> Exception:
        """For a class that makes its message from what was not kept."""
        members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__repr__": Exception.__repr__}
        members |= {"__str__": lambda _: self.message, "__getattr__": object.__getattribute__}
        return self._rebuilt(type(kind.__name__, (kind,), members))


def _format(error: BaseException) -> list[str]:
    try:
        return traceback.format_exception(error)
    except Exception:  # its class answers to attributes that it does not have
        return ["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__)]


def _clean(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()
