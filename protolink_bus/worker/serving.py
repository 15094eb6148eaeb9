"""Opening an agent: its lifespan, its model, its storage and its tool sources."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Protocol

import msgspec

from protolink_bus.agent import RESERVED, Agent
from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.values import to_json
from protolink_bus.engine.environment import Environment
from protolink_bus.inference import Inference
from protolink_bus.inference.toolbox import asking_tool
from protolink_bus.memory.access import OWN_STORAGE
from protolink_bus.memory.conversations import REMEMBERS
from protolink_bus.mesh.limits import LIMITS
from protolink_bus.mesh.registry import READS_SIGNALS
from protolink_bus.run.task import ServedAgent
from protolink_bus.tools.tool import Tool
from protolink_bus.tools.toolset import ChangingTools, Toolset


class Servable(Protocol):
    """An agent, or something made of agents, such as a flow."""

    def served_agents(self) -> Iterable[Agent]: ...


@asynccontextmanager
async def opened(agent: Agent, environment: Callable[[AgentCard], Environment]) -> AsyncIterator[ServedAgent]:
    async with AsyncExitStack() as stack:
        resources = None
        if opener := agent.lifespan:
            opener = asynccontextmanager(opener) if inspect.isasyncgenfunction(opener) else opener
            lifespan = opener(agent) if inspect.signature(opener).parameters else opener()
            resources = await stack.enter_async_context(lifespan)
        if agent.llm:
            await stack.enter_async_context(agent.llm._in_use())
        if agent.storage:
            stack.push_async_callback(agent.storage.aclose)
            await agent.storage.get("")  # a wrong address stops the worker at its start, and fails no task
        tools = Toolset(agent.tools, RESERVED)
        for source in agent._sources:
            for tool in (listed := await stack.enter_async_context(source.open())):
                agent._add(tools, tool)
            if isinstance(listed, ChangingTools):
                tools.follow(listed)
        card, asking = _full_card(agent, tools), asking_tool() if agent.can_ask else None
        if asking:
            agent._add(tools, asking)
        served = ServedAgent(agent, card, tools, resources, Inference(agent, tools).infer, environment(card))

        def renew_card() -> None:
            served.card = _full_card(agent, {name: each for name, each in tools.items() if each is not asking})

        tools.on_change = renew_card
        yield served


def _full_card(agent: Agent, tools: Mapping[str, Tool]) -> AgentCard:
    skills = [
        AgentSkill(name, each.description, each.input_schema, each.output_schema, [*each.tags], [*each.examples])
        for name, each in tools.items()
        if agent._lists_tools
    ]
    answers = bool(agent.llm or agent._handler)
    capabilities: dict[str, Any] = {
        "has_llm": agent.llm is not None,
        "tool_calling": bool(tools),
        "supports_inference": answers,
        "streaming": True,
        "delegation": answers and agent.delegates != (),
        READS_SIGNALS: True,
    }
    if agent.llm and agent.remember and not agent._handler:
        capabilities[REMEMBERS] = True
    if agent.limits:
        capabilities[LIMITS] = msgspec.to_builtins(agent.limits)
    if agent.storage:
        capabilities[OWN_STORAGE] = True
    card = msgspec.structs.replace(
        agent.card, skills=agent.card.skills + skills, capabilities=capabilities | agent.card.capabilities
    )
    return msgspec.convert(to_json(card, f"The card of {agent.name!r}"), AgentCard)
