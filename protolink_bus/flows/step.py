"""A member in its place in a flow: its label, its retries, its timeout, and the events of each visit."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypedDict, Unpack

from protolink_bus.agent import Agent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import check_name
from protolink_bus.errors import TaskFailedError, UsageError, WaitTimeoutError
from protolink_bus.flows import mermaid
from protolink_bus.flows.guidance import Cards
from protolink_bus.flows.members import AgentNode, FunctionNode, Node
from protolink_bus.flows.visit import Output, Visit
from protolink_bus.options import check_count, check_seconds

MAX_RETRY_DELAY = 60.0
_FINAL = frozenset({"denied", "budget_exceeded", "canceled", "rejected"})
"""Somebody said no, so another attempt would be wrong."""


class NodeOptions(TypedDict, total=False):
    """`Step`'s keywords, but for the name, which a graph's node has already."""

    retries: int
    retry_delay: float
    timeout: float | timedelta | None
    tool: str | None
    idempotent: bool
    capabilities: Sequence[str]


class StepOptions(NodeOptions, total=False):
    name: str | None


class Step:
    """A member with options. A failed attempt is made again up to `retries` times, after a delay that doubles.

    `timeout` is for each attempt. With `tool`, an agent's tool is called on the previous output. `idempotent` and
    `capabilities` are for a function, and mean what they mean for a tool.
    """

    def __init__(
        self,
        member: "Node | Agent | str | Callable[..., Any]",
        *,
        name: str | None = None,
        retries: int = 0,
        retry_delay: float = 0.5,
        timeout: float | timedelta | None = None,
        tool: str | None = None,
        idempotent: bool = False,
        capabilities: Sequence[str] = (),
    ) -> None:
        self.node: Node
        if isinstance(member, Node):
            self.node = member
        elif isinstance(member, Agent | str):
            self.node = AgentNode(member, tool)
        elif callable(member):
            self.node = FunctionNode(
                member, idempotent, [capabilities] if isinstance(capabilities, str) else capabilities
            )
        else:
            raise UsageError(f"A member is an agent, its name, a flow or a function, not {repr(member)[:80]}.")
        self.name = self.node._label if name is None else name
        check_name("A step's name", self.name)
        if tool is not None and not isinstance(self.node, AgentNode):
            raise UsageError(f"The step {self.name!r} is no agent, so it has no tool {tool!r}.")
        if (idempotent or capabilities) and not isinstance(self.node, FunctionNode):
            raise UsageError(f"Only a function takes idempotent and capabilities, and {self.name!r} is none.")
        self.timeout = None if timeout is None else check_seconds(f"The timeout of {self.name!r}", timeout)
        self.retries = check_count("retries", retries, 0)
        self.retry_delay = check_seconds(f"The retry_delay of {self.name!r}", retry_delay)
        self._repeatable = idempotent or not isinstance(self.node, FunctionNode)

    @classmethod
    def of(cls, member: "Member", **options: Unpack[StepOptions]) -> "Step":
        if not isinstance(member, Step):
            return cls(member, **options)
        if options:
            raise UsageError(f"Give the options of {member.name!r} in one place: inside its Step(...).")
        return member

    async def visit(self, visit: Visit, place: object, label: str | None = None) -> Output:
        """Run it once. `place` tells this visit from every other in the same flow."""
        label = label or self.name
        visit = visit.replace(path=(*visit.path, label))
        with visit.run.scope(str(place)), visit.run._redoing("workflow.node.failed"):
            visit.emit("workflow.node.started", name=label, **({"last": True} if visit.last else {}))
            try:
                output = await self._with_retries(visit)
            except Exception as error:
                visit.emit("workflow.node.failed", name=label, error=str(Failure.of(error)))
                raise
            except asyncio.CancelledError:
                visit.emit("workflow.node.canceled", name=label)
                raise
            visit.emit("workflow.node.completed", name=label)
        return output

    async def _with_retries(self, visit: Visit) -> Output:
        delay = self.retry_delay
        for attempt in range(1, self.retries + 1):
            with visit.run.scope(f"attempt {attempt}"):
                try:
                    return await self._attempt(visit)
                except Exception as error:
                    if not self._worth_retrying(error):
                        raise
                    if isinstance(error, WaitTimeoutError) and await visit.run._has_given_up_effects():
                        why = f"{error} It is not retried, since an effect may have happened."
                        raise WaitTimeoutError(why) from None
                    visit.emit(
                        "workflow.node.retrying", name=visit.path[-1], attempt=attempt, error=str(Failure.of(error))
                    )
                await visit.run.sleep(delay)
            delay = max(delay, min(delay * 2, MAX_RETRY_DELAY))
        return await self._attempt(visit)

    def _worth_retrying(self, error: Exception) -> bool:
        if isinstance(error, TaskFailedError):
            return not {error.state, error.cause} & _FINAL
        # A function that was cut short may have had its effect.
        return getattr(error, "code", None) not in tuple(_FINAL) and (
            self._repeatable or not isinstance(error, WaitTimeoutError)
        )

    async def _attempt(self, visit: Visit) -> Output:
        if self.timeout is None:
            return await self.node._run(visit)
        try:
            return await visit.run.wait_for(self.node._run(visit), self.timeout)
        except WaitTimeoutError as error:
            raise WaitTimeoutError(f"The step {visit.path[-1]!r} timed out. {error}") from None

    def profile(self, cards: Cards) -> str:
        return self.node._profile(cards)

    def as_reader(self, cards: Cards) -> str:
        return self.node._as_reader(cards)

    def draw(self, drawing: mermaid.Drawing, label: str | None = None) -> mermaid.Figure:
        return self.node._draw(drawing, label or self.name)

    @property
    def takes_guidance(self) -> bool:
        return not isinstance(self.node, FunctionNode)


Member = Step | Node | Agent | str | Callable[..., Any]
