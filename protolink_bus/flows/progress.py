"""How far a map has come."""

from protolink_bus.flows.visit import Visit


class Progress:
    """Emits `workflow.progress` at the start, and as each item ends. A resume counts the recorded items again."""

    def __init__(self, visit: Visit, total: int) -> None:
        self._visit, self._total = visit, total
        self._done = self._failed = 0
        self._report()

    def item_done(self) -> None:
        self._done += 1
        self._report()

    def item_failed(self) -> None:
        self._failed += 1
        self._report()

    def _report(self) -> None:
        payload = {"path": list(self._visit.path), "done": self._done, "failed": self._failed, "total": self._total}
        # The counts are its identity. So a resume repeats none, and a retry takes over none that is no longer true.
        self._visit.run._emit("workflow.progress", payload, lambda: payload)
