"""The list of runs: a page at a time, at a cost that does not grow with the store."""

import re
from heapq import merge
from typing import Any, NamedTuple

from protolink_bus import AgentClient, TaskSummary
from protolink_bus.errors import UsageError
from protolink_bus.telemetry import RunStore

_QUEUE, _JOURNAL = "q", "j"
"""The letters with which a client's cursors begin. It lists all that are queued before any that has begun."""


class _Seen(NamedTuple):
    row: TaskSummary
    is_match: bool


async def read_page(
    tasks: AgentClient | RunStore, size: int, reach: int, before: str | None = None, **filters: Any
) -> dict[str, Any]:
    """A page, and the `before` of the next if there is one. `searched_to` says how far back an unfilled one got."""
    if isinstance(tasks, RunStore):
        rows = await tasks.list_tasks(limit=size + 1, before=before, **filters)
        return {"runs": rows[:size], "next": rows[size - 1].cursor if len(rows) > size else None, "searched_to": None}

    # The queue is read first, so that a task which leaves it meanwhile is met twice, and not missed.
    sources = {
        source: await _look(tasks, source, place, size + 1, reach + 1, filters)
        for source, place in _places(before).items()
    }
    places = {source: int(seen[0].row.cursor[1:]) + 1 if seen else 1 for source, seen in sources.items()}
    matches: list[TaskSummary] = []
    following = searched_to = reached = None
    for count, (row, is_match) in enumerate(merge(*sources.values(), key=lambda e: e.row.created_at, reverse=True)):
        if count == reach or (is_match and len(matches) == size):
            following = "".join(f"{source}{place}" for source, place in places.items())
            searched_to = reached if len(matches) < size else None
            break
        places[row.cursor[0]], reached = int(row.cursor[1:]), row.created_at
        if is_match:
            matches.append(row)
    runs: dict[str, TaskSummary] = {}
    for row in matches:
        runs.setdefault(row.id, row)
    return {"runs": list(runs.values()), "next": following, "searched_to": searched_to}


def _places(before: str | None) -> dict[str, int]:
    """Where to go on in each source: 0 is its newest task, and 1 is past its oldest. A row's own cursor will do."""
    if not (found := re.fullmatch(r"(?:q(\d{1,18}))?(?:j(\d{1,18}))?", before or "q0")):
        raise UsageError(f"{str(before)[:40]!r} is no cursor. Take one from a task list.")
    return {_QUEUE: int(found[1] or 1), _JOURNAL: int(found[2] or 0)}


async def _look(
    client: AgentClient, source: str, place: int, limit: int, reach: int, filters: dict[str, Any]
) -> list[_Seen]:
    """One source's tasks, newest first, up to `limit` matches or `reach` in all."""
    seen: list[TaskSummary] = []

    def is_too_far(row: TaskSummary) -> bool:
        if len(seen) == reach or not row.cursor.startswith(source):
            return True
        seen.append(row)
        return False

    if place == 1:
        return []
    found = await client.list_tasks(limit=limit, before=f"{source}{place}", stop=is_too_far, **filters)
    matches = {row.cursor: row for row in found}
    return [_Seen(matches.get(row.cursor, row), row.cursor in matches) for row in seen]
