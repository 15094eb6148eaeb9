"""The progress of a flow's maps."""

from dataclasses import dataclass
from typing import Self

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

    @classmethod
    def of(cls, event: RunEvent) -> Self:
        """From a `workflow.progress`."""
        counts = (event.payload[name] for name in ("done", "failed", "total"))
        return cls(event.task_id, event.agent_name, tuple(event.payload["path"]), *counts)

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
        where = f"{' / '.join(self.path)}: " if self.path else ""
        failed = f", {self.failed:,} failed" if self.failed else ""
        return f"{where}{self.done:,} of {self.total:,} done{failed}"

    def bar(self) -> Text:
        filled = _BAR_WIDTH * (self.done + self.failed) // max(self.total, 1)
        red = max(_BAR_WIDTH * self.failed // self.total, 1) if self.failed else 0
        green = max(filled - red, 0)
        return styled(("█" * green, "green"), ("█" * red, "red"), ("░" * (_BAR_WIDTH - green - red), "dim"))
