"""Stand-ins for models, so that the example runs with no key."""

import re

from protolink_bus import MockLLM
from protolink_bus.errors import ModelError


def triage_model():
    def reply(messages):
        if "is paused" in messages[0].content:
            return "Your refund waits for a colleague to approve it."
        if "refund" in messages[-1].content.lower():
            return {"type": "handoff", "agent": "billing"}
        return "Hello! Ask me to refund order A-17."

    return MockLLM([reply])


def billing_models():
    """The first is always down."""

    def down(messages):
        raise ModelError("The primary model is overloaded.", retryable=True)

    def reply(messages):
        said = "\n".join(each.content for each in messages[1:])
        if paid := re.findall(r"\d+ euros are on their way\.", said):
            return f"That is done. {paid[-1]}"
        if "was denied" in said:
            return "I am sorry, that refund was not approved."
        if "kettle" not in said:
            return {"type": "tool_call", "tool": "find_order", "args": {"order": "A-17"}}
        return {"type": "tool_call", "tool": "refund", "args": {"order": "A-17", "euros": 20 if "half" in said else 40}}

    return [MockLLM([down], model="primary"), MockLLM([reply], model="backup")]
