"""A front desk that hands money matters to billing. Set MODEL and BACKUP_MODEL to use real models."""

import asyncio
import json
import os
import re

from scripted import billing_models, triage_model

from protolink_bus import Agent, CapabilityPolicy, Middleware, Run

CARD = re.compile(r"\b(?:\d{4}[ -]?){3}\d{4}\b")
ORDERS = {"A-17": {"item": "a kettle", "euros": 40, "card": "4111 1111 1111 1111"}}
REFUNDS: dict[str, int] = {}
MODELS = [name for name in (os.environ.get("MODEL"), os.environ.get("BACKUP_MODEL")) if name]


class Redact(Middleware):
    """No card number reaches the model, the journal or the conversation."""

    def after_tool(self, name, result, run):
        return json.loads(CARD.sub("[card]", json.dumps(result)))


billing = Agent(
    "billing",
    "Looks orders up, and refunds them.",
    llm=MODELS or billing_models(),
    system_prompt="Look an order up before you refund it.",
    middleware=[Redact()],
    policy=CapabilityPolicy({"money": "require_approval"}),
    delegates=[],
)
triage = Agent("triage", "Greets customers.", llm=MODELS or triage_model(), handoffs=[billing], delegates=[])


async def ask_warehouse(order: str) -> dict:
    await asyncio.sleep(4)  # time enough to send another message
    return ORDERS[order]


@billing.tool(idempotent=True)
async def find_order(order: str) -> dict:
    """Look an order up."""
    return await ask_warehouse(order)


def pay_back(key: str, euros: int) -> None:
    REFUNDS[key] = euros


@billing.tool(capabilities=["money"])
def refund(order: str, euros: int, run: Run) -> str:
    """Pay an order back, in whole or in part."""
    pay_back(run.idempotency_key, euros)
    return f"{euros} euros are on their way."
