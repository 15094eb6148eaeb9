"""Health, readiness and Prometheus endpoints. A worker that has none imports and counts nothing."""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from typing import NamedTuple, Self

from aiohttp import web

from protolink_bus.addresses import listening_socket, with_port
from protolink_bus.data.events import RunEvent
from protolink_bus.errors import BusError, PermissionDeniedError, UsageError
from protolink_bus.mesh.depth import queue_depth
from protolink_bus.mesh.history import tokens_of
from protolink_bus.worker.worker import Worker

__all__ = ["Health", "Sample", "metrics_response", "probe_routes"]

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 30, 120, math.inf)
_MAX_TIMED = 100_000
"""A call that is handed to another replica never ends here, so the oldest starts are forgotten."""
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_ENDINGS = ("completed", "failed", "canceled", "rejected")


class Sample(NamedTuple):
    """One value of a Prometheus metric. `suffix` is appended to the metric's name."""

    labels: Mapping[str, str]
    value: float
    suffix: str = ""


def metrics_response(prefix: str, families: Mapping[str, Iterable[Sample]]) -> web.Response:
    """Render metrics in Prometheus's text format. A family's key is its name and type: "tasks_total counter"."""
    lines = []
    for family, samples in families.items():
        lines.append(f"# TYPE {prefix}_{family}\n")
        for labels, value, suffix in samples:
            pairs = ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in labels.items())
            lines.append(f"{prefix}_{family.split()[0]}{suffix}{pairs and f'{{{pairs}}}'} {value}\n")
    return web.Response(text="".join(lines), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def probe_routes(ready: Callable[[], bool], alive: Callable[[], bool] = lambda: True) -> list[web.RouteDef]:
    """The routes `/healthz` and `/readyz`. Keep `alive` true in a NATS outage, since a restart would not help."""

    async def probe(request: web.Request) -> web.Response:
        fine = alive() if request.path == "/healthz" else ready()
        return web.Response(text="ok\n" if fine else "not ready\n", status=200 if fine else 503)

    return [web.get("/healthz", probe), web.get("/readyz", probe)]


class Health:
    """Serves a worker's `/healthz`, `/readyz` and `/metrics`. Enter it with `async with` before the worker starts."""

    address: str

    def __init__(self, worker: Worker, *, host: str = "127.0.0.1", port: int = 8081) -> None:
        self._worker, self._host, self._port = worker, host, port
        self._counts = _Counts(agent.name for agent in worker.agents)
        self._may_read_queues = True

    async def __aenter__(self) -> Self:
        if self._worker.ready:
            raise UsageError("Enter Health before its worker starts: `async with Health(worker), worker:`.")
        app = web.Application()
        probes = probe_routes(lambda: self._worker.ready, lambda: self._worker._failure is None)
        app.add_routes([*probes, web.get("/metrics", self._metrics)])
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(listening_socket("The health endpoints", self._host, self._port))
            await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.25)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
            self.address = f"http://{with_port(*listener.getsockname()[:2])}"
            self._worker.sinks.insert(0, self._counts)
            stack.callback(self._worker.sinks.remove, self._counts)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _metrics(self, _: web.Request) -> web.Response:
        worker, counts = self._worker, self._counts
        loads = [({"agent": each.agent}, each) for each in worker._load()]
        families = {
            "ready gauge": [Sample({}, int(worker.ready))],
            "info gauge": [Sample({**of, "replica": worker.id, "version": load.version}, 1) for of, load in loads],
            "free_slots gauge": [Sample(of, load.free_slots) for of, load in loads],
            "tasks_in_memory gauge": [Sample(of, load.tasks_in_memory) for of, load in loads],
            "abandoned_threads gauge": [Sample(of, load.abandoned_threads) for of, load in loads],
            "queue_depth gauge": await self._queue_depths(),
            "tasks_total counter": _samples(counts.tasks, "state"),
            "events_total counter": _samples(counts.events, "type"),
            "takeovers_total counter": _samples(counts.takeovers),
            "tokens_total counter": _samples(counts.tokens, "direction"),
            "call_seconds histogram": counts.histogram(),
        }
        return metrics_response("protolink_worker", families)

    async def _queue_depths(self) -> list[Sample]:
        """None if the bus does not tell, so that the other figures still come."""

        async def depth(agent: str) -> Sample:
            return Sample({"agent": agent}, await queue_depth(self._worker.mesh, agent))

        with suppress(TimeoutError, BusError):
            try:
                if self._worker.ready and self._may_read_queues:
                    async with asyncio.timeout(2):
                        return await asyncio.gather(*(depth(agent.name) for agent in self._worker.agents))
            except PermissionDeniedError:
                self._may_read_queues = False
        return []


class _Counts:
    """The sink that counts. Each key begins with the agent's name."""

    def __init__(self, agents: Iterable[str]) -> None:
        names = list(agents)  # Prometheus sees a first increase only if it has seen the zero
        self.tasks: Counter[tuple[str, ...]] = Counter({(name, state): 0 for name in names for state in _ENDINGS})
        self.takeovers: Counter[tuple[str, ...]] = Counter({(name,): 0 for name in names})
        self.events: Counter[tuple[str, ...]] = Counter()
        self.tokens: Counter[tuple[str, ...]] = Counter()
        self._began: OrderedDict[tuple[str, str | None], tuple[str, datetime]] = OrderedDict()
        self._within: Counter[tuple[str, str, float]] = Counter()
        self._seconds: dict[tuple[str, str], float] = {}

    async def emit(self, event: RunEvent) -> None:
        agent, type, payload, step = event.agent_name, event.type, event.payload, (event.task_id, event.step)
        if not event.sequence or "reused" in payload:
            return
        self.events[agent, type] += 1
        if event.final:
            self.tasks[agent, payload["state"]] += 1
        elif type == "task.resumed":
            self.takeovers[agent,] += payload["reason"] == "crash"
        elif type in ("action.started", "llm.call.started") and "child_id" not in payload:
            self._began[step] = payload.get("kind", "llm.call"), event.timestamp
            if len(self._began) > _MAX_TIMED:
                self._began.popitem(last=False)
        elif type.endswith((".completed", ".failed", ".canceled")) and (began := self._began.pop(step, None)):
            self._observe(agent, began[0], max((event.timestamp - began[1]).total_seconds(), 0))
        if type in ("llm.call.completed", "llm.call.failed", "action.canceled") and (used := tokens_of(event)):
            for direction in "input", "output":
                self.tokens[agent, direction] += used.get(f"{direction}_tokens", 0)

    def _observe(self, agent: str, kind: str, seconds: float) -> None:
        self._seconds[agent, kind] = self._seconds.get((agent, kind), 0) + seconds
        self._within[agent, kind, next(bound for bound in _BUCKETS if seconds <= bound)] += 1

    def histogram(self) -> list[Sample]:
        samples = []
        for (agent, kind), seconds in self._seconds.items():
            labels, count = {"agent": agent, "kind": kind}, 0
            for bound in _BUCKETS:
                count += self._within[agent, kind, bound]
                samples.append(Sample({**labels, "le": f"{bound:g}".replace("inf", "+Inf")}, count, "_bucket"))
            samples += [Sample(labels, seconds, "_sum"), Sample(labels, count, "_count")]
        return samples


def _samples(counts: Mapping[tuple[str, ...], int], *labels: str) -> list[Sample]:
    return [Sample(dict(zip(("agent", *labels), key, strict=True)), count) for key, count in counts.items()]
