"""A user's hooks round an agent's models and tools, and the calling of them."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, get_args

from protolink_bus.errors import (
    BudgetExceededError,
    CanceledError,
    DeniedError,
    InvalidArgumentsError,
    MiddlewareError,
    RejectedError,
    UsageError,
    suggest,
)
from protolink_bus.functions import call_function, can_take
from protolink_bus.llm import Reply, Request

Point = Literal["before_model", "after_model", "before_tool", "after_tool"]
POINTS: tuple[Point, ...] = get_args(Point)
_STOPS = "stops_task"
"""An attribute of a hook's error. It is recorded with the error, whose class stays the user's."""


class Middleware:
    """Hooks around an agent's model calls and tool calls. Override any of them, with a sync or async method.

    Each hook gets a copy of a value, and returns the value to use. It runs inside the step of its call, before the
    value is recorded or sent. Raise `RejectedError` to stop the task.
    """

    def before_model(self, request: Request, run: Any) -> Request | Awaitable[Request]:
        """Check or change the messages and tools that the model is sent in this call."""
        return request

    def after_model(self, reply: Reply, run: Any) -> Reply | Awaitable[Reply]:
        """Check or change the model's reply. With this hook, text is streamed only after it returns."""
        return reply

    def before_tool(self, name: str, args: dict[str, Any], run: Any) -> dict[str, Any] | Awaitable[dict[str, Any]]:
        """Check or change the JSON arguments before validation and the policy. `DeniedError` refuses just this call."""
        return args

    def after_tool(self, name: str, result: Any, run: Any) -> Any:
        """Check or change a tool's result, as JSON."""
        return result


class Hook(NamedTuple):
    owner: str
    point: Point
    function: Callable[..., Any]

    def __str__(self) -> str:
        return f"{self.owner}.{self.point}"

    async def call(self, *args: Any) -> Any:
        """Its own calls on `run` do not come back to it, or a guard that asks a model would never end."""
        token = _running.set((*_running.get(), self))
        try:
            return await call_function(self.function, *args)
        except RejectedError as error:
            setattr(error, _STOPS, True)
            raise
        except (BudgetExceededError, CanceledError, MiddlewareError):
            raise
        except (Exception, SystemExit) as error:
            if self.point == "before_tool" and isinstance(error, DeniedError | InvalidArgumentsError):
                raise
            # Without its text, which may quote what the hook was to remove.
            raise MiddlewareError(f"{self} raised {type(error).__name__}.") from error
        finally:
            _running.reset(token)


_running: ContextVar[tuple[Hook, ...]] = ContextVar("the hooks around this code", default=())

Hooks = dict[Point, list[Hook]]
"""Only the points that have any. The first middleware is the outermost: first before a call, and last after it."""


def hooks_of(middleware: Sequence[Middleware]) -> Hooks:
    if not isinstance(middleware, list | tuple) or not all(isinstance(each, Middleware) for each in middleware):
        raise UsageError("middleware is a list of instances of Middleware's subclasses: middleware=[Redact()].")
    hooks: Hooks = {}
    for each in middleware:
        for hook in _hooks_in(each):
            found = hooks.setdefault(hook.point, [])
            found.insert(0 if hook.point.startswith("after") else len(found), hook)
    return hooks


def _hooks_in(middleware: Middleware) -> list[Hook]:
    """A misspelt hook would guard nothing."""
    owner, hooks = type(middleware).__name__, []
    for name in dir(middleware):
        if name.startswith(("before_", "after_")) and name not in POINTS and callable(getattr(middleware, name)):
            raise UsageError(f"{owner}.{name} is no hook.{suggest(name, POINTS)}")
    for point in POINTS:
        function = getattr(middleware, point)
        if getattr(function, "__func__", None) is not getattr(Middleware, point):
            if not can_take(function, len(wanted := _PARAMETERS[point])):
                raise UsageError(f"{owner}.{point} must take (self, {', '.join(wanted)}).")
            hooks.append(Hook(owner, point, function))
    if not hooks:
        raise UsageError(f"{owner} has none of the hooks {', '.join(POINTS)}.")
    return hooks


_PARAMETERS: dict[Point, tuple[str, ...]] = {
    "before_model": ("request", "run"),
    "after_model": ("reply", "run"),
    "before_tool": ("name", "args", "run"),
    "after_tool": ("name", "result", "run"),
}


def active(hooks: Hooks, point: Point) -> list[Hook]:
    around = _running.get()
    return [hook for hook in hooks.get(point, ()) if not any(hook is each for each in around)]


def stops_task(error: BaseException) -> bool:
    """Whether a hook has raised it, so that no model may be told of it and go on."""
    return isinstance(error, MiddlewareError) or (isinstance(error, RejectedError) and hasattr(error, _STOPS))
