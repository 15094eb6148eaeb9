"""The threads that sync code runs on. They are daemons, so that one which hangs cannot keep a stopped worker alive."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

worker_loops: Counter[Any] = Counter()
"""The event loops that workers run on, with how many. Nothing may block their threads."""


class Pool(ThreadPoolExecutor):
    """Nobody waits for its threads, at a shutdown or at the exit. asyncio takes no other class as its default."""

    def __init__(self, size: int = sys.maxsize) -> None:
        self._work: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(size)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._serve, name="protolink-tool", daemon=True).start()
        self._work.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        pass

    def _serve(self) -> None:
        while True:
            _run_into(*self._work.get())
            self._idle.release()


def _run_into(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(on_thread(function))
        except BaseException as error:
            future.set_exception(error)


def on_thread(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # no future can carry it, so its caller would wait for ever
        raise RuntimeError("The function raised StopIteration.") from error


def watched(function: Callable[[], Any], end: Future[Any]) -> Any:
    """Call it in another's pool, and tell `end` when it is over. Once `end` is cancelled, it does not begin."""
    if not end.set_running_or_notify_cancel():
        return None
    try:
        return function()
    finally:
        end.set_result(None)


pool = Pool()
"""It grows as needed: the worker's slots bound it, and a smaller pool would queue a call behind slow ones."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(Pool.__init__, pool))
