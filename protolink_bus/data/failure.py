"""An exception in a form that can be stored, and raised again on a resume."""

import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any, Self

from msgspec import Struct

from protolink_bus.data.values import plain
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
    def of(cls, error: BaseException) -> Self:
        ours = isinstance(error, ProtolinkError)
        failure = cls(error.code if isinstance(error, ProtolinkError) else type(error).__name__, _clean(str(error)))
        failure.classes = [f"{each.__module__}:{each.__qualname__}" for each in type(error).__mro__[:-3]]
        if not ours or error.__cause__:
            failure.traceback = _clean("".join(traceback.format_exception(error))[-_MAX_TEXT:])
        with suppress(ProtolinkError):
            args = plain(error.args, "An error")
            failure.args = args if len(str(args)) < _MAX_TEXT else None
        if ours:  # others' attributes may hold requests, with their keys
            with suppress(ProtolinkError):
                failure.attributes = plain(vars(error), "An error")
        return failure

    def exception(self) -> Exception:
        """An exception of the original class, or of its nearest base that can be made to say the same."""
        for name in self.classes:
            module, _, path = name.partition(":")
            for args in (self.args, [self.message]):
                with suppress(Exception):
                    kind: Any = reduce(getattr, path.split("."), sys.modules[module])
                    if args is not None and issubclass(kind, Exception):
                        error: Exception = kind.__new__(kind)
                        error.args = tuple(args)
                        vars(error).update(self.attributes)
                        if str(error) == self.message:
                            return error
        return StepError(str(self))


def _clean(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()
