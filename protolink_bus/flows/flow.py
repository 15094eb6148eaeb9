"""What all flows share: each is a member for other flows, and a handler for an agent of its own."""

import inspect
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from typing import Any, Unpack

from msgspec import structs

from protolink_bus.agent import OPTIONS, Agent
from protolink_bus.agent_options import FlowOptions
from protolink_bus.client.client import ClientOptions
from protolink_bus.data.content import Artifact, Message
from protolink_bus.data.ids import new_id
from protolink_bus.data.task import Task, TaskState
from protolink_bus.errors import UsageError
from protolink_bus.flows.chat import Chat
from protolink_bus.flows.guidance import Cards, profile
from protolink_bus.flows.members import AgentNode, Node
from protolink_bus.flows.mermaid import TERMINAL, Drawing, Figure
from protolink_bus.flows.step import Step
from protolink_bus.flows.visit import DECISIONS, OUTPUT_OF, Output, Visit
from protolink_bus.llm import LLM
from protolink_bus.options import check_known
from protolink_bus.run.run import Run

MAX_NESTING = 100
_LIMITS = frozenset(
    {
        "policy",
        "budget",
        "approval_handler",
        "approval_timeout",
        "delegates",
        "never_calls",
        "called_by",
        "lifespan",
        "llm",
        "tools",
    }
)
"""Options that bind an agent's own tasks. A nested flow that has one is therefore called, not run in line."""


class ExecuteOptions(ClientOptions, total=False):
    url: str | None


class Flow(Node):
    """With a `name`, a worker serves it like an agent; the remaining keyword arguments are that `Agent`'s.

    `inject_context=False` stops telling its steps, at any depth, who reads their output, and `remember=False`
    keeps them from remembering the earlier turns of a conversation.
    """

    llm: LLM | None = None
    _is_router = False

    def __init__(
        self,
        *,
        name: str | None = None,
        description: str = "",
        inject_context: bool = True,
        **options: Unpack[FlowOptions],
    ) -> None:
        if misplaced := sorted(options.keys() & {"output", "retries", "timeout"}):
            owner = "the agent of its last step" if misplaced[0] == "output" else "a Step"
            raise UsageError(f"A flow has no option {misplaced[0]!r}: give it to {owner}.")
        if not options.keys() <= OPTIONS:
            own = {*inspect.signature(type(self)).parameters, "inject_context"} - {"options"}
            check_known("A flow", options, OPTIONS | own)
        self.name, self.description, self.inject_context = name, description, inject_context
        self._label = name or type(self).__name__.strip("_").lower()
        self._options: dict[str, Any] = {"role": "flow", **options}
        self._agent = self._as_agent(self._label if name is None else name)
        self._has_own_task = not _LIMITS.isdisjoint(options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.name is None else repr(self.name)})"

    @abstractmethod
    def _steps(self) -> Iterable[Step]: ...

    @abstractmethod
    async def _walk(self, visit: Visit) -> Output: ...

    @abstractmethod
    def _sketch(self, drawing: Drawing) -> Figure: ...

    def _check(self) -> None:
        if not list(self._steps()):
            raise UsageError(f"{self!r} has no members.")

    # Running

    async def execute(self, task: Task | str, **settings: Unpack[ExecuteOptions]) -> Task:
        """Run it now, serving its `Agent` members meanwhile, and give the task once it has ended.

        The keyword arguments are `AgentClient`'s. If no bus is named and none is needed, it runs in memory.
        """
        from protolink_bus.worker.one_task import execute

        nodes = self._nodes()
        self_contained = all(each.agent for each in nodes if isinstance(each, AgentNode))
        # With no name there is no conversation that anybody could go on with, or delete.
        entry = self._agent if self.name else self._as_agent(f"flow-{new_id()}", advertised=False, remember=False)
        return await execute(entry, _agents(nodes), task, self_contained, dict(settings))

    async def handle(self, task: Task, run: Run) -> Task:
        """Run it as part of another agent's handler. Gives the task with all that its members produced."""
        host = run._agent
        remembers = run.context.in_conversation and isinstance(host, Agent) and host.remember and not run._is_in_step
        # Another agent's handler may yet change the output.
        visit = Visit.first(task, run).replace(last=host is self._agent, remembers=remembers)
        if remembers and host is self._agent and self._has_router:
            visit = visit.replace(chat=await Chat.open(run, visit.request))
        trail = visit.trail
        try:
            output = await self._walk(self._entered(visit))
        except Exception:
            for artifact in trail.artifacts.values():
                run.artifact(artifact)
            raise
        if visit.chat:
            visit.chat.close(Message("agent", output.parts))
        artifacts = list(trail.artifacts.values())
        if artifacts and artifacts[-1].parts is output.parts:
            own = {key: value for key, value in artifacts[-1].metadata.items() if key != OUTPUT_OF}
            result = structs.replace(artifacts.pop(), kind="result", metadata=own)
        else:
            result = Artifact(output.parts)
        return structs.replace(
            task,
            state=TaskState.COMPLETED,
            messages=[*task.messages, *trail.messages.values()],
            artifacts=[*task.artifacts, *artifacts, result],
            metadata=task.metadata | ({DECISIONS: trail.decisions} if trail.decisions else {}),
        )

    @cached_property
    def _has_router(self) -> bool:
        return any(isinstance(each, Flow) and each._is_router for each in self._nodes())

    async def _run(self, visit: Visit) -> Output:
        if self._has_own_task:
            return await AgentNode(self._label)._run(visit)
        return await self._walk(self._entered(visit))

    def _entered(self, visit: Visit) -> Visit:
        guidance = visit.guidance if self.inject_context else None
        return visit.replace(guidance=guidance, remembers=visit.remembers and self._agent.remember)

    # Serving

    def _as_agent(self, name: str, **card: Any) -> Agent:
        agent = Agent(name, self.description, **self._options | card)
        agent.handler(self.handle)
        agent._plugins.append(self)
        return agent

    @asynccontextmanager
    async def attach(self, mesh: object) -> AsyncIterator[None]:
        """As its agent's plugin, it keeps its routers' models open."""
        async with AsyncExitStack() as stack:
            for node in self._nodes():
                if isinstance(node, Flow) and node.llm:
                    await stack.enter_async_context(node.llm._in_use())
            yield

    def served_agents(self) -> Iterable[Agent]:
        """Its own agent if it has a name, and those of the agents and named flows in it."""
        if not (agents := _agents(self._nodes())):
            raise UsageError(f"A worker has nothing to serve in {self!r}: give the flow a name=.")
        return agents

    def validate(self) -> None:
        """Raise `UsageError` for a mistake in it or in a nested flow. Serving, running and drawing begin with this."""
        self._nodes()

    def _nodes(self) -> list[Node]:
        """Itself and all that is in it, checked."""
        depths: dict[Node, int] = {}

        def enter(node: Node, above: tuple[Flow, ...]) -> None:
            if node in above:
                raise UsageError(f"{node!r} contains itself. For a loop, use a Graph.")
            if len(above) > MAX_NESTING:
                raise UsageError(f"Flows can be nested {MAX_NESTING} deep, and {self!r} goes deeper.")
            if depths.get(node, -1) < len(above):
                depths[node] = len(above)
                if isinstance(node, Flow):
                    node._check()
                    if above and node._has_own_task and node.name is None:
                        raise UsageError(f"{node!r} has an agent's options, so as a member it needs a name=.")
                    for step in node._steps():
                        enter(step.node, (*above, node))

        enter(self, ())
        return list(depths)

    # Describing

    def mermaid(self) -> str:
        """A Mermaid flowchart of it."""
        self.validate()
        drawing = Drawing()
        start, figure = drawing.node("start", TERMINAL), self._sketch(drawing)
        drawing.link(start.exits, figure.entry)
        drawing.link(figure.exits, drawing.node("end", TERMINAL).entry)
        return str(drawing)

    def _draw(self, drawing: Drawing, label: str) -> Figure:
        with drawing.box(label) if self.name or label != self._label else nullcontext():
            return self._sketch(drawing)

    def _profile(self, cards: Cards) -> str:
        members = ", ".join(dict.fromkeys(step.name for step in self._steps()))
        return profile("flow", self._label, self.description or f"It is made of {members}.")


def _agents(nodes: list[Node]) -> list[Agent]:
    named = [each._agent for each in nodes if isinstance(each, Flow) and each.name]
    return list(dict.fromkeys([*named, *(each.agent for each in nodes if isinstance(each, AgentNode) and each.agent)]))
