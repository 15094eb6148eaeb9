"""A classifier picks a desk, and that desk answers the customer's own words."""

import asyncio
import os
import re
import sys

from protolink_bus import Agent, MockLLM, ProtolinkError
from protolink_bus.flows import Pipeline, Router


def member(name, description, offline):
    return Agent(name, description, llm=os.environ.get("LLM_PROVIDER") or MockLLM([offline]), delegates=[])


def desk(name, description):
    return member(name, description, lambda messages: f"The {name} desk has your message: {messages[-1].content}")


def classify(messages):
    for key, words in ("billing", "charge|invoice|refund"), ("technical", "crash|error|log in"):
        if re.search(words, messages[-1].content, re.IGNORECASE):
            return f"[ROUTE: {key}]"
    return "I cannot tell."


desks = Router(
    {
        "billing": desk("billing", "Answers questions about charges, invoices and refunds."),
        "technical": desk("technical", "Helps with errors and accounts."),
    },
    routing_prompt="If a message is about both money and a fault, money comes first.",
    default=desk("general", "Answers whatever no other desk does."),
)
support = Pipeline(
    [member("classifier", "Sorts customers' messages.", classify), desks],
    name="support",
    description="Answers a customer's message.",
)

if __name__ == "__main__":
    try:
        print(asyncio.run(support.execute(" ".join(sys.argv[1:]) or "I was charged twice.")).raise_for_state().result)
    except ProtolinkError as error:
        sys.exit(str(error))
