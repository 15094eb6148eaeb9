"""The client for scripts and notebooks: the same methods, with no `await`."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self

from protolink_bus.client.client import AgentClient
from protolink_bus.errors import UsageError


class BlockingClient:
    """Use it with `with`. It takes `AgentClient`'s arguments, and runs one on a thread of its own."""

    def __init__(self, url: str | None = None, **options: Any) -> None:
        self._client = AgentClient(url, **options)
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        started = threading.Event()

        async def main() -> None:
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started.set()
            await self._stop.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(main()), name="protolink-client", daemon=True)
        self._thread.start()
        started.wait()
        try:
            self._wait(self._client.__aenter__())
        except BaseException:
            self._end_thread()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._wait(self._client.__aexit__())
        finally:
            self._end_thread()

    def _end_thread(self) -> None:
        assert self._loop is not None
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop = None

    def __getattr__(self, name: str) -> Any:
        if self._loop is None and not name.startswith("_") and hasattr(AgentClient, name):
            raise UsageError("The client is not open: use `with BlockingClient(url) as client`.")
        return self._blocking(getattr(self._client, name))

    @contextmanager
    def watch(self, task_id: str, *, after: str | None = None) -> Iterator[Iterator[Any]]:
        watching = self._client.watch(task_id, after=after)
        events: Any = self._wait(watching.__aenter__())
        try:
            yield self._iterate(events)
        finally:
            self._wait(watching.__aexit__(None, None, None))

    def storage(self, namespace: str, *, ttl: float | None = None) -> Any:
        storage = self._client.storage(namespace, ttl=ttl)
        methods = ("get", "put", "delete", "keys")
        return SimpleNamespace(**{name: self._blocking(getattr(storage, name)) for name in methods})

    def _blocking(self, method: Any) -> Any:
        if not inspect.ismethod(method):
            return method

        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            return self._iterate(result) if inspect.isasyncgen(result) else self._wait(result)

        return call

    def _wait(self, work: Awaitable[Any]) -> Any:
        async def awaited() -> Any:
            return await work

        assert self._loop is not None
        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _iterate(self, stream: AsyncGenerator[Any, Any]) -> Iterator[Any]:
        try:
            while (item := self._wait(anext(stream, None))) is not None:
                yield item
        finally:
            if self._loop is not None and not getattr(stream, "ag_running", False):
                self._wait(stream.aclose())
