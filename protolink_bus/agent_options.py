"""`Agent`'s keywords as types, for all that pass them on. They come in groups, since some take a name for themselves.

A new option is one line here, usually in `_Common`. `tests/types` fails until it has that line.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from protolink_bus.agent import Retrieval
from protolink_bus.approvals import ApprovalHandler
from protolink_bus.data.card import Addressee, AgentSkill, CardOptions
from protolink_bus.data.context import Budget
from protolink_bus.data.limits import Limit
from protolink_bus.llm import LLM
from protolink_bus.run.middleware import Middleware
from protolink_bus.run.policy import Policy
from protolink_bus.storage import Storage
from protolink_bus.tools.tool import Tool, ToolSource

if TYPE_CHECKING:
    from protolink_bus.knowledge import Knowledge


class _Common(CardOptions, total=False):
    never_calls: Iterable[Addressee]
    called_by: Iterable[Addressee] | None
    retrieval: Retrieval
    storage: Storage | None
    remember: bool
    can_ask: bool
    max_result_chars: int | None
    policy: Policy | None
    approval_handler: ApprovalHandler | None
    approval_timeout: float | timedelta | None
    budget: Budget | None
    limits: Limit | Sequence[Limit]
    max_depth: int
    skills: Literal["auto", "fixed"] | Sequence[AgentSkill]


class _OfOurLoop(TypedDict, total=False):
    """A wrapped agent has a loop of its own."""

    system_prompt: str
    override_system_prompt: bool
    tools: Iterable[Tool | ToolSource | Callable[..., Any]]
    handoffs: Iterable[Addressee]
    middleware: Sequence[Middleware]
    knowledge: "Knowledge | Sequence[Knowledge] | None"


class _Model(TypedDict, total=False):
    llm: LLM | str | Sequence[LLM | str] | None


class _Iterations(TypedDict, total=False):
    max_iterations: int


class _Concurrency(TypedDict, total=False):
    max_concurrency: int | None


class _Serving(TypedDict, total=False):
    delegates: Iterable[Addressee] | None
    lifespan: Callable[..., Any] | None


class WrapOptions(_Common, _Concurrency, _Serving, total=False): ...


class RemoteAgentOptions(_Common, _OfOurLoop, _Model, _Iterations, _Concurrency, total=False):
    description: str
    output: Any


class _OfFlows(_Common, _OfOurLoop, _Serving, total=False): ...


class _Naming(TypedDict, total=False):
    name: str | None
    description: str
    inject_context: bool


class FlowOptions(_OfFlows, _Model, _Iterations, _Concurrency, total=False): ...


class PipelineOptions(FlowOptions, _Naming, total=False): ...


class RouterOptions(_OfFlows, _Naming, _Iterations, _Concurrency, total=False): ...


class GraphOptions(_OfFlows, _Naming, _Model, _Concurrency, total=False): ...


class ParallelOptions(_OfFlows, _Naming, _Model, _Iterations, total=False): ...


class MapOptions(PipelineOptions, total=False):
    collect_failures: bool
