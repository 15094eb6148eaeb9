"""What a model is told: who it is, its tools, and the agents that it may call."""

from typing import Any

from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.values import as_text
from protolink_bus.llm import AGENT_CALL, ToolSpec
from protolink_bus.runtime.host import Host

DELEGATION = ToolSpec(
    AGENT_CALL,
    "Give work to another agent: a prompt (action 'infer'), or a call of one of its tools (action 'tool_call').",
    {
        "type": "object",
        "properties": {
            "agent": {"type": "string", "description": "The agent's name."},
            "action": {"type": "string", "enum": ["infer", "tool_call"]},
            "prompt": {"type": "string", "description": "For 'infer': all that the agent needs to know."},
            "tool": {"type": "string", "description": "For 'tool_call': the name of its tool."},
            "args": {"type": "object", "description": "For 'tool_call': the tool's arguments."},
        },
        "required": ["agent", "action"],
    },
)


async def prepare(host: Host, instruction: str | None) -> dict[str, Any]:
    """The part of a request that depends on the registry, and so is recorded."""
    agent, roster = host.agent, await _roster(host)
    if agent.override_system_prompt:
        sections = [agent.system_prompt]
    else:
        who = f"You are {agent.name}, an agent. {agent.card.description}".strip()
        sections = [who, agent.system_prompt, roster]
    return {"system": "\n\n".join(filter(None, [*sections, instruction])), "delegates": bool(roster)}


def tool_specs(host: Host, delegates: bool) -> tuple[ToolSpec, ...]:
    """The same tuple each time, so that what models derive from it is cached."""
    if "tools" not in host.cache:
        own = tuple(ToolSpec(name, tool.description, tool.input_schema) for name, tool in host.tools.items())
        host.cache["tools"] = (own, (*own, DELEGATION))
    specs: tuple[ToolSpec, ...] = host.cache["tools"][delegates]
    return specs


async def _roster(host: Host) -> str:
    agent = host.agent
    if agent.delegates == ():
        return ""
    cards = await host.mesh.registry.cards()
    if host.cache.get("roster", (None,))[0] is not cards:
        wanted = [
            card
            for name, card in cards.items()
            if card.replicas
            and name != agent.name
            and (card.advertised if agent.delegates is None else name in agent.delegates)
        ]
        lines = [f"You can give work to these agents with {AGENT_CALL}:", *map(_describe, wanted)]
        host.cache["roster"] = (cards, "\n".join(lines) if wanted else "")
    roster: str = host.cache["roster"][1]
    return roster


def _describe(card: AgentCard) -> str:
    takes = "" if card.capabilities.get("supports_inference") else " It takes only tool calls."
    return "\n".join([f"- {card.name}: {card.description}{takes}", *map(_describe_skill, card.skills)])


def _describe_skill(skill: AgentSkill) -> str:
    if skill.input_schema is None:
        return f"  - skill {skill.id}: {skill.description}"
    return f"  - tool {skill.id}: {skill.description} Arguments: {as_text(skill.input_schema)}"
