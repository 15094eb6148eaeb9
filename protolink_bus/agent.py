"""An agent: a name, with tools, a model, a handler, or any mix of them."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, cast, get_args, overload

import msgspec

from protolink_bus.approvals import ApprovalHandler
from protolink_bus.data.card import Addressee, AgentCard, AgentSkill, CardOptions
from protolink_bus.data.context import Budget
from protolink_bus.data.ids import check_name
from protolink_bus.data.limits import Limit
from protolink_bus.errors import UsageError
from protolink_bus.llm import AGENT_CALL, LLM
from protolink_bus.llm.chat import AGENT_HANDOFF
from protolink_bus.llm.fallback import as_model
from protolink_bus.llm.output import Output
from protolink_bus.memory.access import Answering
from protolink_bus.options import check_count, check_known, check_seconds
from protolink_bus.plugins import Plugin
from protolink_bus.run.middleware import Middleware, hooks_of
from protolink_bus.run.policy import Policy
from protolink_bus.storage import Storage
from protolink_bus.tools.tool import Tool, ToolOptions, ToolSource

if TYPE_CHECKING:
    from protolink_bus.data.task import Task
    from protolink_bus.knowledge import Knowledge
    from protolink_bus.run.run import Run

F = TypeVar("F", bound=Callable[..., Any])
Handler = TypeVar("Handler", bound="Callable[[Task, Run], Any]")
OnAbort = TypeVar("OnAbort", bound=Callable[[str, dict[str, Any]], Any])
Retrieval = Literal["auto", "always", "required"]
RETRIEVAL: tuple[Retrieval, ...] = get_args(Retrieval)
"""From the mildest to the strictest."""
AGENT_SEARCH = "agent_search"
RESERVED = frozenset({AGENT_CALL, AGENT_SEARCH})
"""The names of the tools with which a model delegates."""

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
    Its model may pass the conversation on to one of `handoffs`.
    `budget` binds each of its tasks, with their descendants, whatever the caller asks for.
    `limits` bound how many of its tasks work or begin, over all its replicas.
    `llm` may be a list of a model and its backups. `middleware` has hooks round its models and tools.
    `output` is the type or JSON Schema of its model's answers. `can_ask` lets the model put questions to the caller.
    Its conversations and state are on the bus, or in `storage`; with `remember=False` its model keeps no conversation.
    The remaining keyword arguments are fields of its `AgentCard`, such as `role`, `version` and `tags`.
    """

    def __init__(
        self,
        name: str = "",
        description: str = "",
        *,
        llm: LLM | str | Sequence[LLM | str] | None = None,
        system_prompt: str = "",
        override_system_prompt: bool = False,
        tools: Iterable[Tool | ToolSource | Callable[..., Any]] = (),
        delegates: Iterable[Addressee] | None = None,
        handoffs: Iterable[Addressee] = (),
        never_calls: Iterable[Addressee] = (),
        called_by: Iterable[Addressee] | None = None,
        output: Any = None,
        knowledge: "Knowledge | Sequence[Knowledge] | None" = None,
        retrieval: Retrieval = "auto",
        storage: Storage | None = None,
        remember: bool = True,
        can_ask: bool = False,
        max_result_chars: int | None = None,
        middleware: Sequence[Middleware] = (),
        policy: Policy | None = None,
        approval_handler: ApprovalHandler | None = None,
        approval_timeout: float | timedelta | None = None,
        budget: Budget | None = None,
        max_iterations: int = 25,
        max_depth: int = 10,
        max_concurrency: int | None = None,
        limits: Limit | Sequence[Limit] = (),
        lifespan: Callable[..., Any] | None = None,
        skills: Literal["auto", "fixed"] | Sequence[AgentSkill] = "auto",
        **card: Unpack[CardOptions],
    ) -> None:
        check_known("An agent", ["card", *card] if isinstance(name, dict | AgentCard) else card, OPTIONS)
        check_name("An agent's name", name)
        if isinstance(delegates, str) or (isinstance(skills, str) and skills not in ("auto", "fixed")):
            raise UsageError(f"For {name!r}, delegates is a list of names, and skills is 'auto', 'fixed' or a list.")
        try:
            listed = [] if isinstance(skills, str) else list(skills)
            self.card = msgspec.convert({"name": name, "description": description, "skills": listed, **card}, AgentCard)
        except msgspec.ValidationError as error:
            raise UsageError(f"The card of {name!r} is wrong: {error}.") from None
        self.name = name
        self.llm = as_model(llm)
        self.system_prompt = system_prompt
        self.override_system_prompt = override_system_prompt
        self.delegates = None if delegates is None else _names(delegates)
        self.handoffs = _names(handoffs)
        self.never_calls = _names(never_calls)
        self.called_by = None if called_by is None else _names(called_by)
        self.output = output
        self.knowledge = [*knowledge] if isinstance(knowledge, Sequence) else [knowledge] if knowledge else []
        self.retrieval = retrieval
        self.storage = storage
        self.remember = remember
        self.can_ask = can_ask
        self.max_result_chars = None if max_result_chars is None else check_count("max_result_chars", max_result_chars)
        self._hooks = hooks_of(middleware)
        self.policy = policy
        self.approval_handler = approval_handler
        self.approval_timeout = (
            None if approval_timeout is None else check_seconds("approval_timeout", approval_timeout)
        )
        self.budget = budget
        self.max_iterations = check_count("max_iterations", max_iterations)
        self.max_depth = check_count("max_depth", max_depth, 0)
        self.max_concurrency = None if max_concurrency is None else check_count("max_concurrency", max_concurrency)
        self.limits = tuple(limits) if isinstance(limits, list | tuple) else (cast(Limit, limits),)
        self.lifespan = lifespan
        self.tools: dict[str, Tool] = {}
        self._sources: list[ToolSource] = []
        self._lists_tools = skills == "auto"
        self._handler: Callable[..., Any] | None = None
        self._is_handler_idempotent = False
        self._on_abort: Callable[..., Any] | None = None
        self._plugins: list[Plugin] = []
        self._check_options()
        if storage is not None:
            self._plugins.append(Answering(name, storage))
        for each in (*(tools if isinstance(tools, Iterable) else [tools]), *self.knowledge):
            self.add_tool(each)

    def _check_options(self) -> None:
        problem = None
        if not all(isinstance(each, ToolSource) and hasattr(each, "tool") for each in self.knowledge):
            problem = "knowledge is a Knowledge, such as Knowledge('docs/'), or a list of them"
        elif not all(isinstance(each, Limit) for each in self.limits):
            problem = "limits is a list such as [Limit(concurrency=5, per='tenant'), Limit(rate=60, period=60)]"
        elif self.retrieval not in RETRIEVAL:
            problem = f"retrieval is one of {', '.join(RETRIEVAL)}, not {self.retrieval!r}"
        elif self.retrieval == "required" and not self.knowledge:
            problem = "retrieval is required, so it needs knowledge="
        elif self.handoffs and (self.llm is None or self.name in self.handoffs):
            problem = "handoffs names the other agents to which its model may pass a conversation, and needs llm="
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
        """Add a function, a `Tool`, or a source of tools such as an `MCPServer`."""
        if isinstance(tool, ToolSource):
            self._sources.append(tool)
        else:
            self._add(self.tools, tool if isinstance(tool, Tool) else Tool(tool))

    def _add(self, tools: dict[str, Tool], tool: Tool) -> None:
        if tool.name in tools or tool.name in RESERVED or (self.handoffs and tool.name == AGENT_HANDOFF):
            raise UsageError(f"Agent {self.name!r} has a tool named {tool.name!r} already.")
        tools[tool.name] = tool

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, function: F | None = None, /, **options: Unpack[ToolOptions]) -> F | Callable[[F], F]:
        """Make a function one of this agent's tools, and leave it as it is. The options are `Tool`'s."""

        def add(function: F) -> F:
            self.add_tool(Tool(function, **options))
            return function

        return add if function is None else add(function)

    @overload
    def handler(self, function: Handler, *, idempotent: bool = False) -> Handler: ...
    @overload
    def handler(self, *, idempotent: bool = False) -> Callable[[Handler], Handler]: ...
    def handler(self, function: Callable[..., Any] | None = None, *, idempotent: bool = False) -> Any:
        """Give this agent's tasks to `function(task, run)`, whose return value is the result.

        A sync function is one effect: if a crash cuts it short, it is run again only if it is `idempotent`.
        """
        if function is None:
            return partial(self.handler, idempotent=idempotent)
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise UsageError(f"The handler of {self.name!r} must take two arguments: (task, run).") from None
        self._handler, self._is_handler_idempotent = function, idempotent
        return function

    def on_abort(self, function: OnAbort) -> OnAbort:
        """Call `function(task_id, results)` before a task ends without completing, to stop what it began elsewhere.

        `results` has the newest result of each finished step and tool, by name. A crash may repeat the call.
        """
        self._on_abort = function
        return function

    def served_agents(self) -> Iterable["Agent"]:
        return [self]


OPTIONS = _CARD_FIELDS | inspect.signature(Agent).parameters.keys() - {"card"}


def _names(agents: Iterable[Addressee] | Agent) -> tuple[str, ...]:
    agents = [agents] if isinstance(agents, str | Agent) else agents
    return tuple(getattr(each, "name", str(each)) for each in agents)
