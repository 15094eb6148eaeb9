"""The journaled step, the one primitive: on a resume, a step that has finished gives its recorded result."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol

import msgspec

from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import now, short_hash
from protolink_bus.data.results import as_fields, from_fields
from protolink_bus.data.values import canonical
from protolink_bus.data.wire import Wake
from protolink_bus.engine import scope as scopes
from protolink_bus.engine.admission import Admission, State
from protolink_bus.engine.branches import Branch, BranchTask, OpenStep, Phase, follows_a_cancel, here, inside
from protolink_bus.engine.clock import Alarm, Kind
from protolink_bus.engine.keys import Keys
from protolink_bus.engine.mismatch import Mismatch, title
from protolink_bus.engine.replay import was_cancelled
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.script import UNSCHEDULED, VALUES, Recording, split
from protolink_bus.errors import CanceledError, DeniedError, OutcomeUnknownError
from protolink_bus.mesh.history import RESULTS, SUCCESSES

Work = Callable[[OpenStep], Awaitable[Any]]


class Owner(scopes.Owner, Protocol):
    """The execution, as its steps see it."""

    admission: Admission

    def review(self) -> None: ...
    def offer(self, step: OpenStep, result: dict[str, Any] | None) -> None: ...


class Earlier(Protocol):
    """The task that this one retries."""

    recording: Recording
    carry_over: Callable[[OpenStep], Awaitable[None]]
    """Does again what a step that is reused had done to its task."""

    def result(self, key: str) -> tuple[str, dict[str, Any]] | None: ...


def _base(identity: tuple[Any, ...], parent: OpenStep | None, label: str) -> str:
    base = short_hash(canonical((label, identity)))
    return f"{prefix}/{base}" if parent and (prefix := parent.prefix) else base


def _usage(step: OpenStep) -> dict[str, Any]:
    return {"usage": used} if step.usage and (used := step.usage()) else {}


async def _screened(step: OpenStep, type: str, payload: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A result that a retry reuses may be from before the step had a screen."""
    if step.screen and type in SUCCESSES and "screened" not in payload:
        recorded = await step.screen(from_fields(payload.pop("result"), payload.pop("typed", None)))
        payload |= {**as_fields(recorded), "screened": True}
    return type, payload


class Steps:
    def __init__(self, owner: Owner) -> None:
        self._owner, self._journal, self._records = owner, owner.journal, owner.journal.history.steps
        self._admission = owner.admission
        self._id: set[OpenStep] = set()
        self._recorded_scopes = owner.recording.scopes
        self.root = Scope.open(owner, "")
        if not self.root.is_used:
            self.root.use()
        self.earlier: Earlier | None = None
        self.working = 0
        """The steps in flight that do not wait."""
        self.in_flight: dict[str, OpenStep] = {}
        self.bodies: dict[str, Scope] = {}
        self.waits: dict[str, tuple[asyncio.Future[None], Alarm | None]] = {}
        self.in_transit: set[OpenStep] = set()
        """The steps that are about to come to a stored result, or to find that there is none."""
        self._signals: dict[str, Any] = {}
        self._strays: set[asyncio.Task[Any]] = set()
        """Tasks that a step's body has started, and that must not outlive the execution."""
        self._unstored: list[tuple[OpenStep, RunEvent]] = []
        """The newest results of effects, which an append may yet fail to store."""

    @property
    def scopes(self) -> list[Scope]:
        return [self.root, *self.bodies.values()]

    @property
    def effects(self) -> list[OpenStep]:
        return [step for step in self.in_flight.values() if step.is_effect]

    @property
    def is_calling_model(self) -> bool:
        records = (self._records.get(key) for key, step in self.in_flight.items() if step.begun)
        return any(each and each.type == "llm.call.started" for each in records)

    def open(self) -> list[OpenStep]:
        """The steps that the code has asked for, and has no result of."""
        asked = (branch.step for scope in self.scopes for branch in (scope.main, *scope.branches.values()))
        return [*self.in_flight.values(), *filter(None, asked)]

    def has_signal(self, keys: Container[str]) -> bool:
        """One that no step has taken in."""
        return any(key in keys for key in self._signals)

    def cancelled(self) -> set[OpenStep]:
        """The steps that have been cancelled, and have no record of it yet."""
        return {step for step in self._id if step.key in self.in_flight}

    def current(self) -> OpenStep | None:
        """The step that the running code is inside."""
        step, _ = inside.get()
        return step if step and step.of is self._id else None

    @property
    def is_in_handler(self) -> bool:
        branch = here.get()
        return branch is not None and branch.scope is self.root

    # Keys

    def ask(self, name: str, *identity: Any, key: str | None = None) -> OpenStep:
        """A step, keyed by what it is, whatever other steps came before it. The key is final once it runs."""
        (parent, label), branch = inside.get(), self._branch()
        if parent and parent.of is not self._id:
            parent = None
        step = OpenStep(name, parent, label, branch, asyncio.current_task(self.root.loop), self._id)
        if branch and branch.task is not step.task:  # a task that was made behind the loop's back
            step.branch = branch = None
        if branch and branch.refusal and not step.task.cancelling():
            raise branch.refusal
        step.key, step.place = (key, None) if key else self._key(identity, parent, label, branch)
        if branch is None:
            step.is_cleanup = parent is not None and parent.is_cleanup
        elif branch.scope.is_cleaning_up or branch.scope.is_sealed:
            step.is_cleanup = branch.scope.is_cleaning_up
            step.is_late = branch.scope.is_sealed and not (branch.is_unwinding or step.task.cancelling())
        return step

    def first_key(self, *identity: Any) -> str:
        """The key of the first such step in this place."""
        return _base(identity, self.current(), inside.get()[1])

    def _branch(self) -> Branch | None:
        """The branch that calls, which the task owns from here on."""
        branch = here.get()
        if branch and branch.scope.counting and branch.scope.owner is self._owner:
            branch.is_owned = True
            if not branch.scope.is_used:
                branch.scope.use()
            return branch
        if branch and branch.has_ended and self.current():
            raise asyncio.CancelledError
        if branch and self.current() and isinstance(branch.task, BranchTask) and branch.task.branch is branch:
            self._own(branch.task)  # it has outlived the step that started it
        return None

    def _key(
        self, identity: tuple[Any, ...], parent: OpenStep | None, label: str, branch: Branch | None
    ) -> tuple[str, str | None]:
        """The key, and what the step's first event must say of its branch."""
        if branch is None and (parent is None or parent.begun):  # or it could take the record of a scheduled step
            label += UNSCHEDULED
        base = _base(identity, parent, label)
        if branch is None:
            return self._unscheduled_keys.assign(base, None)[0], UNSCHEDULED
        keys: Keys = branch.scope.keys
        return keys.assign(base, branch.twin or branch)

    @cached_property
    def _unscheduled_keys(self) -> Keys:
        return Keys()

    def _claim(self, key: str, scope: Scope, name: str) -> None:
        if not scope.keys.claim(key):
            reason = f"This code asks for {name} too late: another was inserted before it, and took its record."
            self._owner.on_mismatch(Mismatch(reason))

    # Running

    async def run(
        self, step: OpenStep, work: Work, completed: str = "action.completed", failed: str = "action.failed"
    ) -> Any:
        """Give the step's recorded result or raise its recorded error, after doing its work if it has neither.

        `work` returns JSON values, so that a first run and a resume see the same.
        """
        branch, result, cause = step.branch, None, None
        scope: Scope | None = branch.scope if branch else None
        if step.task._must_cancel:  # its own code has just cancelled it
            await asyncio.sleep(0)
        if scope and scope.keys.recorded:
            self._claim(step.key, scope, title(step.name, step.question))
        if not self._admission.is_open:
            await self._refuse()
        if branch:
            branch.step = step
        try:
            if scope and scope.replay:
                result = await self._replay(step, scope)
            if result is None and step.key in self._records and self._records[step.key].type in RESULTS:
                result = self._records[step.key]
            if result is None:
                type, payload, cause = await self._perform(step, work, completed, failed)
                if scope and scope.counting and not (scope.ready or scope.due or step.task._must_cancel):
                    result = self._give(step, type, payload)
                    scope.ran = 1  # the code goes on in this callback, as it would in one of its own
                else:
                    result = await self._give_in_turn(step, type, payload)
                if not self._admission.is_open:
                    await self._refuse()
        finally:
            if step.cancel:
                self._id.discard(step)
            if branch:
                branch.step, (branch.twin or branch).last_step = None, step.key
        if result.type in SUCCESSES and "interrupted" not in result.payload:
            return from_fields(result.payload["result"], result.payload.get("typed"))
        if was_cancelled(result):
            raise asyncio.CancelledError(*([step.cancel.message] if step.cancel and step.cancel.message else []))
        raise msgspec.convert(result.payload["failure"], Failure).exception() from cause

    async def _replay(self, step: OpenStep, scope: Scope) -> RunEvent | None:
        assert scope.replay and scope.script
        script, step.phase, step.turn = scope.script, Phase.REPLAYING, scope.loop.create_future()
        scope.replay.add(step)
        if (result := await step.turn) is None:
            step.resumed = step.key in script.first and step.key not in script.canceled
            step.is_late &= not step.resumed
            step.phase = Phase.RESUMING if step.resumed else Phase.ACTIVE
        return result

    async def _perform(
        self, step: OpenStep, work: Work, completed: str, failed: str
    ) -> tuple[str, dict[str, Any], BaseException | None]:
        """Gives the type and the payload of the step's result, and the error if it has failed."""
        admission = self._admission
        self.in_flight[step.key] = step
        branch, position = here.set(None), inside.set((step, step.label))
        try:
            if step.resumed:
                self.in_transit.add(step)
            elif step.cancel_pending:
                self._raise_cancel(step)
            if not admission.admits(step):
                await self._hold(step)
            step.admitted = True
            self.working += 1
            if admission.is_catching_up:
                self.in_transit.add(step)
            if self.earlier and step.is_reusable and (reused := self.earlier.result(step.key)):
                await self.earlier.carry_over(step)
                return *(await _screened(step, *reused) if step.screen else reused), None
            payload = {"name": step.name, **as_fields(await work(step))}
            return completed, payload | {"screened": True} if step.screen else payload, None
        except BaseException as error:
            is_stopped = not admission.is_open and isinstance(error, asyncio.CancelledError)
            if is_stopped or isinstance(error, KeyboardInterrupt | GeneratorExit):
                self._finish(step)
                raise
            return *self._failure(step, error, failed), error
        finally:
            step.phase = Phase.DONE
            here.reset(branch)
            inside.reset(position)

    async def _give_in_turn(self, step: OpenStep, type: str, payload: dict[str, Any]) -> RunEvent:
        if step.task._must_cancel:  # a cancel that came as the work ended must not get past the record
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            step.cancel_pending = step.cancel is not None
        if not (self._admission.is_open or (step.is_effect and self._admission.state is State.CLOSING)):
            self._finish(step)
            await self._refuse()
        if step.branch is None:
            return self._give(step, type, payload)
        step.turn = asyncio.get_running_loop().create_future()
        step.branch.scope.arrive(partial(self._give, step, type, payload))
        if step.turn.done():  # the code goes on in this callback, as it would in one of its own
            step.branch.scope.ran += 1
        result = await step.turn
        assert result
        return result

    async def _hold(self, step: OpenStep) -> None:
        while not self._admission.admits(step):
            if self._admission.state is State.DRAINING:
                self._owner.review()
            await self._admission.changed()

    async def _refuse(self) -> NoReturn:
        """What a step gets once the execution is no longer open. While an effect finishes, it must not upset that."""
        is_closing = self._admission.state is State.CLOSING
        await (asyncio.get_running_loop().create_future() if is_closing else asyncio.sleep(0))
        raise asyncio.CancelledError

    def _failure(self, step: OpenStep, error: BaseException, failed: str) -> tuple[str, dict[str, Any]]:
        if isinstance(error, asyncio.CancelledError):
            if step.cancel or step.branch is None or not isinstance(step.task, BranchTask):
                never_began = {"never_began": True} if step.is_effect and not step.begun else {}
                return "action.canceled", {"name": step.name, **never_began}
        elif step.cancel and follows_a_cancel(error):  # its own clean-up has failed, which says nothing of its effect
            in_cleanup = {"in_cleanup": str(Failure.of(error))} if step.cancel.of_task else {}
            return "action.canceled", {"name": step.name, "failure": Failure.of(error), **in_cleanup}
        elif isinstance(error, CanceledError) and (step.cancel or step.is_cleanup):
            failed = "action.canceled"  # so an effect that has begun stays one that may have happened
        elif isinstance(error, DeniedError) and not step.begun:
            failed = "action.denied"
        return failed, {"name": step.name, "failure": Failure.of(error)}

    def _give(self, step: OpenStep, type: str, payload: dict[str, Any]) -> RunEvent:
        """Record a result in the moment when the code gets it, so that the journal has the code's order."""
        if step.branch and step.branch.scope.counting and (after := step.branch.scope.hand_over()) is not None:
            payload["after_callbacks"] = after
        # A step cannot keep its task's cancel from its caller, who would take its next steps as clean-up.
        is_interrupted = step.cancel_pending or (step.cancel and step.cancel.of_task)
        if is_interrupted and (type != "action.canceled" or "failure" in payload):
            payload["interrupted"] = True
        result = self.record(step, type, payload)
        if type == "action.canceled" and step.partial and step.cancel and step.cancel.of_task:
            self._keep_partial(step)
        self._finish(step)
        if step.turn and not step.turn.done():
            step.turn.set_result(result)
        return result

    def record(self, step: OpenStep, type: str, payload: dict[str, Any]) -> RunEvent:
        """Emit a step's result. A call's that cannot be stored is offered to whoever goes on."""
        event = self.emit(step, type, payload if type in SUCCESSES else payload | _usage(step))
        is_known = type != "action.canceled" or not step.begun
        if (step.is_effect and is_known) or (step.is_whole and type in SUCCESSES):
            if self._journal.failed:
                self._owner.offer(step, payload)
            elif self._unstored and self._unstored[-1][1].sequence <= self._journal.stored_sequence:
                self._unstored.clear()
            self._unstored.append((step, event))
        if step.key in self._recorded_scopes:
            del self._recorded_scopes[step.key]
        if self._admission.quarantine_places:
            self._admission.end_quarantine()
        return event

    def _finish(self, step: OpenStep) -> None:
        del self.in_flight[step.key]
        if self.in_transit:
            self.in_transit.discard(step)
        if step.admitted and not step.waits:
            self.working -= 1
        if self.waits or self._admission.state is not State.RUNNING:
            self._owner.review()

    def _keep_partial(self, step: OpenStep) -> None:
        self._journal.emit("task.artifact", {"artifact": Artifact([Part.text("".join(step.partial or ()))], "partial")})

    def instant(
        self, type: str, identity: tuple[Any, ...], make: Callable[[], dict[str, Any]], is_reusable: bool = True
    ) -> tuple[str, Any]:
        """A step that takes no time: an event that is emitted once, however often the code is resumed."""
        branch = self._branch()
        scope = branch.scope if branch else None
        key, place = self._key(identity, self.current(), inside.get()[1], branch)
        if type not in VALUES:  # it goes by order alone
            place = None
        elif branch and scope and scope.keys.recorded:
            if (
                key not in scope.keys.recorded
                and scope.replay
                and (moved := scope.replay.adopt_value(split(key)[0], branch.counted))
            ):
                key = moved
            else:
                self._claim(key, scope, f"a value of the kind {type!r}")
        self.check_open()
        if record := self._records.get(key):
            return key, record.payload
        reused = is_reusable and self.earlier and self.earlier.result(key)
        payload = reused[1] if reused else {**make(), "instant": True}

        def record_it() -> None:
            self._owner.recording.add(self._journal.emit(type, payload, key, place))

        if scope and scope.replay:  # code that may not match leaves no trace
            scope.replay.deferred.append((key, record_it))
        else:
            record_it()
        return key, payload

    def has_more_recorded(self) -> bool:
        """Whether an earlier execution came further than this one has."""
        replays = [scope.replay for scope in self.scopes if scope.replay]
        unopened = [step for step in self.in_transit if step.phase is Phase.RESUMING]
        unopened += [step for replay in replays for step in replay.waiting.values()]
        return any(each.has_more() for each in replays) or any(each.key in self._recorded_scopes for each in unopened)

    # Inside a step

    def check_open(self) -> None:
        if not self._admission.is_open:
            raise asyncio.CancelledError

    def emit(self, step: OpenStep, type: str, payload: dict[str, Any], key: str | None = None) -> RunEvent:
        """An event of the step, under its own key or one below it."""
        event = self._journal.emit(type, payload, key or step.key, step.place)
        step.place = None
        if step.parent and step.branch:
            self._owner.recording.add(event)
        return event

    def at_work(self, step: OpenStep) -> None:
        """The step has found nothing stored to go on with, and may now take any time."""
        if not self._admission.is_open:
            raise asyncio.CancelledError
        if self.in_transit:
            step.phase = Phase.ACTIVE
            self.in_transit.discard(step)
        if step.cancel_pending:
            self._raise_cancel(step)

    def _raise_cancel(self, step: OpenStep) -> NoReturn:
        step.cancel_pending = False
        raise asyncio.CancelledError

    async def begin(
        self, step: OpenStep, type: str, payload: dict[str, Any], is_effect: bool = False, resumes: bool = False
    ) -> None:
        """Store the start of a call. That proves, too, that no successor has taken the task over.

        With `resumes`, a body that has records is run again even to be cancelled, so that it can clean up.
        """
        journal, cancels = self._journal, self._owner.environment.mesh.cancels
        if not (resumes and step.phase is Phase.RESUMING and step.key in self._recorded_scopes):
            self.at_work(step)
            while self._admission.is_catching_up and not step.is_settling:
                await self._admission.changed()
        if not self._admission.is_open:
            raise asyncio.CancelledError
        step.is_effect, step.begun = is_effect, False
        self.emit(step, type, payload)
        while True:
            await journal.stored()
            if cancels.behind:
                await cancels.catch_up()
            if not journal.in_doubt:  # or else we were frozen or cut off meanwhile
                break
        if step.task._must_cancel:
            await asyncio.sleep(0)
        if journal.failed:
            raise asyncio.CancelledError
        step.begun = True

    async def call(
        self, step: OpenStep, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a user's function as the step's body, which is a scope of its own."""
        body = Scope.open(self._owner, step.key)
        if step.is_cleanup:
            body.is_cleaning_up = True
        if self.earlier and (script := self.earlier.recording.script(step.key)):
            if not body.is_used:
                body.use()
            body.keys.follow(script)
        if step.cancel_pending and body.replay:
            body.wanted, step.cancel_pending = step.cancel, False
        self.at_work(step)
        step.body = self.bodies[step.key] = body
        try:
            return await body.run(step.task, body.call(function, args, kwargs))
        except (asyncio.CancelledError, OutcomeUnknownError):  # the body may have given up on a thread by itself
            step.threads = body.take_threads()
            raise
        finally:
            if body.wanted:
                step.cancel_pending = True
            step.body, step.is_whole = None, not (body.is_used or step.artifacts)
            del self.bodies[step.key]
            for task in body.close():
                self._own(task)

    async def wait(self, step: OpenStep, key: str, due: datetime | None = None, kind: Kind = "deadline") -> Any:
        """Wait, at no cost, for `signal(key)` or until `due`. Gives the signal's value, or None.

        The task may be parked meanwhile; then this never returns, and the step is run again on the resume.
        """
        owner, is_raced = self._owner, not step.is_settling
        is_restored = is_raced and step.phase is Phase.RESUMING
        is_ordered = is_restored or (is_raced and self._admission.is_catching_up)
        if key in self._signals or (due and not is_ordered and due <= now()):
            return self._signals.pop(key, None)
        self.at_work(step)
        signalled = owner.environment.loop.create_future()
        alarm = Alarm(owner.clock, due, kind, partial(self._wake, key), is_restored, is_raced) if due else None
        self.waits[key] = (signalled, alarm)
        around = [each for each in step.enclosing() if self.in_flight.get(each.key) is each]
        for each in around:
            if not each.waits:
                self.working -= 1
            each.waits += 1
        if not self.working:
            owner.review()
        try:
            await signalled
        finally:
            self.waits.pop(key, None)
            if alarm:
                alarm.cancel()
            for each in around:
                each.waits -= 1
                if not each.waits and self.in_flight.get(each.key) is each:
                    self.working += 1
        self.in_transit.add(step)
        if not self._admission.admits(step):
            await self._hold(step)
        return self._signals.pop(key, None)

    async def wait_in_order(self, step: OpenStep, happened_at: datetime) -> None:
        """What the step waited for has happened. Let the timers that were due before that fire first."""
        if not step.cancel_pending:
            await self.wait(step, f"{step.key}/order", min(happened_at, now()), "signal")

    def signal(self, key: str, value: Any = None) -> None:
        if value is not None or key not in self._signals:
            self._signals[key] = value
        self._wake(key)

    def _wake(self, key: str) -> None:
        if (wait := self.waits.get(key)) and not wait[0].done():
            wait[0].set_result(None)

    def wake(self, wake: Wake) -> None:
        if wake.due is None:
            self.signal(wake.step)
            return
        for alarm in self.alarms():
            if alarm.due <= wake.due:  # by the clock of the replica that took it, which may be ahead of ours
                alarm.ring()

    def alarms(self) -> list[Alarm]:
        timers = (timer.alarm for scope in self.scopes for timer in scope.timers.live.values())
        return [alarm for alarm in (*timers, *(alarm for _, alarm in self.waits.values())) if alarm]

    # Closing

    def stop_ordering(self) -> None:
        for key, body in self.bodies.items():
            for step in self.in_flight[key].enclosing() if body.replay else ():
                step.is_effect = False  # it will come no further, so it is not waited for
        for scope in self.scopes:
            scope.stop()

    def offer_effects(self) -> None:
        """An append has failed. What we know of effects goes to the successor."""
        for step, event in self._unstored:
            if event.sequence > self._journal.stored_sequence:
                self._owner.offer(step, event.payload)
        for step in self.effects:
            if not step.begun:
                self._owner.offer(step, None)

    def record_cut_short(self) -> None:
        for step in self.in_flight.values():
            if step.admitted or step.resumed:
                self.emit(step, "action.canceled", _usage(step))
            if step.partial:
                self._keep_partial(step)

    def _own(self, task: asyncio.Task[Any]) -> None:
        self._strays.add(task)
        task.add_done_callback(self._strays.discard, context=self._owner.environment.context)

    def tasks(self) -> list[asyncio.Task[Any]]:
        """The asyncio tasks that the code owns, and those of others that are inside its steps."""
        if not (self.in_flight or self.root.branches or self._strays):
            return []
        own = (task for scope in self.scopes for task, branch in scope.branches.items() if branch.is_owned)
        return list(dict.fromkeys([*own, *self._strays, *(step.task for step in self.in_flight.values())]))
