"""The client for scripts and notebooks: the same methods, with no `await`."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from protolink_bus.client.blocking_types import BlockingMethods, BlockingStorage
from protolink_bus.client.client import AgentClient, ClientOptions
from protolink_bus.data.events import RunEvent
from protolink_bus.errors import UsageError
from protolink_bus.threads import worker_loops


class BlockingClient(BlockingMethods):
    """Use it with `with`. It takes `AgentClient`'s arguments, and runs one on a thread of its own."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._unopened = AgentClient(url, **options)
        self._is_open = False
        # By process: a fork takes no thread along. What the child inherits stays untouched, as it is the parent's too.
        self._threads: dict[int, _ClientThread] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __enter__(self) -> Self:
        self._is_open = True
        try:
            self._thread()
        except BaseException:
            self._is_open = False
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        if thread := self._threads.pop(os.getpid(), None):
            thread.close()

    def _find(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(AgentClient, name):
            return getattr(self._unopened, name)
        if inspect.isfunction(getattr(AgentClient, name)):
            return partial(self._call, lambda client: getattr(client, name))
        return getattr(self._thread().client, name)

    if not TYPE_CHECKING:  # which would then pass any name
        __getattr__ = _find

    @contextmanager
    def watch(self, task_id: str, *, after: str | None = None) -> Iterator[Iterator[RunEvent]]:
        """Like `AgentClient.watch`, for use with `with` and `for`."""
        thread = self._thread()
        watching = thread.client.watch(task_id, after=after)
        events: Any = thread.wait(watching.__aenter__)
        try:
            yield thread.iterate(events)
        finally:
            if thread.is_running:
                thread.wait(partial(watching.__aexit__, None, None, None))

    def storage(self, namespace: str, *, ttl: float | None = None) -> BlockingStorage:
        """Like `AgentClient.storage`, with sync methods."""

        def method(name: str, client: AgentClient) -> Any:
            if client not in storages:
                storages[client] = client.storage(namespace, ttl=ttl)
            return getattr(storages[client], name)

        client = self._thread().client
        storages = {client: client.storage(namespace, ttl=ttl)}
        names = ("get", "put", "delete", "keys")
        methods = {name: partial(self._call, partial(method, name)) for name in names}
        return cast(BlockingStorage, SimpleNamespace(**methods))

    def _call(self, method_of: Callable[[AgentClient], Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread()
        result = method_of(thread.client)(*args, **kwargs)
        return thread.iterate(result) if inspect.isasyncgen(result) else thread.wait(lambda: result)

    def _thread(self) -> "_ClientThread":
        if not self._is_open:
            raise UsageError("The client is not open: use `with BlockingClient(url) as client`.")
        pid, loop = os.getpid(), asyncio._get_running_loop()
        if loop in worker_loops:
            raise UsageError(
                "A BlockingClient cannot work here: a worker runs on this thread's event loop, and would stand still"
                " while it waits. Use `async with AgentClient(url) as client` and `await`, or asyncio.to_thread."
            )
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._threads:
                self._threads[pid] = _ClientThread(copy(self._unopened))
        if loop is self._threads[pid].loop:
            raise UsageError("A BlockingClient cannot be used by an async function that it has called. Make that sync.")
        return self._threads[pid]


class _ClientThread:
    """An open client, and the thread whose event loop it lives on."""

    def __init__(self, client: AgentClient) -> None:
        self.client, self._pid = client, os.getpid()
        started = threading.Event()

        async def main() -> None:
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started.set()
            await self._stop.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(main()), name="protolink-client", daemon=True)
        self._thread.start()
        started.wait()
        try:
            self.wait(client.__aenter__)
        except BaseException:
            self._end()
            raise

    @property
    def is_running(self) -> bool:
        return self._pid == os.getpid() and self._thread.is_alive()

    def close(self) -> None:
        try:
            self.wait(self.client.__aexit__)
        finally:
            self._end()

    def _end(self) -> None:
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def wait(self, work: Callable[[], Awaitable[Any]]) -> Any:
        async def awaited() -> Any:
            return await work()

        if not self.is_running:
            raise UsageError("This stream was opened before a fork, or its client has closed. Ask for it again.")
        future = asyncio.run_coroutine_threadsafe(awaited(), self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def iterate(self, stream: AsyncGenerator[Any, Any]) -> Iterator[Any]:
        try:
            while (item := self.wait(partial(anext, stream, None))) is not None:
                yield item
        finally:
            if self.is_running and not getattr(stream, "ag_running", False):
                self.wait(stream.aclose)
