"""What can stand in a flow. Other flows can; here are the other two kinds, an agent and a function."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.data.annotations import returns_of
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.failure import without_details
from protolink_bus.data.ids import check_name
from protolink_bus.data.results import Recorded, as_fields, record
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import FlowError
from protolink_bus.flows import mermaid
from protolink_bus.flows.guidance import Cards, listing, profile
from protolink_bus.flows.parameters import Parameters, as_data
from protolink_bus.flows.visit import DECISIONS, Output, Visit

ROUTING = "routing"
"""In the metadata of a served router's card: what the step before it must be told."""
_ARTIFACT = "$artifact"
_ANSWERED = ("action.completed", "action.failed")


class Node(ABC):
    _label: str

    @abstractmethod
    async def _run(self, visit: Visit) -> Output: ...

    @abstractmethod
    def _profile(self, cards: Cards) -> str:
        """Who it is, in a line."""

    def _as_reader(self, cards: Cards) -> str:
        """Who reads what it is given, and what they expect."""
        return self._profile(cards)

    @abstractmethod
    def _draw(self, drawing: mermaid.Drawing, label: str) -> mermaid.Figure: ...


class AgentNode(Node):
    def __init__(self, agent: Agent | str, tool: str | None = None) -> None:
        self.agent = agent if isinstance(agent, Agent) else None
        self._label = agent.name if isinstance(agent, Agent) else agent
        self._tool = tool
        check_name("A member's name", self._label)

    async def _run(self, visit: Visit) -> Output:
        task = visit.task() if self._tool is None else self._tool_call(self._tool, visit)
        place = as_text(list(visit.path)) if visit.remembers else False
        chat = visit.chat if visit.is_routed and self._tool is None and visit.previous is None else None
        if chat and place:
            task.messages = [*await chat.unseen_by(self._label, str(place)), *task.messages]
        child = await visit.run.call(self._label, task, remember=place)
        if chat and place:
            chat.was_seen_by(str(place))
        made, said = child.artifacts[len(task.artifacts) :], child.messages[len(task.messages) :]
        visit.trail.add(visit.path[-1], made, said)
        visit.trail.decisions += child.metadata.get(DECISIONS, [])
        results = [each.parts for each in made if each.kind == "result" and each.parts]
        parts = (results or [each.parts for each in said] or [[]])[-1]
        used_tools = child.usage and child.usage.steps > child.usage.llm_calls > 0
        if used_tools and any(_may_name_a_route(each.content) for each in parts):
            return Output(visit.path[-1], parts, visit.input + await self._tool_results(visit, child))
        return Output(visit.path[-1], parts, visit.input)

    async def _tool_results(self, visit: Visit, child: Task) -> list[Part]:
        """What its model was told by tools and delegates, as far as a quotation of that could pass for a route."""

        async def work() -> list[Any]:
            done = (
                without_details(each.payload) for each in await visit.run._events_of(child) if each.type in _ANSWERED
            )
            return list(filter(_may_name_a_route, (each.get("result", each.get("failure")) for each in done)))

        found = await visit.run._record("sources", work)
        return [Part.of(each) for each in found]

    def _tool_call(self, tool: str, visit: Visit) -> Task:
        if not isinstance(args := as_data(visit.value), dict):
            raise FlowError(f"The tool {tool!r} needs a JSON object of arguments, and got: {as_text(args)[:200]}")
        return Task.create_tool_call(tool, args)

    def _profile(self, cards: Cards) -> str:
        card = cards.get(self._label) or (self.agent and self.agent.card)
        return profile("agent", self._label, card.description if card else None)

    def _as_reader(self, cards: Cards) -> str:
        text, card = self._profile(cards), cards.get(self._label)
        if self._tool is not None:
            schemas = [as_text(each.input_schema) for each in (card.skills if card else []) if each.id == self._tool]
            wanted = f'Answer with only the arguments of its tool "{self._tool}", as a JSON object.'
            return "\n".join([text, wanted, *schemas])
        if card and ROUTING in card.metadata:
            return as_text(card.metadata[ROUTING])
        if card and card.input_formats != ("text/plain",):
            text += f"\nIt accepts {', '.join(card.input_formats)}."
        if card and card.skills:
            text += "\nIts skills:" + listing(profile("skill", each.id, each.description) for each in card.skills)
        return text

    def _draw(self, drawing: mermaid.Drawing, label: str) -> mermaid.Figure:
        return drawing.node(label if self._tool is None else f"{label}.{self._tool}", mermaid.AGENT)


class FunctionNode(Node):
    """Its first parameter gets the previous output; one called `task` gets the task, and one called `run` the run."""

    def __init__(self, function: Callable[..., Any], idempotent: bool, capabilities: Sequence[str]) -> None:
        self._function, self._idempotent, self._capabilities = function, idempotent, capabilities
        inner = function.func if isinstance(function, partial) else function
        self._label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self._description = (inspect.getdoc(inner) or "").partition("\n\n")[0]
        self._parameters = Parameters(function, self._label)

    async def _run(self, visit: Visit) -> Output:
        async def call(_: Any) -> Recorded:  # the input is part of the step's identity
            args, kwargs = self._parameters.fill(visit)
            return await awaited(self._function(*args, **kwargs))

        def call_in_thread(_: Any) -> Recorded:
            args, kwargs = self._parameters.fill(visit)
            result = self._function(*args, **kwargs)
            return awaited(result) if inspect.isawaitable(result) else _recordable(result, returns, name)

        async def awaited(result: Awaitable[Any]) -> Any:
            return _recordable(await result, returns, name)

        name, options = visit.path[-1], {"idempotent": self._idempotent, "capabilities": self._capabilities}
        returns = returns_of(self._function)
        body = call if inspect.iscoroutinefunction(self._function) else call_in_thread
        recorded = await visit.run.step(name, body, visit.value, **options)
        result = as_fields(recorded)["result"]
        made = msgspec.convert(result[_ARTIFACT], Artifact) if _is_wrapped(result) else Artifact([Part.of(result)])
        visit.trail.add(name, [made])
        returned = None if returns is Any or _is_wrapped(result) else (recorded, returns)
        return Output(name, made.parts, visit.input, returned)

    def _profile(self, cards: Cards) -> str:
        return profile("function", self._label, self._description)

    def _as_reader(self, cards: Cards) -> str:
        schemas = [as_text(schema)] if (schema := self._parameters.schema) else []
        return "\nAnswer with only JSON that fits this schema: ".join([self._profile(cards), *schemas])

    def _draw(self, drawing: mermaid.Drawing, label: str) -> mermaid.Figure:
        return drawing.node(label, mermaid.FUNCTION)


def _may_name_a_route(value: Any) -> bool:
    return re.search(r"route\s*:|route_key", as_text(value), re.IGNORECASE) is not None


def _recordable(result: Any, returns: Any, name: str) -> Any:
    """A plain value as it is, so that a person can settle the step with one. Anything richer as an artifact."""
    if isinstance(result, Task):
        result = result.messages[-1] if result.result is None and result.messages else result.result
        returns = Any
    if isinstance(result, Message):
        result = Artifact(result.parts)
    elif isinstance(result, Part | bytes):
        result = Artifact([Part.of(result)])
    elif not isinstance(result, Artifact):
        result = record(result, returns, name)
        if _is_wrapped(plain := as_fields(result)["result"]):
            result = Artifact([Part.json(plain)])
    return {_ARTIFACT: result} if isinstance(result, Artifact) else result


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, dict) and _ARTIFACT in value
