"""What the adapter knows of the task under way. Agents and their capabilities are shared, so it is kept here."""

from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage

from protolink_bus.adapters.options import Options
from protolink_bus.errors import BudgetExceededError

T = TypeVar("T")


@dataclass
class AgentRun:
    """One run of the wrapped agent, or of an agent inside it."""

    to_approve: set[str] = field(default_factory=set)
    """The ids of the calls that the framework takes for approved, and that a person has yet to approve."""
    spent: BudgetExceededError | None = None
    said: list[ModelMessage] = field(default_factory=list)
    """Its messages as they were before a history processor got them."""
    processed: int = 0
    """How many messages the last history processor left."""

    def check_budget(self) -> None:
        """The framework's error hooks can catch anything. A spent budget ends the run all the same."""
        if self.spent:
            raise self.spent

    async def charged(self, step: Awaitable[T]) -> T:
        try:
            return await step
        except BudgetExceededError as error:
            self.spent = error
            raise


@dataclass
class State:
    options: Options
    streams: bool
    runs: dict[str | None, AgentRun] = field(default_factory=dict)


state: ContextVar[State] = ContextVar("the task of a wrapped pydantic-ai agent")


def run_of(ctx: RunContext[Any]) -> AgentRun:
    return state.get().runs.setdefault(ctx.run_id, AgentRun())
