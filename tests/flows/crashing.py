"""Flows for worker processes that are killed."""

import asyncio
import random
from hashlib import sha256

from protolink_bus import Agent, CapabilityPolicy, Run
from protolink_bus.errors import StepError
from protolink_bus.flows import END, Graph, Parallel, Pipeline, Router, Step
from tests.processes import gate, record


def digest(*values):
    return sha256(repr(values).encode()).hexdigest()[:8]


def random_flow(seed):
    """Every kind of flow and member, nested. Each output depends on all that came before it."""
    dice, agents = random.Random(seed), []

    def effect(works=True):
        name, pause = f"effect{dice.getrandbits(24)}", dice.choice([0, 0, 0.005])

        async def act(value, run: Run):
            result = digest(name, value) if works else None
            record(name, key=run.idempotency_key, result=result)
            await asyncio.sleep(pause * random.random())
            if not works:
                raise StepError("it broke")
            return result

        return act

    def agent():
        made, act = Agent(f"agent{len(agents)}"), effect()
        agents.append(made)

        @made.handler
        async def handle(task, run):
            return await run.step("act", act, task.prompt, run)

        return made

    def pipeline(depth):
        return Pipeline([member(depth) for _ in range(dice.randint(2, 3))])

    def parallel(depth):
        failing = [Step(effect(works=False), retries=dice.randint(0, 1), retry_delay=0)] * dice.randint(0, 1)
        branches = [member(depth) for _ in range(dice.randint(2, 3))] + failing
        return Parallel(branches, max_concurrency=dice.choice([None, 1, 2]), collect_failures=bool(failing))

    def fan(depth):
        return Parallel.map(member(depth), ["same", "same", "other"][: dice.randint(1, 3)])

    def router(depth):
        routes = {"0": member(depth), "1": member(depth)}
        if dice.random() < 0.5:
            return Router(routes, choose=lambda task: int(digest(task.prompt), 16) % 2)
        return Pipeline([member(depth), lambda value: f"[ROUTE: {int(digest(value), 16) % 2}]", Router(routes)])

    def graph(depth):
        name, rounds = f"node{dice.getrandbits(24)}", dice.randint(1, 3)

        def again(task):
            return sum(each.name == name and each.kind == "output" for each in task.artifacts) % rounds > 0

        loop = Graph().add_node("work", member(depth)).add_node(name, effect()).add_edge("work", name)
        return loop.add_conditional_edge(name, again, {True: "work", False: END})

    def member(depth):
        if depth == 0 or dice.random() < 0.3:
            return dice.choice([effect, agent, lambda: Step(agent(), timeout=600)])()
        return dice.choice([pipeline, parallel, fan, router, graph])(depth - 1)

    return Pipeline([member(3), parallel(1)], name="flow")


def doomed_flow():
    """One branch fails while others, nested and capped, are taking step after step."""

    def steps():
        return Pipeline([Step(str, idempotent=True)] * 12)

    def fail(_):
        raise RuntimeError("it broke")

    failing = Parallel([steps(), Pipeline([Step(str, idempotent=True)] * 3 + [Step(fail, idempotent=True)])])
    return Parallel([steps(), failing, steps(), steps()], max_concurrency=3, name="flow")


def inspectors():
    def inspector(name):
        agent = Agent(name, f"The {name} agent.")

        @agent.handler
        async def inspect(task, run):
            record(name)
            if name == "slow":
                await gate("slow")
            return f"{name}({task.prompt})"

        return agent

    return [inspector(name) for name in ("research", "quick", "slow", "summary")]


def committee():
    def lint(text):
        record("lint")
        return "clean"

    return Pipeline(["research", Parallel([lint, "quick", "slow"]), "summary"], name="review")


def batch():
    async def check(number):
        record(f"item {number}")
        if number == 4:
            await gate("slow")
        return 1 / (number % 3)

    return Parallel.map(Step(check, idempotent=True), range(8), max_concurrency=2, collect_failures=True, name="batch")


def signers():
    def signer(name):
        def sign(run: Run) -> str:
            record(name)
            return f"signed by {name}"

        agent = Agent(name, policy=CapabilityPolicy({"sign": "require_approval"}))
        agent.tool(capabilities=["sign"])(sign)
        return Pipeline([Step(agent, tool="sign"), lambda _: record(f"after {name}") and name])

    return Parallel({name: signer(name) for name in ("legal", "finance")}, name="sign-off")
