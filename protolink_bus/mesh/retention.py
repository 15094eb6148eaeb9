"""Expires a tree whole, once all its tasks have ended and no named consumer still needs its events."""

import asyncio
import math
from collections.abc import Collection

from protolink_bus.bus import Stored
from protolink_bus.bus.base import EVERYTHING
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import parse_cursor
from protolink_bus.mesh.journals import locate
from protolink_bus.mesh.subjects import SIGNALS, token


class Retention:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._seq = 0
        self._agents: tuple[Collection[str] | None, Collection[str]] = (None, ())
        self._ended: set[str] = set()
        """Roots that ended long enough ago, but must wait for a descendant or a consumer."""
        mesh.bus.on_reconnect.add(self._doubt)
        self._is_in_doubt = False

    def _doubt(self) -> None:
        self._is_in_doubt = True

    async def sweep(self, others: Collection[str] | None, ours: Collection[str]) -> None:
        """Expire what is due among the trees of our agents and, given all the `others`, of those that were removed."""
        if (others, ours) != self._agents or self._is_in_doubt:
            self._agents, self._seq, self._ended, self._is_in_doubt = (others, ours), 0, set(), False
        mesh, cutoff = self._mesh, await self._mesh.registry.now() - self._mesh.settings.retention
        unread = min((parse_cursor(each)[0] for each in (await mesh.cursors.all()).values()), default=math.inf)
        for root in list(self._ended):
            await self._expire(root, cutoff, unread)
        # With a filter for roots, the server would count all that match it for each page.
        while page := await mesh.bus.read(mesh.subjects.journal_stream, EVERYTHING, self._seq):
            due = [each for each in page if each.time < cutoff and each.seq < unread]
            roots = [ended for message in due if (ended := await self._note(message))]
            await asyncio.gather(*(self._expire(root, cutoff, unread) for root in roots))
            self._seq = due[-1].seq if due else self._seq
            if len(due) < len(page):
                return

    async def _note(self, message: Stored) -> str | None:
        root, agent = locate(message.subject)
        others, ours = self._agents
        tended = "~" not in root and (agent in ours or (others is not None and agent not in others))
        if tended and (entry := await self._mesh.journals.decode(message)) and entry.state.ended:
            self._ended.add(root)
            return root
        return None

    async def _expire(self, root: str, cutoff: float, unread: float) -> None:
        mesh, subjects = self._mesh, self._mesh.subjects
        seqs, ended = [], {}
        async for message, entry in mesh.journals.tree_entries(root):
            if message.time >= cutoff or message.seq >= unread:
                return
            seqs.append((locate(message.subject)[0] == root, message.seq))
            if entry.replica:
                ended[message.subject] = entry.state.ended
        queued = f"{subjects.prefix}.tasks.*.{{}}.*.{token(root)}.*"
        if not all(ended.values()):
            return
        async for message in mesh.bus.scan(subjects.tasks_stream, queued.format("submit")):
            if not message.subject.split(".")[-5].endswith(SIGNALS):  # a delayed one stays after its task is canceled
                return
        await mesh.bus.clear(subjects.tasks_stream, queued.format("*"))
        for family, rest in (("ledger", ""), ("cancel", ".*"), ("inbox", ".*.*"), ("ids", "")):
            await mesh.bus.clear(subjects.records_stream, subjects.tree(family, root) + rest)
        await mesh.bus.clear(subjects.storage_stream, f"{subjects.storage}.trees.{token(root)}.>")
        # The root's last entry goes last, so that a sweep which is cut short is taken up again.
        *others, last = [seq for _, seq in sorted(seqs)] or [0]
        for seq in others:
            await mesh.bus.delete(subjects.journal_stream, seq)
        await mesh.objects.clear(token(root))
        if last:
            await mesh.bus.delete(subjects.journal_stream, last)
        self._ended.discard(root)
