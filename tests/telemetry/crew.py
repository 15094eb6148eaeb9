"""Three agents: `lead` asks `clerk`, who has a tool of `vault` run. As a script, it serves the one named."""

import asyncio
import sys

from protolink_bus import Agent, CapabilityPolicy, MockLLM, Task, Worker
from protolink_bus.telemetry import OTLP

OUTLINE = [
    (
        "invoke_agent lead",
        [
            "chat mock",
            (
                "invoke_agent clerk",
                [("invoke_agent clerk", [("invoke_agent vault", [("invoke_agent vault", ["execute_tool unlock"])])])],
            ),
            "chat mock",
        ],
    )
]


def crew(effect="allow"):
    ask = {"type": "agent_call", "agent": "clerk", "action": "infer", "prompt": "PRIVATE request"}
    lead = Agent("lead", llm=MockLLM([ask, "PRIVATE answer"]), delegates=["clerk"])
    clerk, vault = Agent("clerk"), Agent("vault", policy=CapabilityPolicy({"vault.open": effect}))

    @clerk.handler
    async def fetch(task, run):
        run.progress("PRIVATE progress")
        return (await run.call("vault", Task.create_tool_call("unlock", {"code": "PRIVATE code"}))).result

    @vault.tool(capabilities=["vault.open"])
    def unlock(code: str) -> str:
        return "PRIVATE gold"

    return lead, clerk, vault


if __name__ == "__main__":
    [agent] = [each for each in crew("require_approval") if each.name == sys.argv[1]]
    asyncio.run(Worker(agent, sinks=[OTLP()], lease=2).serve())
