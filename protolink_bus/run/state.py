"""`run.state`: values that outlive a step, read and written as journaled steps.

No write spans a store and a journal. So each write leaves a mark beside the value, in the same compare-and-set. A
resume that finds its own mark knows that the write happened, whoever has written since. Later writes drop the marks of
steps that their journals have recorded, and a listing drops the deleted keys that have no other marks.
"""

import asyncio
import inspect
import random
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec

from protolink_bus.concurrency import for_each
from protolink_bus.data.events import RunEvent
from protolink_bus.data.values import encode, to_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import ConflictError, UsageError
from protolink_bus.memory.conversations import state_prefix
from protolink_bus.memory.home import Folder, Stamped, load
from protolink_bus.memory.places import place_of
from protolink_bus.mesh.history import RESULTS
from protolink_bus.run import unawaited
from protolink_bus.run.task import RunningTask
from protolink_bus.storage import Storage
from protolink_bus.storage.jetstream import JetStreamStorage

MAX_KEY_BYTES = 512
_MARKS_TOLERATED = 8
"""Dropping another task's mark takes a look at its journal, so it is done for several at once."""
_DELETED_FOR = 30 * 86400
"""How long a deleted key keeps its marks, at most."""
_RESERVED_FOR = 60

InPlace = Callable[[Callable[[], Any]], Any]
"""Calls a function inside the step that the run belongs to."""


class _Mark(msgspec.Struct, frozen=True, array_like=True):
    id: str
    task_id: str
    agent: str
    step: str
    proposal: int
    """Names the event in that task's journal which holds the value that was written."""
    seq: int
    """That journal had no result for the step up to here."""


class Write(NamedTuple):
    """One that an earlier task has made, and that its retry takes over."""

    store: str
    key: str
    value: Any
    order: str
    """Sorts by when it was made."""


class _Cell(Stamped):
    value: Any = msgspec.UNSET
    marks: list[_Mark] = msgspec.field(default_factory=list)
    taken_over: str | msgspec.UnsetType = msgspec.UNSET
    """The order of the `Write` that this is."""


class State:
    """The type of `run.state`: four key-value stores, which differ in who shares them."""

    def __init__(self, task: RunningTask, in_place: InPlace) -> None:
        self._task, self._in_place = task, in_place

    @cached_property
    def conversation(self) -> "Store":
        """Shared by this agent's tasks in this conversation. With no conversation, private to this task."""
        task = self._task
        storage, session = place_of(task.served.home, task.context) or (self._of_task(), None)
        return Store(task, self._in_place, "conversation", Folder(storage, state_prefix(session or "")), session)

    @cached_property
    def tools(self) -> "Store":
        """Shared by all of this agent's tasks, and kept until deleted."""
        return Store(self._task, self._in_place, "tools", Folder(self._task.served.home.storage, "state/tools/"), "")

    @cached_property
    def task(self) -> "Store":
        """Shared by this task's handler and tools."""
        return Store(self._task, self._in_place, "task", Folder(self._of_task(), "state/task/"), None)

    @cached_property
    def flow(self) -> "Store":
        """Shared by every task of this tree, on any agent."""
        history = self._task.history
        storage = JetStreamStorage.of_tree(self._task.mesh, history.task_id)
        return Store(self._task, self._in_place, "flow", storage, history.lineage[0])

    async def take_over(self, write: Write) -> None:
        """The other stores outlive a task, and have it already."""
        is_remembered = place_of(self._task.served.home, self._task.context) is not None
        if write.store in ("task", "flow") or (write.store == "conversation" and not is_remembered):
            await self._task.served.home.with_retry(partial(getattr(self, write.store)._take_over, write))

    def _of_task(self) -> Storage:
        history = self._task.history
        return JetStreamStorage.of_task(self._task.mesh, history.task_id, history.agent)


class Store:
    """One of the stores of `run.state`: JSON values under text keys.

    Await each method in async code. In a sync tool or step, just call it.
    """

    def __init__(
        self, task: RunningTask, in_place: InPlace, name: str, storage: Storage, shared_by: str | None
    ) -> None:
        self._task, self._in_place, self._name, self._storage = task, in_place, name, storage
        self._shared_by = task.history.task_id if shared_by is None else shared_by

    def get(self, key: str, default: Any = None) -> Any:
        """Return the key's value as plain JSON, or else `default`."""

        async def read(step: OpenStep) -> list[Any]:
            cell, _ = await self._read(key)
            return [] if cell.value is msgspec.UNSET else [cell.value]

        async def get() -> Any:
            found = await self._step("get", key, None, read)
            return found[0] if found else default

        return self._either_way(get())

    def keys(self, prefix: str = "") -> Any:
        """List the keys that start with `prefix`."""

        async def read(step: OpenStep) -> list[str]:
            keys = await self._storage.keys(prefix)
            cells = dict(zip(keys, await for_each(self._read, keys), strict=True))
            deleted = {key: found for key, found in cells.items() if found[0].value is msgspec.UNSET}
            await self._forget(deleted)
            return [key for key in keys if key not in deleted]

        return self._either_way(self._step("keys", prefix, None, read))

    def set(self, key: str, value: Any, *, ttl: float | None = None) -> Any:
        """Store a value. `ttl` is its lifetime in seconds."""
        stored = to_json(value, f"The value of {key!r}")
        # The step goes by the value as given: as JSON, a set has another order in each process.
        return self._change("set", key, value, partial(self._write, key, lambda _: stored, ttl, False))

    def delete(self, key: str) -> Any:
        """Remove the key, if it is there."""
        write = partial(self._write, key, lambda _: msgspec.UNSET, self._storage.ttl or _DELETED_FOR, False)
        return self._change("delete", key, None, write)

    def update(self, key: str, change: Callable[[Any], Any], default: Any = None, *, ttl: float | None = None) -> Any:
        """Replace the value, or else `default`, with `change(value)` in one atomic step, and give the new value.

        `change` is called again if somebody else writes first, so it must have no other effect.
        """
        if not callable(change) or inspect.iscoroutinefunction(change):
            raise UsageError("update takes a key and a plain function: update('visits', lambda n: n + 1, default=0).")

        def changed(value: Any) -> Any:
            start = to_json(default, "The default") if value is msgspec.UNSET else value
            return to_json(change(start), f"The new value of {key!r}")

        return self._change("update", key, None, partial(self._write, key, changed, ttl, True))

    def _change(self, verb: str, key: str, value: Any, write: Callable[[OpenStep], Awaitable[Any]]) -> Any:
        work = self._step(verb, key, value, write)
        if asyncio._get_running_loop() is self._task.served.environment.loop:
            unawaited.watch(self._task, work, f"run.state.{self._name}.{verb}({repr(key)[:80]})")
        return self._either_way(work)

    def _either_way(self, work: Coroutine[Any, Any, Any]) -> Any:
        ours, running = self._task.served.environment.loop, asyncio._get_running_loop()
        if running is ours:
            return work
        done = self._in_place(partial(asyncio.run_coroutine_threadsafe, work, ours))
        return done.result() if running is None else asyncio.wrap_future(done)

    async def _step(self, verb: str, key: str, value: Any, work: Callable[[OpenStep], Awaitable[Any]]) -> Any:
        if not isinstance(key, str) or len(key.encode(errors="replace")) > MAX_KEY_BYTES:
            raise UsageError(f"A state key is text of up to {MAX_KEY_BYTES} bytes, not {repr(key)[:80]}.")
        steps, home, name = self._task.steps, self._task.served.home, f"state.{self._name}.{verb} {key}"
        step = steps.ask(name, name, value)
        step.finish = "never" if verb in ("get", "keys") else "briefly"
        return await steps.run(step, lambda step: home.with_retry(partial(work, step)), "step.completed")

    async def _read(self, key: str) -> tuple[_Cell, int]:
        cell, revision = await load(self._storage, key, _Cell)
        return cell or _Cell(), revision

    async def _write(
        self, key: str, change: Callable[[Any], Any], ttl: float | None, tell: bool, step: OpenStep
    ) -> Any:
        task, history = self._task, self._task.history
        id, pause = task.idempotency_key(step.key), 0.002
        recorded: dict[_Mark, bool] = {}
        async with task.served.home.lock(self._name, self._shared_by, key):
            while True:
                cell, revision = await self._read(key)
                if ours := next((mark for mark in cell.marks if mark.id == id), None):
                    return history.steps[f"{step.key}/{ours.proposal}"].payload["result"] if tell else None
                value = change(cell.value)
                if value is msgspec.UNSET and cell.value is value:
                    return None
                if not revision:
                    # A key can be absent twice, but has no revision twice: a worker that freezes below writes nothing.
                    try:
                        revision = await self._storage.put(key, encode(cell), expected=0, ttl=_RESERVED_FOR)
                    except ConflictError:
                        continue
                task.steps.check_open()
                task.journal.emit_notes()  # so that the next event is ours
                mark = _Mark(id, history.task_id, history.agent, step.key, history.sequence + 1, history.seq)
                if value is not msgspec.UNSET:
                    proposal = {"result": value, "instant": True}
                    task.steps.emit(step, "step.recorded", proposal, f"{step.key}/{mark.proposal}")
                marks = await self._needed(cell.marks, recorded)
                # Between the read and the write: if the task is still ours, no successor had written before that read.
                await task.journal.stored()
                task.steps.check_open()
                try:
                    await self._storage.put(key, encode(_Cell(value, [*marks, mark])), expected=revision, ttl=ttl)
                except ConflictError:
                    await asyncio.sleep(random.uniform(0, pause))
                    pause = min(2 * pause, 0.2)
                else:
                    return value if tell else None

    async def _take_over(self, write: Write) -> None:
        """Reused steps come in any order, and the newest write must stay."""
        while True:
            cell, revision = await self._read(write.key)
            if cell.marks or (cell.taken_over or "") >= write.order:
                return
            with suppress(ConflictError):
                await self._storage.put(write.key, encode(_Cell(write.value, [], write.order)), expected=revision)
                return

    async def _forget(self, deleted: Mapping[str, tuple[_Cell, int]]) -> None:
        """Or else each listing would read every key that was ever deleted. Only expiry can remove at a revision."""

        async def expire(key: str) -> None:
            with suppress(ConflictError):
                await self._storage.put(key, encode(_Cell()), expected=deleted[key][1], ttl=0.001)

        needed = set(await self._needed([mark for cell, _ in deleted.values() for mark in cell.marks], {}))
        if done := [key for key, (cell, _) in deleted.items() if cell.marks and needed.isdisjoint(cell.marks)]:
            await self._task.journal.stored()  # our own results count only once they are stored
            await for_each(expire, done)

    async def _needed(self, marks: list[_Mark], recorded: dict[_Mark, bool]) -> list[_Mark]:
        """The marks of steps that may be run again. `recorded` keeps what was found out, for the next attempt."""
        own, mesh = self._task.history, self._task.mesh

        async def is_recorded(mark: _Mark) -> bool:
            head = await mesh.journals.head(mark.task_id, mark.agent)
            if head is None or head.state.ended:
                return True
            async for _, entry in mesh.journals.entries(mesh.subjects.journal(mark.task_id, mark.agent), mark.seq):
                if any(_is_result(event, mark) for event in entry.events):
                    return True
            return False

        recorded |= {mark: _is_result(own.steps.get(mark.step), mark) for mark in marks if mark.task_id == own.task_id}
        if len(unknown := [mark for mark in marks if mark not in recorded]) >= _MARKS_TOLERATED:
            recorded |= zip(unknown, await for_each(is_recorded, unknown), strict=True)
        return [mark for mark in marks if not recorded.get(mark)]


def _is_result(event: RunEvent | None, mark: _Mark) -> bool:
    return event is not None and event.step == mark.step and event.type in RESULTS
