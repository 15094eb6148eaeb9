"""An agent of the mesh as a plain function, which any framework takes for a tool."""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakSet

from protolink_bus.agent import Agent
from protolink_bus.data.values import as_text
from protolink_bus.errors import TaskFailedError
from protolink_bus.run.run import current_run

_made: WeakSet[Callable[..., Any]] = WeakSet()


def agent_tool(agent: Agent | str, description: str = "") -> Callable[[str], Awaitable[str]]:
    """A function `ask_NAME(prompt)` that delegates to the agent, and gives its answer or why there is none."""
    name = agent if isinstance(agent, str) else agent.name

    async def ask(prompt: str) -> str:
        try:
            return as_text((await current_run().call(name, prompt)).result)
        except TaskFailedError as error:
            return str(error)

    about = description or ("" if isinstance(agent, str) else agent.card.description)
    ask.__name__ = ask.__qualname__ = f"ask_{re.sub(r'[^A-Za-z0-9_]', '_', name)}"[:64]
    ask.__doc__ = f"Give a task to the agent {name}, and get its answer. {about}".strip()
    _made.add(ask)
    return ask


def is_agent_tool(function: object) -> bool:
    """Such a tool has no effect of its own, so it may run again, and its task can park while the child works."""
    return inspect.isfunction(function) and function in _made
