"""Reads only part of a long journal. Each of its entries has a `Summary`, which says where the rest that matters is."""

from collections.abc import Awaitable, Callable

from protolink_bus.bus import Stored
from protolink_bus.data.wire import JournalEntry
from protolink_bus.mesh.history import ARTIFACTS, History

Read = tuple[Stored, JournalEntry]


async def artifact_entries(head: Read, get: Callable[[int], Awaitable[Read | None]]) -> tuple[list[Read], int]:
    """The entries before the head that hold artifacts, oldest first, and the sequence up to which there may be more."""
    message, entry = head
    found: list[Read] = []
    while entry.summary and entry.summary.artifacts:
        earlier = await get(entry.summary.artifacts) if entry.summary.artifacts < message.seq else None
        if earlier is None or earlier[0].subject != message.subject:
            return found[::-1], message.seq
        message, entry = earlier
        found.append(earlier)
    return found[::-1], 0 if entry.summary else message.seq


def add_outline(history: History, message: Stored, entry: JournalEntry) -> None:
    """Take in only the submission and the artifacts."""
    events = [each for each in entry.events if each.sequence == 1 or each.type in ARTIFACTS]
    history.add(message, JournalEntry(entry.state, events, entry.replica))
