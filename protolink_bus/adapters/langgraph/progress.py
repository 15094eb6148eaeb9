"""What one run of the graph knows beside its state. A resume builds it again."""

import asyncio
import threading
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import RetryPolicy

from protolink_bus.adapters.options import Options
from protolink_bus.errors import BudgetExceededError, CanceledError, OutcomeUnknownError
from protolink_bus.run.run import Run

T = TypeVar("T")

FATAL = (BudgetExceededError, CanceledError, OutcomeUnknownError)
"""No retry, fallback or error handler may get past these."""

CALL = "protolink_call"
"""In the metadata of a graph that a step's body runs: which of the body's calls it is."""

finished: ContextVar[dict[str, Any]] = ContextVar("recorded results by their place")
_progress: ContextVar["Progress"] = ContextVar("the graph's run")
_place: ContextVar[str] = ContextVar("the place in the graph")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current_progress() -> "Progress":
    return _progress.get()


def place_of(config: RunnableConfig) -> str:
    """LangGraph's own ids for a node's run are random. Its superstep, and its position among `Send`s, are not."""
    metadata = config["metadata"]
    positions = [each for each in metadata["langgraph_path"] if type(each) is int]
    return f"{metadata.get(CALL, '')}{metadata['langgraph_node']} {metadata['langgraph_step']} {positions}"


def without_fatal(policy: RetryPolicy) -> RetryPolicy:
    wanted: Any = policy.retry_on

    def retry_on(error: Exception) -> bool:
        if isinstance(error, FATAL):
            return False
        if isinstance(wanted, type):
            return isinstance(error, wanted)
        return bool(wanted(error)) if callable(wanted) else isinstance(error, tuple(wanted))

    return policy._replace(retry_on=retry_on)


class Progress:
    def __init__(self, run: Run, options: Options) -> None:
        self.run, self.options, self.loop = run, options, asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.needs_approval: set[str | None] = set()
        """The ids of the tool calls that HumanInTheLoopMiddleware wants a person to see."""
        self.calls: list[tuple[ToolCall, list[ToolMessage]]] = []
        """The tool calls, each with its result once it has one, for a turn that ends before the state has them."""
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._fatal: BaseException | None = None
        self._seed = run.uuid()

    @contextmanager
    def current(self) -> Iterator[None]:
        with setting(_progress, self), setting(_place, ""), setting(finished, {}):
            yield

    @contextmanager
    def at(self, label: str) -> Iterator[str]:
        """Gives the whole place, from the outermost graph down."""
        with self.run.scope(label), setting(_place, place := f"{_place.get()}/{label}"):
            try:
                yield place
            except FATAL as error:
                self._fatal = self._fatal or error
                raise

    def check(self) -> None:
        """Raise again what the graph's own error handling has caught, and must not."""
        if self._fatal:
            raise self._fatal

    async def once(self, place: str, step: Callable[[], Awaitable[Any]]) -> Any:
        """A retry policy runs all of a node again for one part that failed. The other parts keep their results."""
        results = finished.get()
        async with self._locks[place]:
            if place not in results:
                results[place] = await step()
        return results[place]

    def new_ids(self, place: str) -> Iterator[str]:
        """Ids for messages, the same on a resume, since a recorded result may name a message by its id."""
        return (str(uuid.uuid5(self._seed, f"{place} {number}")) for number in count())
