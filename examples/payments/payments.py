"""An agent that refunds orders: `protolink-bus serve examples/payments/payments.py`."""

import os
import signal

import gateway
from pydantic import PositiveInt

from protolink_bus import Agent, CapabilityPolicy, Run

payments = Agent("payments", "Refunds orders.", policy=CapabilityPolicy({"payments.refund": "require_approval"}))


def describe(order: str, cents: int) -> str:
    return f"Pay back {cents // 100}.{cents % 100:02} for order {order}."


# Not idempotent: a second call would pay a second time, so the runtime never makes one on its own.
@payments.tool(capabilities=["payments.refund"], preview=describe)
def refund(order: str, cents: PositiveInt, run: Run) -> dict[str, int]:
    """Pay money back to the customer of an order."""
    receipt = gateway.pay_back(order, cents, reference=run.idempotency_key)
    if os.environ.get("PAYMENTS_CRASH"):  # the worst moment: the money is gone, and nothing says so yet
        os.kill(os.getpid(), signal.SIGKILL)
    return {"receipt": receipt}
