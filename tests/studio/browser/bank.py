"""An agent that moves money, and a mouse that does not wait for the page."""

import asyncio
import threading

from playwright.async_api import expect

from protolink_bus import Agent, CapabilityPolicy, Task
from protolink_bus.errors import OutcomeUnknownError


class Bank:
    """A prompt is a tool's name and an order. `moved` has the orders for which money has moved."""

    def __init__(self):
        self.moved, self.may_finish, cut_off = [], threading.Event(), set()
        self.agent = agent = Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

        @agent.tool(capabilities=["money"])
        async def refund(order: str) -> str:
            self.moved.append(order)
            return f"Refunded {order}."

        @agent.tool
        async def wire(order: str) -> str:
            if order not in cut_off:
                cut_off.add(order)
                raise OutcomeUnknownError("The line went dead.")
            self.moved.append(order)
            return f"Wired {order}."

        @agent.tool
        def pay(order: str) -> str:
            self.moved.append(order)
            self.may_finish.wait(60)
            return f"Receipt {order}"

        @agent.handler
        async def teller(task, run):
            tool, *orders = task.prompt.split()
            return " ".join(await asyncio.gather(*(run.tool(tool, order=order) for order in orders)))


def call(tool, order):
    return Task.create_tool_call(tool, {"order": order})


async def aim(page, button):
    """Rest the pointer on a button that is ready."""
    await expect(button).to_be_enabled()
    await button.hover()


async def click(page, count=1):
    await page.mouse.down(click_count=count)
    await asyncio.sleep(0.03)
    await page.mouse.up(click_count=count)


async def double_click(page, gap, counted=True):
    """`gap` is in seconds. The system does not count two clicks as one if the hand has slipped between them."""
    await click(page)
    await asyncio.sleep(gap)
    await click(page, 2 if counted else 1)
