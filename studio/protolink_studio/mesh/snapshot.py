"""A mesh as one JSON value, for the static file."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from typing import Any

import msgspec

from protolink_bus import AgentClient
from protolink_bus.errors import NotFoundError

from .connection import describe
from .metrics import GROUPS, WINDOWS
from .reader import Reader, read_run, read_runs

MAX_RUN_BYTES = 20 * 2**20
"""For the events of all runs together. A run that does not fit is listed, but cannot be opened."""


async def take_snapshot(client: AgentClient) -> Any:
    """The registry, the inbox, the charts, and the newest page of runs with their events."""
    reader, room = Reader(client), MAX_RUN_BYTES
    page, trees = await read_runs(client), {}
    for row in page["runs"]:
        with suppress(NotFoundError):  # it has just expired
            run = await read_run(client, row.id)
            if (size := len(msgspec.json.encode(run))) <= room:
                trees[row.id], room = run, room - size
    snapshot = {
        "taken_at": datetime.now(UTC),
        "status": describe(client.settings),
        "agents": await reader.agents(),
        "inbox": await reader.inbox(),
        "runs": page["runs"],
        "trees": trees,
        "telemetry": {
            f"{window} {by}": await reader.telemetry(window, by, None, None) for window, by in product(WINDOWS, GROUPS)
        },
    }
    return msgspec.json.decode(msgspec.json.encode(snapshot))
