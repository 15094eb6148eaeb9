"""A short chaos run, and proof that its checker can fail. `make chaos` is the long run."""

import asyncio
import pickle

import pytest

from protolink_bus import Budget
from tests.chaos import agents
from tests.chaos.checker import Checker, check
from tests.chaos.jobs import MIX
from tests.chaos.run import run, summary
from tests.chaos.stage import FAULTS
from tests.operations.cluster import VERSION

pytestmark = [
    pytest.mark.skipif(VERSION < (2, 10, 27), reason="a cluster needs nats-server 2.10.27 or later"),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    return asyncio.run(run(tmp_path_factory.mktemp("chaos"), seed=1, tasks=800, faults=FAULTS * 2))


def test_the_promises_hold_under_every_kind_of_fault(evidence):
    assert check(evidence) == {}, summary(evidence)
    assert evidence.faults == dict.fromkeys(FAULTS, 2)
    assert {order.kind for order in evidence.orders.values()} == set(MIX)
    assert any(each.type == "task.held" for each in evidence.events)
    assert any(each.type == "task.resumed" and each.payload["reason"] == "crash" for each in evidence.events)


async def test_without_the_fence_a_thawed_worker_is_caught(tmp_path):
    faults = ["freeze_worker"] * 3
    found = check(await run(tmp_path, 1, 400, faults, {"chain": 1}, prepare=agents.without_fence, patience=20))
    assert found.keys() >= {"no_effect_doubled", "no_recorded_call_repeated", "no_gap_in_a_stream", "one_final_state"}


def order_of(evidence, kind):
    return next((id, order) for id, order in evidence.orders.items() if order.kind == kind)


def event_of(evidence, type, kind):
    id, _ = order_of(evidence, kind)
    return next(each for each in evidence.events if each.root_id == id and each.type == type)


def call_again(evidence, kind, name):
    evidence.calls.append({"task": order_of(evidence, kind)[0], "name": name, "mark": f"{name}#00000000"})


def swap_turns(evidence):
    id, second = next((id, order) for id, order in evidence.orders.items() if order.follows)
    evidence.orders[second.follows].follows = id


FORGERIES = {
    "no_task_lost": lambda e: e.orders.update(lost=order_of(e, "tool")[1]),
    "one_final_state": lambda e: setattr(order_of(e, "tool")[1], "told", ("failed", None)),
    "no_recorded_call_repeated": lambda e: [call_again(e, "loop", "model:1") for _ in range(5)],
    "no_call_without_a_stored_start": lambda e: call_again(e, "count", "look:a"),
    "no_effect_doubled": lambda e: call_again(e, "tool", "pay:direct"),
    "effects_are_done_or_unknown": lambda e: setattr(
        event_of(e, "action.completed", "timeout"), "type", "action.failed"
    ),
    "results_are_true": lambda e: event_of(e, "action.completed", "tool").payload.update(result="pay:x#00000000"),
    "no_update_lost_or_doubled": lambda e: e.orders.pop(order_of(e, "count")[0]),
    "only_what_was_approved_runs": lambda e: e.events.remove(event_of(e, "approval.decided", "approve")),
    "cancel_reaches_the_tree": lambda e: setattr(order_of(e, "delegate")[1], "kind", "cancel"),
    "no_budget_passed": lambda e: setattr(order_of(e, "budget")[1], "budget", Budget(max_tool_calls=1)),
    "no_limit_passed": lambda e: [setattr(order, "tenant", "one") for order in e.orders.values()],
    "no_timer_early": lambda e: event_of(e, "timer.started", "timer").payload.update(due="2999-01-01T00:00:00Z"),
    "no_gap_in_a_stream": lambda e: e.followed.pop(100),
    "turns_in_order": swap_turns,
    "no_error_or_hang": lambda e: e.problems.append("a job hung"),
}


@pytest.mark.parametrize("rule", [name for name in vars(Checker) if not name.startswith("_")])
def test_each_rule_notices_forged_evidence(evidence, rule):
    FORGERIES[rule](forged := pickle.loads(pickle.dumps(evidence)))
    assert rule in check(forged)
