"""A durable runtime for AI agents on NATS."""

from importlib import import_module
from typing import TYPE_CHECKING

from protolink_bus.client import AgentClient, BlockingClient
from protolink_bus.client.erasure import Erasure
from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.context import Budget, RunContext, Usage
from protolink_bus.data.events import RunEvent
from protolink_bus.data.limits import Limit
from protolink_bus.data.requests import ApprovalDecision, ApprovalRequest, Question, RunAction, UnknownOutcome
from protolink_bus.data.task import Task, TaskState, TaskSummary
from protolink_bus.engine.cancellation import CancellationToken
from protolink_bus.engine.sinks import EventSink, InMemoryEventSink
from protolink_bus.errors import ProtolinkError
from protolink_bus.llm import MockLLM, create_llm
from protolink_bus.memory.conversations import Conversation, Turn
from protolink_bus.run.policy import CapabilityPolicy, Policy, RequireApproval
from protolink_bus.settings import Settings

if TYPE_CHECKING:
    from protolink_bus.agent import Agent
    from protolink_bus.run.middleware import Middleware
    from protolink_bus.run.run import Run, current_run
    from protolink_bus.tools.tool import RETRY, Tool
    from protolink_bus.worker.worker import Worker
else:
    # A program that is only a client starts sooner without the runtime and pydantic.
    _LATER = {
        "Agent": "agent",
        "Middleware": "run.middleware",
        "Run": "run.run",
        "current_run": "run.run",
        "Worker": "worker.worker",
        "Tool": "tools.tool",
        "RETRY": "tools.tool",
    }

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LATER[name]}"), name)


__all__ = [
    "RETRY",
    "Agent",
    "AgentCard",
    "AgentClient",
    "AgentSkill",
    "ApprovalDecision",
    "ApprovalRequest",
    "Artifact",
    "BlockingClient",
    "Budget",
    "CancellationToken",
    "CapabilityPolicy",
    "Conversation",
    "Erasure",
    "EventSink",
    "InMemoryEventSink",
    "Limit",
    "Message",
    "Middleware",
    "MockLLM",
    "Part",
    "Policy",
    "ProtolinkError",
    "Question",
    "RequireApproval",
    "Run",
    "RunAction",
    "RunContext",
    "RunEvent",
    "Settings",
    "Task",
    "TaskState",
    "TaskSummary",
    "Tool",
    "Turn",
    "UnknownOutcome",
    "Usage",
    "Worker",
    "create_llm",
    "current_run",
]
