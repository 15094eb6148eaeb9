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
    """Make a function `ask_NAME(prompt)` to give to another framework as a tool.

    It delegates the prompt to `agent`, and returns the answer, or the error message if that task fails.
    """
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
    """Whether `agent_tool` made this function.

    Such a tool has no side effect of its own, so it may run again, and its task can park while the child works.
    """
    return inspect.isfunction(function) and function in _made
