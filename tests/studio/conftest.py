import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from protolink_studio.server import Generated, create_app, listen


def plain_script(blueprint):
    """A generator of the tests' own: its script prints the labels and one variable, then waits."""
    labels = [node.label for node in blueprint.nodes]
    source = f"import os, signal\nprint('up:', {labels!r}, os.environ.get('DOOR_KEY'))\nsignal.pause()\n"
    return Generated("project.py", source)


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


@pytest.fixture
async def serve():
    """Starts servers on free loopback ports, and gives each one's link."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(listen(create_app(**options), 0))
