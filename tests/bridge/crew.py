"""Agents for the bridge's tests."""

import asyncio

from protolink_bus import Agent, CapabilityPolicy, MockLLM
from protolink_bus.errors import OutcomeUnknownError
from protolink_bus.llm import LLM, ChatMessage, Reply, ToolCall

STORY = "Once upon a time there was a bridge."


class GatedLLM(MockLLM):
    """Streams the first half of its text, and the rest once the gate is open."""

    def __init__(self, text=STORY):
        super().__init__([text])
        self.text, self.gate, self.halfway = text, asyncio.Event(), asyncio.Event()

    async def generate(self, request, on_token):
        for number, letter in enumerate(self.text):
            if number == len(self.text) // 2:
                self.halfway.set()
                await self.gate.wait()
            on_token(letter)
            await asyncio.sleep(0)
        return await super().generate(request, None)


class ScriptedLLM(LLM):
    """Entry n is the nth reply: a text, `(text, tool)` for one with a call, or `[text]` for one that is cut off."""

    def __init__(self, *replies):
        super().__init__()
        self.replies, self.requests = replies, []

    async def generate(self, request, on_token):
        self.requests.append(request)
        reply = self.replies[request.call_number]
        text, *tools = [reply] if isinstance(reply, str) else reply
        for letter in text:
            on_token(letter)
            await asyncio.sleep(0)
        calls = [ToolCall("call-1", name, {}) for name in tools]
        return Reply(ChatMessage("assistant", text, tool_calls=calls), problem="Cut off." if reply == [text] else None)


def helper():
    agent = Agent("helper", "Echoes, asks and adds.")

    @agent.tool(idempotent=True)
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @agent.handler
    async def work(task, run):
        if task.prompt == "ask":
            return f"Hello, {await run.ask('Who are you?')}."
        if task.prompt == "ask twice":
            return [await run.ask("First?"), await run.ask("Second?")]
        if task.prompt == "wait":
            await run.sleep(3600)
        if task.prompt == "crash":
            raise ValueError("postgres://user:hunter2@db")
        return task.messages[-1]

    return agent


def office():
    """A manager that delegates to a clerk, and the list of what the clerk has paid."""
    manager, paid = Agent("manager", "Has bills paid."), []
    clerk = Agent("clerk", policy=CapabilityPolicy({"money": "require_approval"}), expose_a2a=False)

    @clerk.tool(capabilities=["money"], preview=lambda amount: f"Pay {amount} euros")
    def pay(amount: int) -> str:
        if amount == 13:
            raise OutcomeUnknownError("The bank hung up.")
        paid.append(amount)
        return "paid"

    @clerk.handler
    async def handle(task, run):
        return await run.tool("pay", amount=int(task.prompt))

    @manager.handler
    async def manage(task, run):
        return (await run.call("clerk", task.prompt)).result

    return manager, clerk, paid
