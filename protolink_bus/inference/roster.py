"""The agents that a model may call: a list in its prompt, and a search for when they do not all fit there."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from protolink_bus.agent import AGENT_SEARCH, Agent
from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.values import as_text
from protolink_bus.llm import AGENT_CALL, ToolSpec

MAX_BYTES = 12_000
_BRIEF_CHARS = 200
_FOUND = 5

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
SEARCH = ToolSpec(
    AGENT_SEARCH,
    "Find agents by name or by what they do, and see their tools.",
    {"type": "object", "properties": {"query": {"type": "string", "description": "Key words."}}, "required": ["query"]},
)


class Roster:
    def __init__(self, cards: list[AgentCard], max_bytes: int) -> None:
        self._cards = cards
        heading = f"You can give work to these agents with {AGENT_CALL}:"
        lines = _fitting(map(_describe, cards), max_bytes)
        self.abridged = len(lines) < len(cards)
        if self.abridged:
            lines = _fitting(map(_mention, cards), max_bytes)
            if len(lines) < len(cards):  # the model must search anyway, so a long sample only costs tokens
                lines = _fitting(lines, max_bytes // 4)
            others = f"{len(cards) - len(lines)} more agents, and for " if len(lines) < len(cards) else ""
            lines.append(f"Use {SEARCH.name} for {others}each agent's details and tools.")
        self.text = "\n".join([heading, *lines]) if cards else ""

    def search(self, query: str) -> str:
        """Rare words count for most, and an agent's own name for more than those."""
        scores = Counter[int]()
        for word in _words(query):
            for index in (found := self._index.get(word, ())):
                scores[index] += round(1000 * math.log(1 + len(self._cards) / len(found)))
        scores.update({index: 10**6 for index, card in enumerate(self._cards) if card.name in query.split()})
        best = sorted(scores, key=lambda index: (-scores[index], index))[:_FOUND]
        return "\n".join(_describe(self._cards[index]) for index in best) or "No agent matches. Try other words."

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        index: dict[str, list[int]] = {}
        for position, card in enumerate(self._cards):
            skills = [f"{skill.id} {skill.description} {' '.join(skill.tags)}" for skill in card.skills]
            for word in _words(" ".join([card.name, card.description, card.role, *card.tags, *skills])):
                index.setdefault(word, []).append(position)
        return index


def roster_of(agent: Agent, cards: Mapping[str, AgentCard]) -> Roster:
    wanted = [
        card
        for name, card in cards.items()
        if card.replicas
        and name != agent.name
        and name not in agent.never_calls
        and (card.advertised if agent.delegates is None else name in agent.delegates)
    ]
    window = agent.llm and agent.llm.context_window  # as bytes, that is about a quarter of it
    return Roster(wanted, min(window or MAX_BYTES, MAX_BYTES))


def _words(text: str) -> set[str]:
    """Cut to their stems, roughly, so that "translate" finds "translates" and "translation"."""
    return {
        word if word[-1].isdigit() else word.removesuffix("s")[:6] for word in re.findall(r"[^\W_]+", text.casefold())
    }


def _fitting(lines: Iterable[str], room: int) -> list[str]:
    taken = []
    for line in lines:
        if (room := room - len(line.encode()) - 1) < 0:
            break
        taken.append(line)
    return taken


def _mention(card: AgentCard) -> str:
    return f"- {card.name}: {card.description[:_BRIEF_CHARS]}{'…' * (len(card.description) > _BRIEF_CHARS)}"


def _describe(card: AgentCard) -> str:
    takes = "" if card.capabilities.get("supports_inference") else " It takes only tool calls."
    return "\n".join([f"- {card.name}: {card.description}{takes}", *map(_describe_skill, card.skills)])


def _describe_skill(skill: AgentSkill) -> str:
    if skill.input_schema is None:
        return f"  - skill {skill.id}: {skill.description}"
    return f"  - tool {skill.id}: {skill.description} Arguments: {as_text(skill.input_schema)}"
