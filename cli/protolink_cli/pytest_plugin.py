"""The fixtures `mesh` and `nats_mesh`. pytest loads this in every run, so it imports nothing until one is used."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from protolink_bus.testing import MeshTester

try:
    from pytest_asyncio import fixture as async_fixture
except ModuleNotFoundError:

    def async_fixture(function: Any) -> Any:  # type: ignore[no-redef]
        def missing() -> None:
            pytest.fail('This fixture needs the "testing" extra: pip install "protolink-bus[testing]"', pytrace=False)

        return pytest.fixture(name=function.__name__)(missing)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> None:
    """An async test that uses one of these fixtures needs no marker and no configuration."""
    if collector.config.pluginmanager.hasplugin("asyncio") and inspect.iscoroutinefunction(obj):
        marks = [*getattr(obj, "pytestmark", ()), *collector.iter_markers()]
        marked = any(mark.name in ("asyncio", "anyio") for mark in marks)
        if not marked and {"mesh", "nats_mesh"} & inspect.signature(obj).parameters.keys():
            pytest.mark.asyncio(obj)


@async_fixture
async def mesh() -> AsyncIterator["MeshTester"]:
    """An empty protolink-bus mesh in memory."""
    from protolink_bus.testing import MeshTester

    async with MeshTester() as tester:
        yield tester


@pytest.fixture(scope="session")
def nats_mesh_url() -> Iterator[str]:
    """A nats-server on loopback for the whole run. Override this fixture to use another."""
    from protolink_cli.local_server import local_server

    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    try:
        yield loop.run_until_complete(stack.enter_async_context(local_server())).url
    finally:
        loop.run_until_complete(stack.aclose())
        loop.close()


@async_fixture
async def nats_mesh(nats_mesh_url: str) -> AsyncIterator["MeshTester"]:
    """An empty protolink-bus mesh on a real server."""
    from protolink_bus.testing import MeshTester

    async with MeshTester(nats_mesh_url) as tester:
        yield tester
