"""Holds the journals, what callers and readers were told, and the outside record against the promises."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from protolink_bus import RunEvent
from tests.chaos.agents import PLACES
from tests.chaos.jobs import Order, trace

STARTS = {"action.started", "llm.call.started"}
RESULTS = {"action.completed", "action.failed", "action.denied", "llm.call.completed", "llm.call.failed"}
RESULTS |= {"step.completed", "timer.fired"}
marks_in = re.compile(r"[\w:]+#[0-9a-f]{8}").findall


@dataclass
class Evidence:
    orders: dict[str, Order]
    events: list[RunEvent]
    """Every journal, read after the run."""
    followed: list[tuple]
    """What a reader of the whole mesh got during the run."""
    calls: list[dict]
    """The outside record."""
    left: list[str]
    """What is still in a queue or in the inbox."""
    problems: list[str]
    """Errors that reached a caller, jobs that hung, and processes that failed."""
    resent: int
    """A2A messages that were sent again for want of an answer. Each may have made a task that nobody knows of."""
    faults: Counter


def root(task_id):
    return task_id.partition("~")[0]


def place(event):
    return tuple(map(int, event.cursor.split(".")))


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def check(evidence):
    """The violations, listed under the name of the rule that each breaks."""
    checker = Checker(evidence)
    found = {rule: list(getattr(checker, rule)()) for rule in vars(Checker) if not rule.startswith("_")}
    return {rule: violations for rule, violations in found.items() if violations}


class Checker:
    """Each public method is a rule, and yields what breaks it."""

    def __init__(self, evidence):
        self.evidence, self.orders = evidence, evidence.orders
        self.journals = grouped(evidence.events, lambda event: event.task_id)
        self.trees = grouped(evidence.events, lambda event: root(event.task_id))
        self.calls = grouped(evidence.calls, lambda call: root(call["task"]))
        self.endings = {event.task_id: event for event in evidence.events if event.final}

    def _result(self, id):
        made = [each.payload["artifact"] for each in self.journals[id] if each.type == "task.artifact"]
        return next((each["parts"][-1].get("content") for each in made if each.get("kind", "result") == "result"), None)

    def _state(self, id):
        return self.endings[id].payload["state"] if id in self.endings else None

    def _recorded(self, id):
        """The mark of each outside call whose result is in this task's journal, with how often its step started."""
        starts = [each for each in self.journals[id] if each.type in STARTS and "child_id" not in each.payload]
        started = Counter(each.step for each in starts)
        for event in self.journals[id]:
            if event.type == "action.repeating":
                started[event.step.removesuffix("/repeats")] += started[event.payload["step"]]
            if event.type in RESULTS and event.step in started and "interrupted" not in event.payload:
                for mark in set(marks_in(repr(event.payload.get("result")))):
                    yield mark, started[event.step]

    def _paid(self, id):
        return sorted(call["name"][4:] for call in self.calls[id] if call["name"].startswith("pay:"))

    def no_error_or_hang(self):
        yield from self.evidence.problems

    def no_task_lost(self):
        for id, order in self.orders.items():
            if (state := self._state(id)) != order.state:
                why = id in self.endings and self.endings[id].payload.get("failure")
                yield f"{id} ({order.kind}) is {state}, not {order.state}: {why}"
            if order.pays is not None and (missing := set(order.pays) - set(self._paid(id))):
                yield f"{id} ({order.kind}) never paid {sorted(missing)}"
        if len(unknown := [id for id in self.trees if id not in self.orders]) > self.evidence.resent:
            yield f"{len(unknown)} tasks were never accepted, such as {unknown[:3]}"
        yield from (f"{each} is left over" for each in self.evidence.left)

    def one_final_state(self):
        for id, events in self.journals.items():
            if events and [each for each in events if each.final] != events[-1:]:
                yield f"{id} ends at {[each.sequence for each in events if each.final]} of {len(events)} events"
        for id, order in self.orders.items():
            if order.told and order.told != (stored := (self._state(id), self._result(id))):
                yield f"{id} ({order.kind}) is {stored}, and its caller was told {order.told}"

    def no_recorded_call_repeated(self):
        for id, events in self.journals.items():
            finished = set()
            for event in events:
                if event.step in finished and event.type in STARTS | RESULTS:
                    yield f"{id} has {event.type} at {event.sequence}, after that step's result"
                if event.type in RESULTS:
                    finished.add(event.step)
        for id, calls in grouped(self.evidence.calls, lambda call: call["task"]).items():
            made, recorded = grouped(calls, lambda call: call["name"]), list(self._recorded(id))
            for name, records in grouped(recorded, lambda each: each[0].partition("#")[0]).items():
                if len(records) > 1 or len(made[name]) > records[0][1]:
                    yield f"{id} made {name} {len(made[name])} times, and its marks and starts are {records}"

    def no_call_without_a_stored_start(self):
        for id, calls in grouped(self.evidence.calls, lambda call: call["task"]).items():
            starts = sum(each.type in STARTS and "child_id" not in each.payload for each in self.journals[id])
            if len(calls) > starts:
                yield f"{id} made {len(calls)} calls, and stored {starts} starts"

    def no_effect_doubled(self):
        for id in self.calls:
            yield from (f"{id} paid {what} {n} times" for what, n in Counter(self._paid(id)).items() if n > 1)
        for id, order in self.orders.items():
            if order.retries and (again := set(self._paid(id)) & set(self._paid(order.retries))):
                yield f"{id} paid {sorted(again)}, which the task that it retries had paid"

    def effects_are_done_or_unknown(self):
        for id, calls in grouped(self.evidence.calls, lambda call: call["task"]).items():
            results = [each for each in self.journals[id] if each.type in RESULTS]
            recorded = set(marks_in(repr([each.payload.get("result") for each in results])))
            untold = [
                call["mark"] for call in calls if call["name"].startswith("pay:") and call["mark"] not in recorded
            ]
            possible = self.endings[id].payload.get("may_have_happened", []) if id in self.endings else []
            if len(untold) > len(possible):
                yield f"{id} paid {untold}, which is neither a result nor listed as possible"
            effects = {each.step for each in self.journals[id] if each.payload.get("idempotent") is False}
            yield from (
                f"{id} calls {e.step} failed" for e in results if e.type == "action.failed" and e.step in effects
            )

    def results_are_true(self):
        for id, order in self.orders.items():
            members = {each.task_id for each in self.trees[id]}
            recorded = {mark for member in members for mark, _ in self._recorded(member)}
            result = self._result(id)
            if invented := recorded - {call["mark"] for call in self.calls[id]}:
                yield f"{id} recorded {invented}, which never happened"
            if unrecorded := set(marks_in(repr(result))) - recorded:
                yield f"{id} answers with {unrecorded}, which is not what it recorded"
            if order.result is not ... and not str(result).endswith(str(order.result)):
                yield f"{id} ({order.kind}) answers {result!r}, not {order.result!r}"

    def no_update_lost_or_doubled(self):
        for counter, ids in grouped(self.orders, lambda id: self.orders[id].counter).items():
            counts = Counter(map(self._result, ids)) if counter else None
            if counts and (missing := set(range(1, len(ids) + 1)) - counts.keys()):
                yield f"{counter} never gave {sorted(missing)[:10]} in {len(ids)} updates"

    def only_what_was_approved_runs(self):
        for id, events in self.journals.items():
            approved = set()
            for event in events:
                if event.type == "approval.decided" and event.payload["answer"]["verdict"] == "approve":
                    approved.add(event.step.removesuffix("/approval"))
                if event.type == "action.started" and event.payload["name"] == "release" and event.step not in approved:
                    yield f"{id} began without an approval"
        for id in self.calls:
            yield from (f"{id} paid what was {what}" for what in self._paid(id) if what in ("denied", "ignored"))

    def cancel_reaches_the_tree(self):
        for id, order in self.orders.items():
            for member in {each.task_id for each in self.trees[id]} if order.kind in ("cancel", "interrupt") else ():
                if self._state(member) != "canceled":
                    yield f"{member} is {self._state(member)}"

    def no_budget_passed(self):
        for id, order in self.orders.items():
            if order.budget:
                allowed = order.budget.max_tool_calls or order.budget.max_llm_calls
                if (used := len({call["name"] for call in self.calls[id]})) != allowed:  # fewer: one was charged twice
                    yield f"{id} made {used} calls on {order.budget}"

    def no_limit_passed(self):
        """A step whose result comes straight after its start was at work all that time, in its task's owner."""
        changes = defaultdict(list)
        for id, order in self.orders.items():
            for start, end in pairwise(self.journals[id]) if order.tenant else ():
                if (start.type, end.type) == ("action.started", "action.completed"):
                    changes[order.tenant] += [(place(start), 1, id), (place(end), -1, id)]
        for tenant, each in changes.items():
            at_work = 0
            for _, change, id in sorted(each):
                if (at_work := at_work + change) > PLACES:
                    yield f"{id} made {at_work} tasks of {tenant} at work"

    def no_timer_early(self):
        for id, order in self.orders.items():
            if order.due and any(each.type in STARTS and each.timestamp < order.due for each in self.journals[id]):
                yield f"{id} began before {order.due}"
        for id, events in self.journals.items():
            due = {each.step: each.payload["due"] for each in events if each.type == "timer.started"}
            for event in events:
                if event.type == "timer.fired" and event.timestamp < datetime.fromisoformat(due[f"{event.step}/timer"]):
                    yield f"{id} woke at {event.timestamp}"

    def no_gap_in_a_stream(self):
        for id, events in self.journals.items():
            if (numbers := [each.sequence for each in events]) != list(range(1, len(events) + 1)):
                yield f"{id} is numbered {numbers}"
        for id, order in self.orders.items():
            if order.read is not None and order.read != (stored := [trace(each) for each in self.trees[id]]):
                yield f"the reader of {id} ({order.kind}) {_difference(order.read, stored)}"
        if self.evidence.followed != (stored := [trace(each) for each in self.evidence.events]):
            yield f"the reader of the mesh {_difference(self.evidence.followed, stored)}"

    def turns_in_order(self):
        for id, order in self.orders.items():
            began = next((each for each in self.journals[id] if each.type in STARTS), None)
            before = self.endings.get(order.follows)
            if order.follows and began and not (before and place(before) < place(began)):
                yield f"{id} began before {order.follows} had ended"


def _difference(read, stored):
    missed, extra = sorted(set(stored) - set(read)), sorted(set(read) - set(stored))
    return f"got {len(read)} of {len(stored)} events, without {missed[:3]} and with {extra[:3]}"
