"""A mesh as one JSON value, for the static file."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from typing import Any

import msgspec

from protolink_bus import AgentClient, RunEvent, Task
from protolink_bus.client.listing import title_of
from protolink_bus.errors import NotFoundError

from . import markdown
from .connection import describe
from .metrics import GROUPS, WINDOWS
from .reader import Reader, read_run, read_runs

MAX_RUN_BYTES = 20 * 2**20
"""For the events of all runs together. A run that does not fit is listed, but cannot be opened."""
MAX_MARKDOWN = 2 * 2**20
"""In characters, for all texts together. The longest are shown as they are."""


async def take_snapshot(client: AgentClient) -> Any:
    """The registry, the inbox, the charts, and the newest page of runs with their events."""
    reader, room = Reader(client), MAX_RUN_BYTES
    page, trees = await read_runs(client), {}
    for row in page["runs"]:
        with suppress(NotFoundError):  # it has just expired
            run = await read_run(client, row.id)
            if (size := len(msgspec.json.encode(run))) <= room:
                trees[row.id], room = run, room - size
    inbox = await reader.inbox()
    texts = {text for run in trees.values() for text in _prose(run)}
    texts |= {request.prompt for request in inbox["requests"] if request.kind == "question"}
    snapshot = {
        "taken_at": datetime.now(UTC),
        "status": describe(client.settings),
        "agents": await reader.agents(),
        "inbox": inbox,
        "runs": page["runs"],
        "has_older_runs": page["next"] is not None,
        "delegated": [row for run in trees.values() for row in _delegated(run["events"])],
        "markdown": await asyncio.to_thread(_parsed, texts),
        "trees": trees,
        "telemetry": {
            f"{window} {by}": await reader.telemetry(window, by, None, None) for window, by in product(WINDOWS, GROUPS)
        },
    }
    return msgspec.json.decode(msgspec.json.encode(snapshot))


def _delegated(events: list[RunEvent]) -> list[dict[str, Any]]:
    """A row for each task that the run has started."""
    rows: dict[str, dict[str, Any]] = {}
    for event in events:
        if event.type != "task.status" or event.task_id == event.root_id:
            continue
        if submission := event.payload.get("submission"):
            row = {"id": event.task_id, "agent": event.agent_name, "created_at": event.timestamp}
            task = msgspec.convert(submission["task"], Task)
            rows[event.task_id] = row | {
                "title": title_of(task),
                "context": {"tenant": task.context and task.context.tenant},
            }
        rows[event.task_id] |= {"state": event.payload["state"], "updated_at": event.timestamp}
    return list(rows.values())


def _prose(run: dict[str, Any]) -> Iterator[str]:
    """The texts that a run's page draws as Markdown: prompts, artifacts, models' replies and questions."""
    holders = list(run["task"].get("messages", []))
    for event in run["events"]:
        payload = event.payload
        if event.type == "task.artifact":
            holders.append(payload["artifact"])
        elif event.type == "action.requested" and payload["kind"] == "agent.call":
            holders.append(payload["payload"])
        elif event.type == "llm.call.completed":
            yield payload["result"]["message"].get("content", "")
        elif event.type == "question.asked":
            yield payload["request"]["prompt"]
    contents = (part.get("content") for each in holders for part in each.get("parts", []) if part["type"] != "file")
    yield from (content for content in contents if isinstance(content, str))


def _parsed(texts: set[str]) -> list[tuple[str, Any]]:
    found, room = [], MAX_MARKDOWN
    for text in sorted(texts, key=len):
        if (room := room - len(text)) >= 0:
            found.append((text, markdown.parse(text)))
    return found
