"""A durable runtime for AI agents on NATS."""

from protolink_bus.agent import Agent
from protolink_bus.client import AgentClient, BlockingClient
from protolink_bus.data.card import AgentCard, AgentSkill
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.context import Budget, RunContext, Usage
from protolink_bus.data.events import RunEvent
from protolink_bus.data.requests import ApprovalDecision, ApprovalRequest, Question, RunAction, UnknownOutcome
from protolink_bus.data.task import Task, TaskState, TaskSummary
from protolink_bus.errors import ProtolinkError
from protolink_bus.llm import MockLLM, create_llm
from protolink_bus.memory.conversations import Conversation, Turn
from protolink_bus.runtime.cancellation import CancellationToken
from protolink_bus.runtime.policy import CapabilityPolicy, Policy
from protolink_bus.runtime.run import Run
from protolink_bus.runtime.sinks import EventSink, InMemoryEventSink
from protolink_bus.runtime.worker import Worker
from protolink_bus.settings import Settings
from protolink_bus.tools.tool import RETRY, Tool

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
    "EventSink",
    "InMemoryEventSink",
    "Message",
    "MockLLM",
    "Part",
    "Policy",
    "ProtolinkError",
    "Question",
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
]
