"""The progress of a flow's maps."""

from collections import Counter
from dataclasses import dataclass

from rich.text import Text

from protolink_bus import RunEvent
from protolink_cli.terminal.output import styled

_BAR_WIDTH = 24


@dataclass(frozen=True)
class Batch:
    task_id: str
    agent: str
    path: tuple[str, ...]
    done: int
    failed: int
    total: int
    number: int
    """From 1, among the maps that have run at this path: those of one name, or one in a loop or a retry."""

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        return self.task_id, self.path

    @property
    def is_finished(self) -> bool:
        return self.done + self.failed >= self.total

    @property
    def has_reached_a_tenth(self) -> bool:
        """Whether the last item took it past another tenth of its list."""
        ended = self.done + self.failed
        return ended > 0 and 10 * ended // self.total > 10 * (ended - 1) // self.total

    def __str__(self) -> str:
        again = f" #{self.number}" if self.number > 1 else ""
        where = f"{' / '.join(self.path)}{again}: " if self.path else ""
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{where}{self.done:,} of {self.total:,} done{failed}"

    def bar(self) -> Text:
        filled = _BAR_WIDTH * (self.done + self.failed) // max(self.total, 1)
        red = max(_BAR_WIDTH * self.failed // self.total, 1) if self.failed else 0
        green = max(filled - red, 0)
        return styled(("█" * green, "green"), ("█" * red, "red"), ("░" * (_BAR_WIDTH - green - red), "dim"))


class Batches:
    """Tells a tree's maps apart. Those at one path run one after another, and each begins by reporting nothing done."""

    def __init__(self) -> None:
        self._begun: Counter[tuple[str, tuple[str, ...]]] = Counter()

    def read(self, event: RunEvent) -> Batch:
        """Give it each `workflow.progress`, in order."""
        path, done, failed, total = (event.payload[name] for name in ("path", "done", "failed", "total"))
        key = event.task_id, tuple(path)
        if not (done or failed):
            self._begun[key] += 1
        return Batch(event.task_id, event.agent_name, tuple(path), done, failed, total, self._begun[key])

    def is_over(self, batch: Batch) -> bool:
        """One that was cut short is over too, once the next has begun."""
        return batch.is_finished or batch.number < self._begun[batch.key]
