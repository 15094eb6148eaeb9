"""What a handler or a tool can do so that it survives a crash."""

import asyncio
import inspect
import threading
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from protolink_bus.data import ids
from protolink_bus.data.card import AgentCard
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.context import RunContext, merged
from protolink_bus.data.requests import Question
from protolink_bus.data.task import Task
from protolink_bus.data.values import canonical, restore, to_json
from protolink_bus.errors import UsageError, WaitTimeoutError
from protolink_bus.memory.state import State
from protolink_bus.options import as_timedelta
from protolink_bus.runtime import calls, requests
from protolink_bus.runtime.cancellation import CancellationToken
from protolink_bus.runtime.steps import Step, labelled, scope
from protolink_bus.tools.signature import Injected

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution

T = TypeVar("T")


class Run(Injected):
    """One task's run. After a crash or a long wait its code starts again from the top, and each call here that has
    finished gives its recorded result. So all that has an effect, or may differ next time, must go through it."""

    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._steps = execution.steps

    @property
    def task_id(self) -> str:
        return self._execution.history.task_id

    @property
    def context(self) -> RunContext:
        return self._execution.context

    @property
    def resources(self) -> Any:
        """What the agent's `lifespan` yielded."""
        return self._execution.host.resources

    @cached_property
    def state(self) -> State:
        """Key-value stores: `conversation`, `tools`, `task` and `flow`. Each read and write is a recorded step."""
        return State(self._execution)

    @property
    def cancellation(self) -> CancellationToken:
        return self._execution.token

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at the current tool call or step, and for no other. Hand it to outside APIs."""
        return self._execution.idempotency_key(scope.get()[0])

    @overload
    async def step(self, name: str, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        idempotent: bool = False,
        capabilities: Sequence[str] = (),
        **kwargs: Any,
    ) -> Any:
        """Call a sync or async function once, and record its result, which comes back as its annotated type.

        If a crash cuts it short, it is run again only if it is `idempotent`.
        """
        if not isinstance(name, str) or not callable(function):
            raise UsageError("run.step takes a name, a function and its arguments: run.step('load', load, day).")
        capabilities = [capabilities] if isinstance(capabilities, str) else capabilities
        result = await calls.call_step(self._execution, name, function, args, kwargs, idempotent, capabilities)
        return restore(result, _returns(function))

    async def tool(self, name: str, args: dict[str, Any] | None = None, /, **kwargs: Any) -> Any:
        """Call one of this agent's own tools, under its policy."""
        given = {**(args or {}), **kwargs}
        # A set's own order differs from process to process, and would change the step's key.
        given |= {key: sorted(each, key=canonical) for key, each in given.items() if isinstance(each, set | frozenset)}
        result = await calls.call_tool(self._execution, name, to_json(given, "The arguments"))
        tool = self._execution.host.tools.get(name)
        return restore(result, tool.signature.returns) if tool else result

    async def call(
        self, agent: str, task: Task | str, *, context: RunContext | None = None, check: bool = True
    ) -> Task:
        """Delegate a task and wait for its end. Raises `TaskFailedError` unless it completes, or `check` is off.

        The child inherits this run's context. A budget or permissions in `context`, or the task's, narrow it.
        """
        task = task if isinstance(task, Task) else Task.create_infer(task)
        own = None if getattr(task.context, "run_id", None) else task.context
        if own is not None or context is not None:
            context = merged(own, context)
        child = await calls.call_agent(self._execution, getattr(agent, "name", agent), task, context)
        return child.raise_for_state() if check else child

    async def infer(self, prompt: Task | str, *, output: Any = None, instruction: str | None = None) -> Any:
        """Let this agent's model work on a prompt, with its tools and delegates, until it answers."""
        task = prompt if isinstance(prompt, Task) else Task.create_infer(prompt)
        return await self._execution.host.agent._infer(self._execution, task, output, instruction)

    async def ask(self, question: str, *, timeout: float | timedelta | None = None) -> Any:
        """Ask the caller, and wait for the reply for as long as it takes, or raise `WaitTimeoutError`."""
        execution, inside = self._execution, scope.get()[0]
        seconds = None if timeout is None else as_timedelta(timeout).total_seconds()
        if inside and any(each.pinned for each in inside.enclosing()):
            raise UsageError("A tool or step that asks must be idempotent=True: it starts again after the reply.")

        async def work(step: Step) -> Any:
            async def request() -> tuple[Question, None]:
                return Question(prompt=question, **requests.envelope(execution, key, digest, seconds)), None

            key, digest = f"{step.key}/question", ids.short_hash(question.encode())
            answer = await requests.ask(execution, key, request)
            if answer.verdict == "expire":
                raise WaitTimeoutError(f"Nobody replied within {seconds:g} s to: {question}")
            return answer.value

        return await self._steps.run(self._steps.key("ask", question), "ask", work, "step.completed")

    async def sleep(self, duration: float | timedelta) -> None:
        """Wait for seconds or for weeks, holding no worker."""
        length = as_timedelta(duration)

        async def work(step: Step) -> None:
            key, execution = f"{step.key}/timer", self._execution
            due = {"name": "sleep", "due": (ids.now() + length).isoformat()}
            started = execution.history.steps.get(key) or execution.emit("timer.started", due, key)
            await self._steps.wait(key, datetime.fromisoformat(started.payload["due"]))

        # The length is no part of the key: code that sleeps until a given time computes another on a resume.
        await self._steps.run(self._steps.key("sleep"), "sleep", work, "timer.fired")

    async def wait_for(self, work: Awaitable[T], timeout: float | timedelta | None) -> T:
        """`asyncio.wait_for` with a stored timer, which goes on while the task is parked or its worker is down."""
        if timeout is None:
            return await work
        key = self._steps.key("race")

        async def sleep() -> None:
            with labelled(key):
                await self.sleep(timeout)

        attempt, timer = asyncio.ensure_future(work), asyncio.create_task(sleep())
        try:
            as_timedelta(timeout)  # a timer that fails must not pass for one that has fired
            await asyncio.wait([attempt, timer], return_when=asyncio.FIRST_COMPLETED)
            if self._remember(["in time", key], attempt.done):
                timer.cancel()
                return await attempt
            raise WaitTimeoutError(
                f"It did not finish within {timeout}{'' if isinstance(timeout, timedelta) else ' s'}."
            )
        finally:
            attempt.cancel()
            timer.cancel()

    async def discover(self, *names: str) -> list[AgentCard]:
        """The cards of these agents, as far as they are registered; with no names, of all that are up."""

        async def work(step: Step) -> Any:
            cards = await self._execution.host.mesh.registry.cards()
            up = (name for name, card in cards.items() if card.replicas and card.advertised)
            return to_json([cards[name] for name in names or up if name in cards], "The cards")

        found = await self._steps.run(self._steps.key("discover", names), "discover", work, "step.completed")
        cards: list[AgentCard] = restore(found, list[AgentCard])
        return cards

    def scope(self, label: str) -> AbstractContextManager[None]:
        """Steps in this block are never mistaken for equal ones outside it, such as another branch's."""
        return labelled(label)

    def now(self) -> datetime:
        """The time in UTC, as it was when the task first came here."""
        return datetime.fromisoformat(self._remember("now", lambda: ids.now().isoformat()))

    def uuid(self) -> uuid.UUID:
        """A random id, the same on a resume."""
        return uuid.UUID(self._remember("uuid", lambda: str(uuid.uuid4())))

    def progress(self, message: str, **details: Any) -> None:
        """Tell those who watch how it is going."""
        self._instant("task.progress", None, lambda: to_json({"message": message, **details}, "The progress"))

    def stream(self, text: str) -> None:
        """Inside a step or a tool: send the next piece of text live, like a model's tokens. It is not stored."""
        execution, step = self._execution, scope.get()[0]
        if step is None or not step.begun:
            raise UsageError("run.stream works inside a step or a tool, whose result then takes the text's place.")

        def send() -> None:
            if text and not execution.closed:
                step.partial = step.partial or []
                step.partial.append(text)
                attempt = execution.history.steps[step.key].sequence
                execution.writer.stream({"text": text, "offset": step.streamed, "attempt": attempt}, step.key)
                step.streamed += len(text)

        if threading.get_ident() == execution.host.thread:
            send()
        else:
            execution.host.loop.call_soon_threadsafe(send)

    def artifact(self, content: Any, name: str | None = None) -> None:
        """Add something to the task beside its result. It stays even if the task fails or is cancelled."""
        made = content if isinstance(content, Artifact) else Artifact([Part.of(content)], "output", name)
        self._instant("task.artifact", made.name, lambda: {"artifact": to_json(made, "The artifact")})

    def _remember(self, name: Any, make: Callable[[], Any]) -> Any:
        return self._instant("step.recorded", name, lambda: {"result": make()})["result"]

    def _instant(self, type: str, identity: Any, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        record = partial(self._steps.instant, type, identity, make)
        if threading.get_ident() == self._execution.host.thread:
            return record()

        async def on_loop() -> dict[str, Any]:
            return record()

        return asyncio.run_coroutine_threadsafe(on_loop(), self._execution.host.loop).result()


def _returns(function: Callable[..., Any]) -> Any:
    while isinstance(function, partial):
        function = function.func
    annotation = function if isinstance(function, type) else getattr(function, "__annotations__", {}).get("return", Any)
    return _evaluated(getattr(function, "__func__", function)) if isinstance(annotation, str) else annotation


@lru_cache(1024)
def _evaluated(function: Callable[..., Any]) -> Any:
    try:
        return eval(function.__annotations__["return"], getattr(inspect.unwrap(function), "__globals__", {}))
    except NameError:  # a type that is local, or imported only for checkers
        return Any
