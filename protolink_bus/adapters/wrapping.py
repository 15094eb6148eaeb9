"""`wrap`: finds the adapter for an agent's framework, and makes an `Agent` of the two."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol, Unpack

from protolink_bus.adapters.options import Options
from protolink_bus.agent import Agent
from protolink_bus.agent_options import WrapOptions
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.task import Task
from protolink_bus.data.values import to_json
from protolink_bus.errors import RejectedError, UsageError
from protolink_bus.memory.conversations import REMEMBERS
from protolink_bus.run.run import Run

_ADAPTERS = {
    "pydantic_ai.AbstractAgent": "pydantic_ai",
    "agents.Agent": "openai_agents",
    "langgraph.Pregel": "langgraph",
}
"""The modules beside this one, by the package and the name of the class that each takes."""
_OF_OUR_LOOP = (
    "llm",
    "system_prompt",
    "override_system_prompt",
    "tools",
    "handoffs",
    "output",
    "knowledge",
    "max_iterations",
)


class Adapter(Protocol):
    """Runs one framework's agent. `wrap` constructs it once, with that agent and the `Options`."""

    async def answer(self, task: Task, run: Run) -> Any:
        """Run the agent on a task, and return the result. Like a handler, it starts from the top on each resume."""


def adapter_module(theirs: object) -> str | None:
    """It looks at names, so that no framework is imported but the one in use."""
    names = (f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in type(theirs).__mro__)
    return next((_ADAPTERS[name] for name in names if name in _ADAPTERS), None)


def wrap(
    theirs: Any,
    name: str,
    description: str = "",
    *,
    idempotent: Collection[str] = (),
    tool_capabilities: Mapping[str, Sequence[str]] | None = None,
    preview: Mapping[str, Callable[..., Any]] | None = None,
    reconcile: Mapping[str, Callable[..., Any]] | None = None,
    price: Mapping[str, Any] | None = None,
    deps: Callable[[Task, Run], Any] | None = None,
    run_options: Mapping[str, Any] | None = None,
    adapter: Callable[[Any, Options], Adapter] | None = None,
    **agent_options: Unpack[WrapOptions],
) -> Agent:
    """Make an `Agent` from a pydantic-ai agent, an OpenAI Agents SDK agent or a compiled LangGraph graph.

    `idempotent`, `tool_capabilities`, `preview` and `reconcile` set `Tool`'s options, by tool name. `deps(task, run)`
    returns the framework's dependencies or context, and `run_options` are passed to its run method. `price` is as in
    `run.call_model`. Other keyword arguments go to `Agent`, such as `policy` and `budget`.
    """
    if misplaced := [each for each in _OF_OUR_LOOP if each in agent_options]:
        raise UsageError(f"A wrapped agent keeps its own model, prompt and tools, so wrap takes no {misplaced[0]}.")
    if agent_options.get("middleware"):
        raise UsageError(
            "wrap cannot honour middleware: the agent's own framework talks to its model, validates its tools'"
            " arguments and tells the model of their errors. Use that framework's hooks, or policy= to guard tools."
        )
    if isinstance(idempotent, str) or any(isinstance(each, str) for each in (tool_capabilities or {}).values()):
        raise UsageError('Names come in lists: idempotent=["lookup"], tool_capabilities={"refund": ["money"]}.')
    if deps is not None and not callable(deps):
        raise UsageError("deps is a function of the task and the run: deps=lambda task, run: value.")
    if price is not None and not _is_price(price):
        raise UsageError('A price is for a million tokens: {"input": 2.5, "output": 10, "currency": "USD"}.')
    remembers = agent_options.get("remember", True)
    agent_options["capabilities"] = {"has_llm": True, REMEMBERS: remembers, **agent_options.get("capabilities", {})}
    agent = Agent(name, description, **agent_options)
    options = Options(
        frozenset(idempotent),
        tool_capabilities or {},
        preview or {},
        reconcile or {},
        price and {"currency": "USD", **price},
        deps,
        run_options or {},
        agent.remember,
    )
    adapted = (adapter or _adapter_for(theirs))(theirs, options)

    @agent.handler
    async def answer(task: Task, run: Run) -> Artifact:
        if task.messages and any(part.type == "tool_call" for part in task.messages[-1].parts):
            raise RejectedError(f"Agent {name!r} takes prompts. Its tools are its own framework's to call.")
        return Artifact([Part.infer_output(to_json(await adapted.answer(task, run), "The answer"))])

    return agent


def _is_price(price: Mapping[str, Any]) -> bool:
    costs = {name: cost for name, cost in price.items() if name != "currency"}
    is_known = {"input", "output"} <= costs.keys() <= {"input", "output", "cached", "cache_write"}
    return is_known and all(isinstance(cost, int | float) and 0 <= cost < float("inf") for cost in costs.values())


def _adapter_for(theirs: object) -> Callable[[Any, Options], Adapter]:
    if module := adapter_module(theirs):
        found: Callable[[Any, Options], Adapter] = import_module(f"{__package__}.{module}").adapt
        return found
    hint = " Call its compile() first." if hasattr(theirs, "compile") else ""
    raise UsageError(
        "wrap takes an agent of pydantic-ai or the OpenAI Agents SDK, or a compiled LangGraph graph,"
        f" not a {type(theirs).__name__}.{hint}"
    )
