"""Which model each agent gets."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from protolink_bus import MockLLM, create_llm
from protolink_bus.llm import LLM, ChatMessage

SCRIPTED = "scripted"


def chosen_for(agent: str) -> str:
    """PLANNER_LLM or ORCHESTRATOR_LLM, else LLM_PROVIDER: a provider, or provider:model."""
    chosen = (os.environ.get(f"{agent.upper()}_LLM") or os.environ.get("LLM_PROVIDER") or SCRIPTED).strip()
    return SCRIPTED if chosen.lower() in (SCRIPTED, "mock") else chosen


def model_for(agent: str, offline: Callable[[list[ChatMessage]], Any]) -> LLM:
    if (chosen := chosen_for(agent)) != SCRIPTED:
        return create_llm(chosen)
    pause = float(os.environ.get("SCRIPTED_PAUSE") or 0)  # seconds, so that a viewer can follow

    async def reply(messages: list[ChatMessage]) -> Any:
        await asyncio.sleep(pause)
        return await asyncio.to_thread(offline, messages)

    return MockLLM(reply, model=SCRIPTED)
