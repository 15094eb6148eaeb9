"""The scheduler's hooks in the real event loop. They leave all but a task's own code as it was.

A private loop would need none, but handlers do I/O, and share locks and connection pools with each other.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import partial
from threading import Lock
from types import FrameType
from typing import Any

from protolink_bus.data.sets import OrderedSet
from protolink_bus.engine.branches import Branch, Phase, here, working_for
from protolink_bus.engine.scheduler import Callback
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.timers import Kind, ThreadResult
from protolink_bus.threads import on_thread, watched, worker_loops

_ON_TIMEOUT = vars(asyncio.Timeout)["_on_timeout"]
_TIMERS: dict[str, Kind] = {
    "_set_result_unless_cancelled": "sleep",
    "_on_timeout": "deadline",  # `timeout`, `wait_for` and `as_completed`
    "_release_waiter": "deadline",  # `wait`, and `wait_for` in Python 3.11
    "_handle_timeout": "deadline",  # `as_completed` from Python 3.13
}
"""asyncio's own, by their callbacks. Others stay real: recording them hangs anyio's deadlines."""

_undo: dict[asyncio.AbstractEventLoop, ExitStack] = {}
_lock = Lock()


@contextmanager
def installed(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    with _lock:
        if not worker_loops[loop]:
            _undo[loop] = undo = ExitStack()
            for name, hook in _hooks(loop).items():
                undo.callback(_restore, loop, name, hook, vars(loop).get(name))
                setattr(loop, name, hook)
            vars(asyncio.tasks)["set"] = _set
        worker_loops[loop] += 1
    try:
        yield
    finally:
        with _lock:
            worker_loops[loop] -= 1
            if not worker_loops[loop]:
                del worker_loops[loop]
                _undo.pop(loop).close()
            if not worker_loops:
                vars(asyncio.tasks).pop("set", None)


def _restore(loop: asyncio.AbstractEventLoop, name: str, hook: Any, earlier: Any) -> None:
    if vars(loop).get(name) is not hook:  # somebody has wrapped ours, which now lets all pass
        return
    if earlier is None:
        delattr(loop, name)
    else:
        setattr(loop, name, earlier)


def _set(items: Iterable[Any] = ()) -> set[Any]:
    """Stands in for `set` in `asyncio.wait` and `as_completed`, which would otherwise go by memory addresses."""
    if (branch := here.get()) is None or not branch.scope.counting:
        return set(items)
    if type(items) in (set, frozenset):
        branch.scope.unordered = {each for each in items if asyncio.iscoroutine(each)}
    ordered, scope = OrderedSet(items), branch.scope
    if foreign := [each for each in ordered if type(each) is asyncio.Future]:
        scope.foreign = [each for each in (*scope.foreign, *foreign) if not each.done()]
    return ordered


def _hooks(loop: Any) -> dict[str, Callable[..., Any]]:
    soon, later, at = loop.call_soon, loop.call_later, loop.call_at
    create, in_executor = loop.create_task, loop.run_in_executor

    def call_soon(callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        branch = here.get() if context is None else context.get(here)
        if (
            branch is None
            or not (scope := branch.scope).counting
            or scope.loop is not loop
            or type(callback) is Callback
        ):
            # Every future in the process comes this way, with one argument, and `*args` would double our cost.
            return (
                soon(callback, args[0], context=context) if len(args) == 1 else soon(callback, *args, context=context)
            )
        if context is None:
            context = copy_context()
            if getattr(callback, "__func__", None) is _ON_TIMEOUT:  # the clock has passed its deadline already
                return set_timer(branch, 0, callback, args, context)
        elif scope.steering and scope.steering.holds(branch, callback, partial(count, scope, callback, args, context)):
            return None  # a future has no use for the handle
        return count(scope, callback, args, context)

    def count(scope: Scope, callback: Callable[..., Any], args: tuple[Any, ...], context: Context) -> Callback:
        counted = Callback(scope, callback, args, context)
        soon(counted, context=context)
        return counted

    def scheduled(context: Context | None) -> Branch | None:
        branch = here.get() if context is None else context.get(here)
        is_scheduled = branch and branch.scope.counting and branch.scope.loop is loop and not _works_for_a_step(context)
        return branch if is_scheduled else None

    def call_later(delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        if branch := scheduled(context):
            return set_timer(branch, delay, callback, args, copy_context() if context is None else context)
        return later(delay, callback, *args, context=context)

    def call_at(when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        if branch := scheduled(context):
            return set_timer(branch, when - loop.time(), callback, args, copy_context() if context is None else context)
        return at(when, callback, *args, context=context)

    def set_timer(branch: Branch, delay: float, callback: Any, args: tuple[Any, ...], context: Context) -> Any:
        scope: Scope = branch.scope
        kind = _TIMERS.get(getattr(callback, "__name__", ""))
        if kind and callback.__module__.startswith("asyncio."):
            return scope.timers.add(branch, kind, delay, _site(), callback, args, context)
        scope.counting = False  # the loop's methods call each other
        try:
            handle = later(delay, callback, *args, context=context)
        finally:
            scope.counting = True
        if asyncio.current_task(loop) is branch.task:
            scope.timers.add_real(handle, loop.time() + delay)
        return handle

    def create_task(coro: Any, *, context: Context | None = None, **options: Any) -> Any:
        branch = here.get() if context is None else context.get(here)
        if branch is None or not branch.scope.takes_tasks or branch.scope.loop is not loop:
            return create(coro, **options) if context is None else create(coro, context=context, **options)
        if _works_for_a_step(context):
            (context := copy_context() if context is None else context.copy()).run(here.set, None)
            return create(coro, context=context, **options)
        # `wait_for` starts a task in Python 3.11 alone. As its caller's twin, it has the same records in any version.
        is_twin = sys.version_info < (3, 12) and _asyncio_caller() == "wait_for"
        return branch.scope.start(branch, coro, copy_context() if context is None else context, options, is_twin)

    def run_in_executor(executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        branch = scheduled(None)
        if branch is None or _asyncio_caller() not in (None, "to_thread"):  # a look-up of a host's name may be cached
            return in_executor(executor, func, *args)
        if executor is None:
            func, args = on_thread, (partial(func, *args),)
        if branch.scope.key and (executor is None or isinstance(executor, ThreadPoolExecutor)):
            func, args = watched, (partial(func, *args), branch.scope.watch_thread())
        real, given = Context().run(in_executor, executor, func, *args), ThreadResult(loop=loop)
        timer = branch.scope.timers.add(branch, "thread", 0, _site(), _copy, (given, real), copy_context())
        real.add_done_callback(timer.ring, context=Context())

        def abandon(_: object) -> None:
            timer.cancel()
            if not real.cancel() and not real.cancelled():
                real.exception()  # nobody else will read it

        given.add_done_callback(abandon)
        return given

    hooks = call_soon, call_later, call_at, create_task, run_in_executor
    return {hook.__name__: hook for hook in hooks}


def _works_for_a_step(context: Context | None) -> bool:
    step = working_for.get() if context is None else context.get(working_for)
    return step is not None and step.phase is not Phase.DONE


def _copy(given: asyncio.Future[Any], real: asyncio.Future[Any]) -> None:
    if given.done() or real.cancelled():
        given.cancel()
    elif error := real.exception():
        given.set_exception(error)
    else:
        given.set_result(real.result())


def _is_inner(frame: FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    return module.startswith("asyncio.") or module == __name__


def _site() -> FrameType:
    """The frame that has called asyncio."""
    frame = sys._getframe(1)
    while frame.f_back and _is_inner(frame):
        frame = frame.f_back
    return frame


def _asyncio_caller() -> str | None:
    """The function of asyncio's that has called the hook, if one has."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name in ("ensure_future", "_ensure_future"):
        frame = frame.f_back
    return frame.f_code.co_name if frame and _is_inner(frame) else None
