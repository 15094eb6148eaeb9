"""An agent: a name, with tools, a model, a handler, or any mix of them."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import msgspec

from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.context import Budget
from protolink_bus.data.ids import check_name
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import to_json
from protolink_bus.errors import RejectedError, UsageError, suggest
from protolink_bus.llm import LLM, create_llm
from protolink_bus.loop import infer
from protolink_bus.loop.briefing import RETRIEVAL, Retrieval
from protolink_bus.loop.output import Output
from protolink_bus.loop.toolbox import RESERVED, asking_tool
from protolink_bus.memory.access import OWN_STORAGE, answering
from protolink_bus.mesh import Mesh
from protolink_bus.options import check_count, check_seconds
from protolink_bus.runtime.calls import call_tool
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.policy import Policy
from protolink_bus.storage import Storage
from protolink_bus.tools.tool import Tool, ToolSource, call_function

if TYPE_CHECKING:
    from protolink_bus.knowledge import Knowledge

F = TypeVar("F", bound=Callable[..., Any])

_CARD_FIELDS = frozenset(AgentCard.__struct_fields__) - {
    "name",
    "description",
    "skills",
    "replicas",
    "outdated_replicas",
}
_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "llm": (lambda value: isinstance(value, LLM), "a model, such as create_llm('ollama:gemma3') or MockLLM(replies)"),
    "system_prompt": (lambda value: isinstance(value, str), "text"),
    "storage": (lambda value: isinstance(value, Storage), "a Storage, such as SQLiteStorage(path)"),
    "policy": (lambda value: hasattr(value, "evaluate"), "a policy, such as CapabilityPolicy(rules)"),
    "budget": (lambda value: isinstance(value, Budget), "a Budget, such as Budget(max_steps=20)"),
    "approval_handler": (callable, "a function from a request to a decision"),
    "lifespan": (callable, "a function that gives an async context manager"),
}


class Agent:
    """A task that calls one of its tools runs that tool. Any other goes to the handler or, with none, to the model.

    `skills` is "auto" (every tool is listed), "fixed" (none is) or the list to show. `delegates` names the only agents
    that it may call, and `never_calls` any that it may not. `called_by` names the only agents that may call it.
    `budget` binds each of its tasks, with their descendants, whatever the caller asks for.
    `output` is the type or JSON Schema of its model's answers. `can_ask` lets the model put questions to the caller.
    Its conversations and state are on the bus, or in `storage`; with `remember=False` its model keeps no conversation.
    The remaining keyword arguments are fields of its `AgentCard`, such as `role`, `version` and `tags`.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        llm: LLM | str | None = None,
        system_prompt: str = "",
        override_system_prompt: bool = False,
        tools: Iterable[Tool | ToolSource | Callable[..., Any]] = (),
        delegates: Iterable["str | Agent"] | None = None,
        never_calls: Iterable["str | Agent"] = (),
        called_by: Iterable["str | Agent"] | None = None,
        output: Any = None,
        knowledge: "Knowledge | Sequence[Knowledge] | None" = None,
        retrieval: Retrieval = "auto",
        storage: Storage | None = None,
        remember: bool = True,
        can_ask: bool = False,
        max_result_chars: int | None = None,
        policy: Policy | None = None,
        approval_handler: Callable[..., Any] | None = None,
        approval_timeout: float | timedelta | None = None,
        budget: Budget | None = None,
        max_iterations: int = 25,
        max_depth: int = 10,
        max_concurrency: int | None = None,
        lifespan: Callable[..., Any] | None = None,
        skills: Literal["auto", "fixed"] | Sequence[AgentSkill] = "auto",
        **card: Any,
    ) -> None:
        check_name("An agent's name", name)
        for option in card.keys() - _CARD_FIELDS:
            known = {*inspect.signature(Agent).parameters, *_CARD_FIELDS}
            raise UsageError(f"An agent has no option {option!r}.{suggest(option, known)}")
        if isinstance(delegates, str) or (isinstance(skills, str) and skills not in ("auto", "fixed")):
            raise UsageError(f"For {name!r}, delegates is a list of names, and skills is 'auto', 'fixed' or a list.")
        try:
            listed = [] if isinstance(skills, str) else list(skills)
            self.card = msgspec.convert({"name": name, "description": description, "skills": listed, **card}, AgentCard)
        except msgspec.ValidationError as error:
            raise UsageError(f"The card of {name!r} is wrong: {error}.") from None
        self.name = name
        self.llm = create_llm(llm) if isinstance(llm, str) else llm
        self.system_prompt = system_prompt
        self.override_system_prompt = override_system_prompt
        self.delegates = None if delegates is None else _names(delegates)
        self.never_calls = _names(never_calls)
        self.called_by = None if called_by is None else _names(called_by)
        self.output = output
        self.knowledge = [*knowledge] if isinstance(knowledge, Sequence) else [knowledge] if knowledge else []
        self.retrieval = retrieval
        self.storage = storage
        self.remember = remember
        self.can_ask = can_ask
        self.max_result_chars = None if max_result_chars is None else check_count("max_result_chars", max_result_chars)
        self.policy = policy
        self.approval_handler = approval_handler
        self.approval_timeout = (
            None if approval_timeout is None else check_seconds("approval_timeout", approval_timeout)
        )
        self.budget = budget
        self.max_iterations = check_count("max_iterations", max_iterations)
        self.max_depth = check_count("max_depth", max_depth, 0)
        self.max_concurrency = None if max_concurrency is None else check_count("max_concurrency", max_concurrency)
        self.lifespan = lifespan
        self.tools: dict[str, Tool] = {}
        self._sources: list[ToolSource] = []
        self._lists_tools = skills == "auto"
        self._handler: Callable[..., Any] | None = None
        self._on_abort: Callable[..., Any] | None = None
        self._plugins: list[Callable[[Mesh], AbstractAsyncContextManager[Any]]] = []
        """What a worker keeps open beside the agent, once that takes tasks."""
        self._check_options()
        if storage is not None:
            self._plugins.append(partial(answering, name, storage))
        for each in (*(tools if isinstance(tools, Iterable) else [tools]), *self.knowledge):
            self.add_tool(each)

    def _check_options(self) -> None:
        problem = None
        if not all(isinstance(each, ToolSource) and hasattr(each, "tool") for each in self.knowledge):
            problem = "knowledge is a Knowledge, such as Knowledge('docs/'), or a list of them"
        elif self.retrieval not in RETRIEVAL:
            problem = f"retrieval is one of {', '.join(RETRIEVAL)}, not {self.retrieval!r}"
        elif self.retrieval == "required" and not self.knowledge:
            problem = "retrieval is required, so it needs knowledge="
        for option, (fits, wanted) in _KINDS.items():
            if (value := getattr(self, option)) is not None and not fits(value):
                problem = f"{option} is {wanted}, not a {type(value).__name__}"
        if problem:
            raise UsageError(f"For {self.name!r}, {problem}.")
        if self.output is not None:
            Output(self.output).verify()

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def add_tool(self, tool: Tool | ToolSource | Callable[..., Any]) -> None:
        if isinstance(tool, ToolSource):
            self._sources.append(tool)
        else:
            self._add(self.tools, tool if isinstance(tool, Tool) else Tool(tool))

    def _add(self, tools: dict[str, Tool], tool: Tool) -> None:
        if tool.name in tools or tool.name in RESERVED:
            raise UsageError(f"Agent {self.name!r} has a tool named {tool.name!r} already.")
        tools[tool.name] = tool

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(self, /, **options: Any) -> Callable[[F], F]: ...
    def tool(self, function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
        """Make a function one of this agent's tools, and leave it as it is. The options are `Tool`'s."""

        def add(function: F) -> F:
            self.add_tool(Tool(function, **options))
            return function

        return add if function is None else add(function)

    def handler(self, function: F) -> F:
        """Give this agent's tasks to `function(task, run)`, whose return value is the result."""
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise UsageError(f"The handler of {self.name!r} must take two arguments: (task, run).") from None
        self._handler = function
        return function

    def on_abort(self, function: F) -> F:
        """Call `function(task_id, results)` before a task ends without completing, to stop what it began elsewhere.

        `results` has the newest result of each finished step and tool, by name. A crash may repeat the call.
        """
        self._on_abort = function
        return function

    def served_agents(self) -> Iterable["Agent"]:
        return [self]

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[AgentCard, dict[str, Tool], Any]]:
        async with AsyncExitStack() as stack:
            resources = None
            if opener := self.lifespan:
                opener = asynccontextmanager(opener) if inspect.isasyncgenfunction(opener) else opener
                opened = opener(self) if inspect.signature(opener).parameters else opener()
                resources = await stack.enter_async_context(opened)
            if self.llm:
                await stack.enter_async_context(self.llm._in_use())
            if self.storage:
                stack.push_async_callback(self.storage.aclose)
                await self.storage.get("")  # a wrong address stops the worker at its start, and fails no task
            tools = dict(self.tools)
            for source in self._sources:
                for tool in await stack.enter_async_context(source.open()):
                    self._add(tools, tool)
            card = self._full_card(tools)
            if self.can_ask:
                self._add(tools, asking_tool())
            yield card, tools, resources

    def _full_card(self, tools: Mapping[str, Tool]) -> AgentCard:
        skills = [
            AgentSkill(name, each.description, each.input_schema, each.output_schema, [*each.tags], [*each.examples])
            for name, each in tools.items()
            if self._lists_tools
        ]
        answers = bool(self.llm or self._handler)
        capabilities = {
            "has_llm": self.llm is not None,
            "tool_calling": bool(tools),
            "supports_inference": answers,
            "streaming": True,
            "delegation": answers and self.delegates != (),
        }
        if self.storage:
            capabilities[OWN_STORAGE] = True
        card = msgspec.structs.replace(
            self.card, skills=self.card.skills + skills, capabilities=capabilities | self.card.capabilities
        )
        return msgspec.convert(to_json(card, f"The card of {self.name!r}"), AgentCard)

    async def _perform(self, task: Task, execution: Execution) -> dict[str, Any]:
        """Do a task, and give the payload of its completion."""
        if self.called_by is not None and not {*execution.context.agent_chain[-2:-1]} <= {*self.called_by}:
            raise RejectedError(f"Agent {self.name!r} takes no tasks from {execution.context.agent_chain[-2]!r}.")
        parts, tools = task.messages[-1].parts if task.messages else [], execution.host.tools
        calls = [_tool_call(part) for part in parts if part.type == "tool_call"]
        if calls and (self._handler is None or all(name in tools for name, _, _ in calls)):
            outputs = [Part.tool_output(id, await call_tool(execution, name, args)) for name, args, id in calls]
            return {"state": TaskState.COMPLETED, "artifacts": [Artifact(outputs)]}
        if self._handler is not None:
            if not execution.replay:  # the claim first, so that even a handler's own code runs in one place
                await execution.writer.stored()
                execution.check_open()
            known = {each.id for each in task.messages} | {each.id for each in task.artifacts}
            return _completion(await call_function(self._handler, task, execution.run), known)
        if self.llm is None:
            offer = f"Call one of its tools: {', '.join(tools)}." if tools else "It has no tools either."
            raise RejectedError(f"Agent {self.name!r} has no model or handler to read a prompt. {offer}")
        answer = to_json(await self._infer(execution, task, None, None), "The answer")
        return {"state": TaskState.COMPLETED, "artifacts": [Artifact([Part.infer_output(answer)])]}

    async def _infer(self, execution: Execution, task: Task, output: Any, instruction: str | None) -> Any:
        if self.llm is None:
            raise UsageError(f"Agent {self.name!r} has no model: give it llm=.")
        return await infer(execution, self.llm, task, output, instruction)


def _names(agents: Iterable[str | Agent] | Agent) -> tuple[str, ...]:
    agents = [agents] if isinstance(agents, str | Agent) else agents
    return tuple(getattr(each, "name", str(each)) for each in agents)


def _tool_call(part: Part) -> tuple[str, dict[str, Any], str | None]:
    content = part.content if isinstance(part.content, dict) else {}
    name, args = content.get("tool_name"), content.get("args", {})
    if not isinstance(name, str) or not isinstance(args, dict):
        raise RejectedError("A tool call needs a `tool_name`, and an object as its `args`.")
    return name, args, content.get("call_id")


def _completion(result: Any, known: set[str]) -> dict[str, Any]:
    """A handler may return any value, a part, an artifact, a message, or a task with new ones of those."""
    ending: dict[str, Any] = {"state": TaskState.COMPLETED}
    if isinstance(result, Task):
        artifacts = [each for each in result.artifacts if each.id not in known]
        extras = {"messages": [each for each in result.messages if each.id not in known], "metadata": result.metadata}
        ending |= to_json({name: value for name, value in extras.items() if value}, "The handler's result")
    elif isinstance(result, Artifact):
        artifacts = [result]
    else:
        artifacts = [Artifact(result.parts if isinstance(result, Message) else [Part.of(result)])]
    return ending | {"artifacts": msgspec.convert(to_json(artifacts, "The handler's result"), list[Artifact])}
