"""The agents of a chaos run. Each call that they make is noted outside the bus, and returns the mark of that note."""

import asyncio
import logging
import random
import time

from protolink_bus import Agent, CapabilityPolicy, Limit, MockLLM, Task
from protolink_bus.background import running
from protolink_bus.bus.nats import NatsBus
from protolink_bus.errors import TaskFailedError
from protolink_bus.flows import Parallel, Pipeline
from tests import processes

PLACES = 2
"""For each tenant of the agent `limited`."""


async def call(name):
    mark = processes.record(name, task=running.get()[0])
    await asyncio.sleep(random.uniform(0, 0.1))  # time for a fault to come between the call and its record
    return mark


async def pay(what: str, why: str = "") -> str:
    """Not idempotent."""
    return await call(f"pay:{what}")


def pay_slowly(what: str) -> str:
    mark = processes.record(f"pay:{what}", task=running.get()[0])
    time.sleep(random.uniform(0, 0.2))
    return mark


def fail_in(task_id):
    if running.get()[0].endswith(task_id):
        raise OSError("The first attempt fails.")


async def look(what: str, why: str = "") -> str:
    """Idempotent."""
    return await call(f"look:{what}")


def payment(what, tool="pay"):
    return Task.create_tool_call(tool, {"what": what})


def analyst():
    async def first(messages):
        return {"type": "tool_call", "tool": "look", "args": {"what": "price", "why": await call("model:1")}}

    async def second(messages):
        args = {"what": "price", "why": await call("model:2")}
        return {"type": "agent_call", "agent": "bank", "action": "tool_call", "tool": "pay", "args": args}

    async def third(messages):
        return f"It is bought, says {await call('model:3')}"

    agent = Agent("analyst", llm=MockLLM([first, second, third]), delegates=["bank"])
    agent.tool(idempotent=True)(look)
    return agent


def teller():
    async def tell(messages):
        heard = [each.content for each in messages if each.role == "user"]
        return f"{await call(f'model:{heard[-1]}')} has heard {' '.join(heard)}"

    return Agent("teller", llm=MockLLM([tell]), delegates=[])


def payer(name):
    agent = Agent(name)

    @agent.handler
    async def handle(task, run):
        return await run.step("pay", pay, name)

    return agent


class Errands:
    """What the clerk does. Its prompt is a method's name, then that method's arguments."""

    def __init__(self, run):
        self.run = run

    async def chain(self):
        run, marks = self.run, []
        for what in "abc":
            marks += [await run.step("look", look, what, idempotent=True), await run.step("pay", pay, what)]
        return marks

    async def delegate(self):
        run = self.run
        own, *children = await asyncio.gather(
            run.step("pay", pay, "own"), run.call("bank", payment("bank")), run.call("clerk", "sleep 0")
        )
        return [own, *(each.result for each in children)]

    async def sleep(self, seconds):
        await self.run.sleep(float(seconds))
        return await self.run.step("pay", pay, "late")

    async def release(self, what):
        try:
            return (await self.run.call("bank", payment(what, "release"))).result
        except TaskFailedError as error:
            return error.cause

    async def question(self):
        return await self.run.step("pay", pay, await self.run.ask("To whom?"))

    async def forever(self):
        await asyncio.gather(self.run.call("clerk", "sleep 86400"), self.release("ignored"), self.chain())

    async def spend(self, on):
        tasks = [("bank", payment(f"n{n}")) if on == "tools" else ("teller", f"n{n}") for n in range(3)]
        return [each.result for each in await asyncio.gather(*(self.run.call(*each, check=False) for each in tasks))]

    async def turn(self):
        count = await self.run.state.conversation.get("turns", 0) + 1  # not atomic: only the turns keep it right
        await self.run.step("pay", pay, "turn")
        await self.run.state.conversation.set("turns", count)
        return count

    async def impatient(self, how):
        """It gives the payment up, and asks for it again."""
        function = pay if how == "async" else pay_slowly
        try:
            return await asyncio.wait_for(self.run.step("pay", function, "once"), 0.08)
        except TimeoutError:
            return await self.run.step("pay", function, "once")

    async def flaky(self, task_id):
        await self.run.step("pay", pay, "before")
        await self.run.step("check", fail_in, task_id, idempotent=True)
        await self.run.step("pay", pay, "after")

    async def count(self, counter):
        return await self.run.state.tools.update(counter, lambda n: n + 1, default=0)


def build():
    clerk, bank = Agent("clerk"), Agent("bank", policy=CapabilityPolicy({"vault": "require_approval"}))
    bank.tool(pay)
    bank.tool(pay, name="hurried", timeout=0.05)
    bank.tool(pay_slowly, name="hurried_thread", timeout=0.1)

    @bank.tool(capabilities=["vault"])
    async def release(what: str) -> str:
        return await pay(what)

    limited = Agent("limited", limits=[Limit(concurrency=PLACES, per="tenant"), Limit(rate=50, period=1)])

    @clerk.handler
    @limited.handler
    async def handle(task, run):
        errand, *arguments = task.prompt.split()
        return await getattr(Errands(run), errand)(*arguments)

    flow = Pipeline([payer("first"), Parallel([payer("left"), payer("right")])], name="flow")
    return [clerk, limited, bank, analyst(), teller(), flow]


def keep_log():
    style = "%(asctime)s %(process)d %(levelname)s %(message)s"
    logging.basicConfig(filename=processes._folder / "log", level=logging.INFO, format=style)


def without_fence():
    """A worker whose appends to journals name no expected sequence."""
    append = NatsBus.append

    def unfenced(bus, stream, subject, data, expected=None, then=None):
        return append(bus, stream, subject, data, None if ".journal." in subject else expected, then)

    NatsBus.append = unfenced
    keep_log()
