"""Checks of the work: queues, tasks and named consumers. They cost no more as ended tasks pile up."""

import asyncio
import time
from collections import Counter, defaultdict
from datetime import timedelta

from protolink_bus.bus import Stored
from protolink_bus.doctor.finding import Finding
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import parse_cursor
from protolink_bus.mesh.subjects import LANES, SIGNALS, agent_and_lane

MAX_TASKS = 5000


async def queues(mesh: Mesh) -> list[Finding]:
    cards, family = await mesh.registry.cards(), f"{mesh.subjects.prefix}.tasks."
    subjects = await mesh.bus.subjects(mesh.subjects.tasks_stream, f"{family}>")
    waiting = Counter(agent_and_lane(each.removeprefix(family).partition(".")[0])[0] for each in subjects)
    found = []
    for name in sorted({*cards, *waiting}):
        if (card := cards.get(name)) and card.replicas and await _is_unread(mesh, name):
            said = f"{name!r} has replicas that say they are up, but none reads its queue. See their logs."
            found.append(Finding("queues", "problem", said, card.replicas))
        elif card and card.outdated_replicas:
            said = f"{name!r} has replicas that serve another card than the newest. Is a roll-out unfinished?"
            found.append(Finding("queues", "warning", said, card.outdated_replicas))
        elif not (card and card.replicas) and (await mesh.queues.backlog(name, SIGNALS)).pulls:
            said = f"A worker reads the queue of {name!r}, and has stored no heartbeat. Is the store full?"
            found.append(Finding("queues", "problem", said))
        elif not (card and card.replicas) and waiting[name]:
            said = f"No worker is up for {name!r}. Tasks and signals in its queue: {waiting[name]:,}."
            found.append(Finding("queues", "problem", said))
        elif not (card and card.replicas):
            found.append(Finding("queues", "warning", f"No worker is up for {name!r}. Its queue is empty."))
    return found or [Finding("queues", "ok", f"Agents: {len(cards):,}, each with a worker and one card.")]


async def _is_unread(mesh: Mesh, agent: str) -> bool:
    """A worker that hears its queues has tasks or asks for some. It is between two requests only for a moment."""
    for pause in 0, 0.1, 0.5:
        await asyncio.sleep(pause)
        for lane in LANES:
            backlog = await mesh.queues.backlog(agent, lane)
            if backlog.pulls or backlog.taken or mesh.registry.held(agent):
                return False
    return True


async def tasks(mesh: Mesh, stuck_after: float) -> list[Finding]:
    """A task that runs, is blocked or has not begun has a message in its queue. One that rests has none."""
    cutoff, long = time.time() - stuck_after, f"over {timedelta(seconds=round(stuck_after))}"
    troubles: dict[tuple[bool, str], dict[str, None]] = defaultdict(dict)

    async def examine(stored: Stored) -> None:
        message = await mesh.queues.read(stored)
        if not message or ((due := getattr(message.body, "due", None)) and due.timestamp() > time.time()):
            return
        history = await mesh.journals.status(message.task_id, message.agent)
        if not history or not history.events:
            if message.time < cutoff:
                troubles[False, f"Queued for {long}, and not begun by {message.agent!r}."][message.task_id] = None
        elif history.blocked:
            troubles[True, f"Blocked in {message.agent!r}: {history.blocked}"][message.task_id] = None
        elif history.holder and history.updated_at.timestamp() < cutoff:
            troubles[False, f"At work in {message.agent!r} with no event for {long}."][message.task_id] = None

    seen, after = 0, 0
    while page := await mesh.bus.read(mesh.subjects.tasks_stream, f"{mesh.subjects.prefix}.tasks.>", after, 100):
        if seen >= MAX_TASKS:
            break
        await asyncio.gather(*map(examine, page))
        seen, after = seen + len(page), page[-1].seq
    for request in (requests := await mesh.inbox.requests(None)):
        if request.kind == "outcome":
            troubles[False, "An action was cut short, and waits for `task settle`."][request.task_id] = None
    found = [
        Finding("tasks", "problem" if grave else "warning", said, list(ids)) for (grave, said), ids in troubles.items()
    ]
    if page:
        return [*found, Finding("tasks", "unknown", f"Only the oldest {seen:,} messages of the queues were examined.")]
    return found or [
        Finding(
            "tasks", "ok", f"None in the queues is stuck or blocked. Requests open for a person: {len(requests):,}."
        )
    ]


async def consumers(mesh: Mesh) -> list[Finding]:
    found, retention, cursors = [], mesh.settings.retention, await mesh.cursors.all()
    for name, cursor in cursors.items():
        journals = f"{mesh.subjects.prefix}.journal.>"
        unread = await mesh.bus.read(mesh.subjects.journal_stream, journals, parse_cursor(cursor)[0], 1)
        if unread and retention and (behind := time.time() - unread[0].time) > retention:
            said = (
                f"{name!r} is {timedelta(seconds=round(behind))} behind, and holds back expiry if the workers' "
                f"retention is {timedelta(seconds=round(retention))}. Run it, or call client.remove_consumer."
            )
            found.append(Finding("consumers", "warning", said))
    return found or [Finding("consumers", "ok", f"Named consumers: {len(cursors):,}. None holds back expiry.")]
