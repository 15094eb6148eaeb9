"""What callers and people do during a chaos run, and what they are told."""

import asyncio
import json
from collections import defaultdict
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import aiohttp

from protolink_bus import Budget, RunContext, Task
from protolink_bus.data.ids import new_id
from protolink_bus.errors import ConflictError, NotFoundError, StoreFullError
from tests.bridge.calling import Caller, Refused, Screen, message
from tests.chaos.agents import payment

TURNS = 3
BURST = 4
MIX = {
    **{"tool": 6, "chain": 3, "loop": 3, "delegate": 2, "flow": 1, "timer": 2, "count": 2, "stream": 2},
    **{"approve": 1, "deny": 1, "question": 1, "cancel": 1, "race": 1, "budget": 1, "turns": 1, "chat": 1},
    **{"timeout": 1, "impatient": 1, "interrupt": 1, "retry": 1, "limited": 1, "delayed": 1},
}
"""The kinds of job, with their weights."""


@dataclass
class Order:
    """A root task, as its caller knows it."""

    kind: str
    pays: list[str] | None = None
    """Exactly what its tree pays, where that is certain."""
    state: str = "completed"
    result: Any = ...
    budget: Budget | None = None
    counter: str | None = None
    tenant: str | None = None
    due: datetime | None = None
    follows: str | None = None
    """The turn before it."""
    retries: str | None = None
    """The task that it is a retry of."""
    told: tuple[str, Any] | None = None
    """The state and result that the caller got."""
    read: list[tuple] | None = None
    """The events that the caller read live, if it did."""


def trace(event):
    return event.task_id, event.sequence, event.type, event.cursor


async def once_there_is_room(submit, *arguments):
    while True:
        with suppress(StoreFullError):
            return await submit(*arguments)
        await asyncio.sleep(0.5)


@dataclass
class Jobs:
    stage: Any
    http: aiohttp.ClientSession
    orders: dict[str, Order] = field(default_factory=dict)
    resent: int = 0

    async def _submit(self, random, agent, task, order, **options):
        task = Task.create_infer(task) if isinstance(task, str) else task
        if random.random() < 0.2:  # an id of the caller's choosing, and submitted twice
            task.id = f"chosen-{task.id}"
            await once_there_is_room(partial(random.choice(self.stage.clients).submit, **options), agent, task)
        id = await once_there_is_room(partial(random.choice(self.stage.clients).submit, **options), agent, task)
        self.orders[id] = order
        return id

    async def _await(self, random, id):
        client, order = random.choice(self.stage.clients), self.orders[id]
        if random.random() < 0.3:
            order.read = await self._read(client, id)
            task = await client.get_task(id)
        else:
            task = await client.wait(id, until_end=True)
        order.told = task.state, task.result

    async def _read(self, client, id):
        """With no worker up, a canceled task's stream ends before that is recorded. Only then do we read on."""
        read = []
        while True:
            after = read[-1][-1] if read else None
            read += [trace(event) async for event in client.events(id, after=after) if event.sequence]
            if not (self.stage.may_be_unmanned() and await client.mesh.cancels.any_in_tree(id)):
                return read
            await asyncio.sleep(0.5)

    async def _do(self, random, agent, task, order):
        await self._await(random, await self._submit(random, agent, task, order))

    async def tool(self, random):
        client, task = random.choice(self.stage.clients), payment("direct")
        order = self.orders[task.id] = Order("tool", ["direct"])
        if not (task := await once_there_is_room(client.send_task, "bank", task)).state.ended:
            task = await client.wait(task.id, until_end=True)
        order.told = task.state, task.result

    async def flood(self, random):
        client, accepted = random.choice(self.stage.clients), []
        with suppress(StoreFullError):
            while len(accepted) < 2000:
                (task := payment("direct")).metadata["ballast"] = "x" * 100_000
                accepted.append(await client.submit("bank", task))
                self.orders[task.id] = Order("tool", ["direct"])
            raise AssertionError("the store never refused")
        async with asyncio.timeout(120):
            for id in accepted:
                await self._await(random, id)

    async def chain(self, random):
        await self._do(random, "clerk", "chain", Order("chain", ["a", "b", "c"]))

    async def loop(self, random):
        await self._do(random, "analyst", "Buy it.", Order("loop", ["price"]))

    async def delegate(self, random):
        await self._do(random, "clerk", "delegate", Order("delegate", ["bank", "late", "own"]))

    async def flow(self, random):
        await self._do(random, "flow", "Go.", Order("flow", ["first", "left", "right"]))

    async def timer(self, random):
        await self._do(random, "clerk", f"sleep {random.uniform(0, 2):.2f}", Order("timer", ["late"]))

    async def count(self, random):
        counter = f"counter-{random.randrange(4)}"
        await self._do(random, "clerk", f"count {counter}", Order("count", [], counter=counter))

    async def approve(self, random):
        await self._do(random, "clerk", "release approved", Order("approve", ["approved"]))

    async def deny(self, random):
        await self._do(random, "clerk", "release denied", Order("deny", [], result="denied"))

    async def question(self, random):
        await self._do(random, "clerk", "question", Order("question", ["ada"]))

    async def cancel(self, random):
        id = await self._submit(random, "clerk", "forever", Order("cancel", state="canceled"))
        await asyncio.sleep(random.uniform(0, 2))
        await random.choice(self.stage.clients).cancel_task(id)
        await self._await(random, id)

    async def race(self, random):
        """A cancel that may come too late."""
        id = await self._submit(random, "clerk", "delegate", order := Order("race"))
        await asyncio.sleep(random.uniform(0, 0.6))
        try:
            shown = (await random.choice(self.stage.clients).cancel_task(id)).state
        except ConflictError:
            shown = "completed"
        await self._await(random, id)
        # If its worker was stuck, the cancel came back before the task had ended either way.
        if (shown if shown in ("canceled", "completed") else order.told[0]) == "canceled":
            order.state = "canceled"
        else:
            order.pays = ["bank", "late", "own"]

    async def timeout(self, random):
        task = payment("hurried", random.choice(["hurried", "hurried_thread"]))
        await self._do(random, "bank", task, Order("timeout", ["hurried"]))

    async def impatient(self, random):
        await self._do(random, "clerk", f"impatient {random.choice(['async', 'sync'])}", Order("impatient", ["once"]))

    async def interrupt(self, random):
        """A cancel that is sent as a payment starts."""
        id = await self._submit(random, "clerk", "forever", Order("interrupt", state="canceled"))
        client = random.choice(self.stage.clients)
        async with aclosing(client.events(id)) as events:
            async for event in events:
                if event.type == "action.started" and event.payload["name"] == "pay":
                    break
        await client.cancel_task(id)
        await self._await(random, id)

    async def retry(self, random):
        task = Task.create_infer(f"flaky {(id := new_id())}", id=id)
        await self._do(random, "clerk", task, Order("retry", ["before"], state="failed"))
        again = await once_there_is_room(random.choice(self.stage.clients).retry, task.id)
        self.orders[again] = Order("retry", ["after"], retries=task.id)
        await self._await(random, again)

    async def budget(self, random):
        on, budget = random.choice([("tools", Budget(max_tool_calls=2)), ("models", Budget(max_llm_calls=2))])
        await self._do(random, "clerk", Task.create_infer(f"spend {on}", budget=budget), Order("budget", budget=budget))

    async def limited(self, random):
        """More tasks of one tenant than it has places. Those that wait give theirs up, and need one again."""
        tenant, ids = f"tenant-{random.randrange(8)}", []
        for prompt, pays in random.choices([("chain", ["a", "b", "c"]), ("sleep 0.5", ["late"])], k=BURST):
            context = RunContext(tenant=tenant, priority=random.choice(["high", "normal", "low"]))
            order = Order("limited", pays, tenant=tenant)
            ids.append(await self._submit(random, "limited", prompt, order, context=context))
        for id in ids:
            await self._await(random, id)

    async def delayed(self, random):
        delay = timedelta(seconds=random.uniform(0.1, 3))
        order = Order("delayed", ["direct"], due=datetime.now(UTC) + delay)
        await self._await(random, await self._submit(random, "bank", payment("direct"), order, delay=delay))

    async def turns(self, random):
        await self._converse(random, "clerk", [("turn", Order("turns", ["turn"], result=n + 1)) for n in range(TURNS)])

    async def chat(self, random):
        words = [f"word{n}" for n in range(TURNS)]
        orders = [Order("chat", [], result=f"has heard {' '.join(words[: n + 1])}") for n in range(TURNS)]
        await self._converse(random, "teller", zip(words, orders, strict=True))

    async def _converse(self, random, agent, turns):
        session, ids = f"s{random.getrandbits(64):x}", []
        for prompt, order in turns:
            order.follows = ids[-1] if ids else None
            ids.append(await self._submit(random, agent, Task.create_infer(prompt, session_id=session), order))
        for id in ids:
            await self._await(random, id)

    async def stream(self, random):
        """An A2A client, which goes on through any bridge when its own is lost."""
        screen, request = Screen(), message("Buy it.")
        while screen.states[-1:] not in (["completed"], ["failed"], ["canceled"], ["rejected"]):
            call = Caller(self.http, f"http://127.0.0.1:{random.choice(self.stage.bridges).port}/agents/analyst")
            asked = ("SubscribeToTask", {"id": screen.id}) if screen.states else None
            method, params = asked or ("SendStreamingMessage", {"message": request})
            try:
                try:
                    async with call.stream(method, **params) as updates:
                        await screen.follow(updates)
                except Refused as refusal:
                    if not asked and "no room for new work" in str(refusal):
                        await asyncio.sleep(0.5)
                        continue
                    # A2A has no subscription to a task that has ended.
                    if not (asked and "UNSUPPORTED_OPERATION" in str(refusal)):
                        raise
                    screen.show({"task": await call("GetTask", id=screen.id)})
            except aiohttp.ClientError as error:
                self.resent += not (screen.states or isinstance(error, aiohttp.ClientConnectorError))
                await asyncio.sleep(0.2)
        self.orders[screen.id] = Order("stream", ["price"], told=(screen.states[-1].lower(), screen.result))


class Person:
    """Answers all that is in the inbox. An unknown outcome is looked up in the outside record."""

    def __init__(self, stage):
        self._stage, self._client = stage, stage.clients[0]
        self._position, self._payments = 0, defaultdict(list)

    async def work(self):
        answering = set()
        async with asyncio.TaskGroup() as group:
            while True:
                for request in await self._client.inbox():
                    if request.id not in answering:
                        answering.add(request.id)
                        group.create_task(self._answer(request))
                await asyncio.sleep(0.3)

    async def _answer(self, request):
        client = self._client
        with suppress(ConflictError, NotFoundError):  # a cancel or a replaced worker's offer came first
            if request.kind == "question":
                await client.reply(request.id, "ada")
            elif request.kind == "outcome":
                await self._stage.thaws()
                made = self._made(request.task_id, request.action)
                await client.settle(request.id, **({"result": made[0]} if made else {"retry": True}))
            elif (what := request.action.payload["what"]) != "ignored":
                await (client.approve if what == "approved" else client.deny)(request.id)

    def _made(self, task_id, action):
        with open(self._stage.pool.folder / "effects", "rb") as file:
            file.seek(self._position)
            for line in file.read().split(b"\n")[:-1]:
                self._position += len(line) + 1
                call = json.loads(line)
                self._payments[call["task"], call["name"]].append(call["mark"])
        return self._payments[task_id, f"pay:{action.payload.get('what') or action.payload['args'][0]}"]
