"""A task in a worker, with the agent that it is for."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Protocol

import msgspec

from protolink_bus.approvals import ApprovalHandler
from protolink_bus.data.card import AgentCard
from protolink_bus.data.context import Budget, RunContext
from protolink_bus.data.ids import root_of
from protolink_bus.data.requests import Edit, InboxRequest
from protolink_bus.data.task import Task, TaskState
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.claims import Ending
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.execution import Execution
from protolink_bus.errors import CanceledError
from protolink_bus.memory.home import Home
from protolink_bus.mesh.history import REQUESTS, edits_in
from protolink_bus.mesh.subjects import Session
from protolink_bus.mesh.turns import TURN
from protolink_bus.run.middleware import Hooks
from protolink_bus.run.policy import Policy
from protolink_bus.run.retry import EarlierTask
from protolink_bus.storage import Storage
from protolink_bus.tools.tool import Tool
from protolink_bus.tools.toolset import Toolset


class Rules(Protocol):
    """What a run needs to know of its `Agent`."""

    name: str
    policy: Policy | None
    approval_handler: ApprovalHandler | None
    approval_timeout: float | None
    budget: Budget | None
    delegates: tuple[str, ...] | None
    never_calls: tuple[str, ...]
    max_depth: int
    storage: Storage | None
    _hooks: Hooks


@dataclass
class ServedAgent:
    """An agent that a worker has opened."""

    agent: Rules
    card: AgentCard
    tools: Toolset
    resources: Any
    """What its lifespan yielded."""
    infer: Callable[..., Awaitable[Any]]
    """The model loop, which takes a `Run` first."""
    environment: Environment

    @cached_property
    def home(self) -> Home:
        return Home(self.environment.mesh, self.agent.name, self.agent.storage)


@dataclass
class Prompt:
    """One call of `run.infer`."""

    step: OpenStep
    is_given_up: bool = False


class RunningTask:
    def __init__(self, served: ServedAgent, execution: Execution) -> None:
        self.served, self.agent, self.mesh = served, served.agent, served.environment.mesh
        self.execution, self.steps, self.journal = execution, execution.steps, execution.journal
        self.history = execution.history
        self.earlier: EarlierTask | None = None
        """The task that this one retries."""
        self.held: dict[str, list[Any]] = {}
        """For each step that has given the code no result: what its key does not say of it."""
        self.prompts: dict[str, Prompt] = {}
        """By the label of their steps."""
        self.asked_by_model: dict[str, tuple[Prompt, list[object]]] = {}
        """For each effect or child that a model has asked for: under which prompt, and the forms of that call."""
        self.has_given_up_prompt = False
        self.steered_up_to = 0
        """In the root's queue, the last message that this turn has taken. With 0 it cannot be steered."""
        self.for_caller: Ending = {}
        """The `messages` and `metadata` that the model loop adds to a completed task."""
        self.writes: list[tuple[Coroutine[Any, Any, Any], OpenStep | None, str]] = []
        """Those to `run.state` that async code may not have awaited, each with the step around it and its name."""
        self.is_in_inbox = False
        self.model_calls = count()
        self.before_end: list[Callable[[], Awaitable[None]]] = []
        """Awaited before the task's end is stored, whatever that end is. A crash may repeat them."""
        self.context: RunContext

    def prepare(self) -> Task:
        """The task as its code sees it, with the context that it runs in."""
        history, agent = self.history, self.agent
        task, since = history.submission.task, history.admitted_at or history.started_at
        if history.round:
            task = msgspec.structs.replace(history.input, context=task.context, created_at=task.created_at)
        context = task.context or RunContext()
        if history.submission.parent is None:
            trace_id = context.trace_id or root_of(task.id)
            # Release 0.1.0 gave turns to an empty id too, and a task that took one ends in that conversation.
            session_id = context.session_id if TURN in history.steps else context.session_id or None
            context = msgspec.structs.replace(
                context,
                session_id=session_id,
                trace_id=trace_id,
                run_id=task.id,
                agent_chain=(agent.name,),
                memory=None,
            )
            context = context.narrowed(since, context.budget, context.permissions)
        self.context = context.narrowed(since, agent.budget, {})
        return msgspec.structs.replace(task, context=self.context, agent=agent.name, state=TaskState.WORKING)

    @property
    def session(self) -> Session:
        return Session(self.context.session_id or "", self.context.tenant)

    @cached_property
    def is_from_first_release(self) -> bool:
        """Whether 0.1.0 began it. It then keeps the keys and digests of that release."""
        claims = (each.payload for each in self.history.events if each.type == "task.status")
        return "engine" not in next((each for each in claims if "replica" in each), {"engine": None})

    @cached_property
    def requested(self) -> dict[str | None, dict[str, Any]]:
        """The arguments that earlier executions have recorded, by step."""
        events = (each for each in self.history.events if each.type == "action.requested")
        return {each.step: each.payload["payload"] for each in events}

    @cached_property
    def asked(self) -> dict[str, InboxRequest]:
        """Every request by its key, open or not."""
        events = (each for each in self.history.events if each.type in REQUESTS.values())
        return {each.step or "": msgspec.convert(each.payload["request"], InboxRequest) for each in events}

    @cached_property
    def edits(self) -> dict[str, Edit]:
        """The newest edit of each tool call that has one."""
        return edits_in(self.history.events)

    def requested_tool(self, name: str | None) -> Tool | None:
        """The tool for the calls that earlier executions have requested. An MCP server may have changed it since."""
        if name is None or name not in self._requested_capabilities:
            return None
        return self.served.tools.for_request(name, self._requested_capabilities[name])

    @cached_property
    def _requested_capabilities(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for each in self.history.events:
            if each.type == "action.requested" and each.payload["kind"] == "tool.call":
                name = each.payload["name"]
                found[name] = each.payload.get("capabilities") or found.get(name, [])  # an unknown tool had none
        return found

    def idempotency_key(self, step_key: str) -> str:
        history = self.earlier.unsettled.get(step_key, self.history) if self.earlier else self.history
        return history.idempotency_key(step_key)


def refuse_in_cleanup(step: OpenStep, what: str) -> None:
    if step.is_cleanup:
        raise CanceledError(f"The task is canceled, and its clean-up cannot {what}.")
