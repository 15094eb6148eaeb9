"""What quiet code is waiting for, as far as its tasks show. That decides whether to park it, or to give up a replay."""

import asyncio
import gc
from collections.abc import Iterable
from enum import StrEnum
from types import FrameType
from typing import Any

from protolink_bus.engine.branches import Branch
from protolink_bus.engine.scheduler import Scheduler
from protolink_bus.engine.timers import ThreadResult


class Blocker(StrEnum):
    IO = "I/O or a thread"
    LOCK = "a lock, a queue or an event"
    SLEEP = "a sleep that has no record"
    TIMER = "a timer that has no record"


def survey(
    scope: Scheduler, timed: set[asyncio.Future[Any]], package: str, vouched: frozenset[str]
) -> tuple[set[Blocker], set[Branch]]:
    """What the scope's own branches wait for apart from steps and `timed` futures, and the branches that count.

    `package` is the one that the code is in. Those that are `vouched` for wait only for the scope's other tasks.
    """
    blockers: set[Blocker] = set()
    everyone = scope.branches | {scope.main.task: scope.main}
    seen: set[Any] = set()
    todo: list[Any] = [task for task, branch in everyone.items() if branch.is_owned]
    joins_all = False
    while todo:
        if (future := todo.pop()) in seen or future in timed or future.done():
            continue
        seen.add(future)
        if future not in everyone:
            found = _parts(future)
        elif everyone[future].step:
            found = ()
        elif vouched and _waits_inside(future, vouched, timed):
            found = None
        else:
            found = _awaited(future, timed, package)
        if isinstance(found, Blocker):
            blockers.add(found)
        elif found is not None:
            todo += found
        elif not joins_all:
            joins_all = True
            todo += everyone
    return blockers, {everyone[task] for task in seen if task in everyone}


def is_in_io(branch: Branch) -> bool:
    """Whether it waits for I/O itself, and not through another task."""
    frames, waiter = _frames(branch.task.get_coro()), branch.task._fut_waiter
    if branch.step or waiter is None or isinstance(waiter, asyncio.Task | ThreadResult) or not frames:
        return False
    if _is_asyncio(frames[-1]) and frames[-1].f_code.co_name == "sleep":
        return False
    found = _awaited(branch.task, set(), "")
    return found is Blocker.IO or (found == [waiter] and _parts(waiter) is Blocker.IO)


def _waits_inside(task: Any, packages: frozenset[str], timed: set[asyncio.Future[Any]]) -> bool:
    """On a lock, a queue or a future of theirs, and not for a thread or a timer."""
    if task._fut_waiter in timed or isinstance(task._fut_waiter, ThreadResult):
        return False
    for frame in reversed(_frames(task.get_coro())):
        if frame.f_code.co_name in ("sleep", "to_thread", "run_sync_in_worker_thread"):
            return False
        if _package(frame) not in ("asyncio", "anyio", "contextlib"):
            return _package(frame) in packages
    return False


def _parts(future: Any) -> Blocker | Iterable[Any] | None:
    """The futures that this one waits for. None if they are some of the scope's tasks, and it does not tell which."""
    if hasattr(future, "_children"):  # `gather`
        return list(future._children)
    if any(getattr(each, "__qualname__", "").startswith("shield.") for each, _ in future._callbacks or ()):
        return None
    return Blocker.IO


def _awaited(task: Any, timed: set[asyncio.Future[Any]], package: str) -> Blocker | Iterable[Any] | None:
    waiter, frames = task._fut_waiter, _frames(task.get_coro())
    if waiter is None or not frames:
        return ()  # it is running, or about to
    innermost = frames[-1]
    if innermost.f_code.co_qualname == "TaskGroup.__aexit__":
        return None
    if waiter in timed or not _is_asyncio(innermost):
        return [waiter]
    if innermost.f_code.co_name == "_wait":
        return list(innermost.f_locals["fs"])
    if innermost.f_code.co_name in ("wait_for", "_cancel_and_wait"):
        return [innermost.f_locals["fut"]]
    if innermost.f_globals["__name__"] not in ("asyncio.locks", "asyncio.queues"):
        return [waiter]
    if any("completed" in frame.f_code.co_qualname.lower() for frame in frames if _is_asyncio(frame)):
        return None
    # Libraries wait for their sockets on events and queues.
    callers = [frame for frame in frames if not _is_asyncio(frame)][-1:]
    is_library = any("-packages" in each.f_code.co_filename and _package(each) != package for each in callers)
    return Blocker.IO if is_library else Blocker.LOCK


def _frames(awaitable: Any) -> list[FrameType]:
    frames = []
    while awaitable is not None:
        if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaitable = gc.get_referents(awaitable)[0]
        if frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
            frames.append(frame)
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
    return frames


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_asyncio(frame: FrameType) -> bool:
    return _package(frame) == "asyncio"
