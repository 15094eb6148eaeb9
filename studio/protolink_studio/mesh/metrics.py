"""Throughput, latency, failures and tokens: a fold over stored events, so a reload or a restart changes nothing."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from protolink_bus import RunEvent
from protolink_bus.errors import UsageError

WINDOWS = {"15m": (15, 60), "1h": (60, 60), "24h": (1800, 48), "7d": (10800, 56)}
"""Each window's seconds a bucket, and its number of buckets."""
GROUPS = ("agent", "model", "tenant")
CHARTED = 5
"""The busiest names get a series each, and the rest share one."""
_CALL_ENDINGS = ("llm.call.completed", "llm.call.failed", "action.canceled")
_GROWTH = 1.02  # of the classes in which durations are counted, so that a percentile is within 1%


@dataclass(slots=True)
class Tally:
    count: int = 0
    failures: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    durations: Counter[int] = field(default_factory=Counter)
    cost: dict[str, float] = field(default_factory=dict)
    """By currency."""

    def charge(self, currency: str, amount: float) -> None:
        self.cost[currency] = self.cost.get(currency, 0) + amount

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for each in tallies:
            total.count += each.count
            total.failures += each.failures
            total.input_tokens += each.input_tokens
            total.output_tokens += each.output_tokens
            total.durations.update(each.durations)
            for currency, amount in each.cost.items():
                total.charge(currency, amount)
        return total

    def percentile(self, share: float) -> float | None:
        """In seconds, by nearest rank."""
        rank = math.ceil(self.durations.total() * share)
        for size, count in sorted(self.durations.items()):
            if (rank := rank - count) <= 0:
                return _GROWTH**size
        return None

    def figures(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("count", "failures", "input_tokens", "output_tokens", "cost")}
        return counts | {"p50": self.percentile(0.5), "p95": self.percentile(0.95)}


@dataclass(slots=True)
class _OpenTask:
    started: float
    names: list[tuple[str, str]]
    """What it counts for: its agent, and its tenant if it has one."""
    calls: dict[str | None, RunEvent] = field(default_factory=dict)
    """The start of each model call under way."""


def _names(first: RunEvent) -> list[tuple[str, str]]:
    context = first.payload.get("submission", {}).get("task", {}).get("context") or {}
    return [("agent", first.agent_name)] + ([("tenant", context["tenant"])] if context.get("tenant") else [])


def _cost(used: dict[str, Any], price: dict[str, Any]) -> float:
    """The cache's tokens are among the input tokens, and cost the same unless they have a price of their own."""
    tokens = {kind: used.get(f"{kind}_tokens", 0) for kind in ("input", "output", "cached", "cache_write")}
    tokens["input"] = max(tokens["input"] - tokens["cached"] - tokens["cache_write"], 0)
    return float(sum(count * price.get(kind, price["input"]) for kind, count in tokens.items()) / 1e6)


class Metrics:
    """An agent's or a tenant's unit is a task, and a model's a call. Each counts at the time when it ended."""

    def __init__(self) -> None:
        self.cursor: str | None = None
        self._oldest, self._ended_tasks = math.inf, 0
        self._open: dict[str, _OpenTask] = {}
        self._buckets: dict[str, dict[int, dict[tuple[str, str], Tally]]] = {window: {} for window in WINDOWS}

    def add(self, event: RunEvent) -> None:
        self.cursor, at = event.cursor, event.timestamp.timestamp()
        if (task := self._open.get(event.task_id)) is None:
            task = self._open[event.task_id] = _OpenTask(at, _names(event))
            self._oldest = min(self._oldest, at)
        if event.final:
            del self._open[event.task_id]
            self._ended_tasks += 1
            for by, name in task.names:
                self._ended(by, name, task.started, at, event.payload["state"] in ("failed", "rejected"))
        elif event.type == "llm.call.started" and event.payload.get("metrics", True):
            task.calls[event.step] = event
        elif event.type in _CALL_ENDINGS and (call := task.calls.pop(event.step, None)):
            self._call_ended(task, call, event)

    def _call_ended(self, task: _OpenTask, start: RunEvent, end: RunEvent) -> None:
        model, at = f"{start.payload['provider']}:{start.payload['model']}", end.timestamp.timestamp()
        self._ended("model", model, start.timestamp.timestamp(), at, end.type == "llm.call.failed")
        used, price = end.payload.get("result") or end.payload.get("usage", {}), start.payload.get("price")
        read, written = used.get("input_tokens", 0), used.get("output_tokens", 0)
        for tally in (each for by, name in [("model", model), *task.names] for each in self._tallies(by, name, at)):
            tally.input_tokens += read
            tally.output_tokens += written
            if price:
                tally.charge(price["currency"], _cost(used, price))

    def _ended(self, by: str, name: str, start: float, end: float, failed: bool) -> None:
        size = round(math.log(max(end - start, 1e-6), _GROWTH))
        for tally in self._tallies(by, name, end):
            tally.count += 1
            tally.failures += failed
            tally.durations[size] += 1

    def _tallies(self, by: str, name: str, at: float) -> list[Tally]:
        found = []
        for window, (width, _) in WINDOWS.items():
            buckets = self._buckets[window]
            if (index := int(at // width)) not in buckets:
                buckets[index] = defaultdict(Tally)
                if len(buckets) > 4 * WINDOWS[window][1]:  # with room for workers whose clocks run ahead
                    del buckets[min(buckets.keys() - {index})]
            found.append(buckets[index][by, name])
        return found

    def report(self, window: str, by: str, only: str | None, now: float) -> dict[str, Any]:
        """`rows` has every name of the window. The rest is of them all, or of the one that `only` names."""
        if window not in WINDOWS or by not in GROUPS:
            raise UsageError(f"`window` is one of {', '.join(WINDOWS)}, and `by` one of {', '.join(GROUPS)}.")
        width, length = WINDOWS[window]
        first = int(now // width) - length + 1
        named: dict[str, dict[int, Tally]] = defaultdict(dict)
        for place in range(length):
            for (group, name), tally in self._buckets[window].get(first + place, {}).items():
                if group == by:
                    named[name][place] = tally
        totals = {name: Tally.sum(tallies.values()) for name, tallies in named.items()}
        ranked = sorted(totals, key=lambda name: (-totals[name].count, name))
        shown = [name for name in ranked if only in (None, name)]

        def over_time(names: list[str]) -> list[dict[str, Any]]:
            sums = (Tally.sum(named[name][place] for name in names if place in named[name]) for place in range(length))
            return [tally.figures() for tally in sums]

        series: list[dict[str, Any]] = [{"name": name, "buckets": over_time([name])} for name in shown[:CHARTED]]
        if rest := shown[CHARTED:]:
            series.append({"name": None, "buckets": over_time(rest)})
        return {
            "start": first * width,
            "end": now,
            "bucket_seconds": width,
            "oldest": None if self._oldest == math.inf else self._oldest,
            "tasks_read": self._ended_tasks,
            "rows": [{"name": name, **totals[name].figures()} for name in ranked],
            "total": Tally.sum(totals[name] for name in shown).figures(),
            "buckets": over_time(shown),
            "series": series,
        }
