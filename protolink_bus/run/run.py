"""What a handler or a tool can do so that it survives a crash."""

import asyncio
import threading
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

from protolink_bus.data import ids
from protolink_bus.data.annotations import returns_of
from protolink_bus.data.card import Addressee, AgentCard, name_of
from protolink_bus.data.classes import UnknownClassError
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.context import RunContext
from protolink_bus.data.events import RunEvent
from protolink_bus.data.requests import RunAction
from protolink_bus.data.results import give_back
from protolink_bus.data.task import Task
from protolink_bus.data.values import canonical, restore, to_json, to_steady_json
from protolink_bus.engine.branches import HANDLER, OpenStep, Phase, here, inside, label_within, labelled
from protolink_bus.engine.cancellation import CancellationToken
from protolink_bus.engine.mismatch import Mismatch
from protolink_bus.errors import UsageError, WaitTimeoutError
from protolink_bus.llm import Reply
from protolink_bus.llm.output import Output
from protolink_bus.memory.conversations import Bookmark, Turn
from protolink_bus.memory.home import Home
from protolink_bus.memory.places import Place
from protolink_bus.options import Schema, Seconds, as_timedelta
from protolink_bus.run import calls, delegation, foreign, model_calls, orphans, questions, rounds, steering, unawaited
from protolink_bus.run.edits import OnEdit
from protolink_bus.run.foreign import ForeignTool, as_shown
from protolink_bus.run.hooked_delegation import ModelsCall, call_as_tool
from protolink_bus.run.middleware import stops_task
from protolink_bus.run.model_calls import ModelCall
from protolink_bus.run.policy import effect_of
from protolink_bus.run.state import State
from protolink_bus.run.step_types import typed_step
from protolink_bus.run.task import Prompt, RunningTask
from protolink_bus.run.turn import OpenTurn, add_turn, open_turn, unique
from protolink_bus.tools.signature import Injected

if TYPE_CHECKING:
    from typing_extensions import TypeForm

__all__ = [
    "ForeignTool",
    "ModelCall",
    "ModelsCall",
    "OpenTurn",
    "Run",
    "as_shown",
    "current_run",
    "make_current",
    "stops_task",
]

T = TypeVar("T")

_current: ContextVar[weakref.ref[RunningTask]] = ContextVar("the current task")
"""Weak, since a pool's reader that a task has started would keep all of it in memory."""


def make_current(task: RunningTask) -> None:
    _current.set(weakref.ref(task))


def current_run() -> "Run":
    """Return the `Run` of the current handler, tool or step. Raises `UsageError` anywhere else."""
    reference = _current.get(None)
    if reference is None or (task := reference()) is None:
        raise UsageError("current_run() works only inside a handler, a tool or a step.")
    return Run(task)


class Run(Injected):
    """The durable operations of one task. A handler gets it as `run`, and so does a tool with a `Run` parameter.

    After a crash or a long wait, the task's code runs again from the top, and each call here that had finished returns
    its recorded result. So anything that has a side effect or is not deterministic must go through it.
    """

    def __init__(self, task: RunningTask, call: OpenStep | None = None) -> None:
        self.__task = task
        self.__steps = task.steps
        self.__call = call
        """The call of the tool that it was given to."""

    @property
    def task_id(self) -> str:
        """The id of this task."""
        return self.__task.history.task_id

    @property
    def context(self) -> RunContext:
        """This task's conversation, budget, permissions and metadata."""
        return self.__task.context

    @property
    def resources(self) -> Any:
        """What the agent's `lifespan` yielded."""
        return self.__task.served.resources

    @cached_property
    def state(self) -> State:
        """Key-value stores: `conversation`, `tools`, `task` and `flow`. Each read and write is a recorded step."""
        return State(self.__task, self.__in_place)

    @property
    def cancellation(self) -> CancellationToken:
        """Lets sync code check whether the task was cancelled."""
        step, execution = self.__current(), self.__task.execution
        return execution.cleanup.token if step and step.is_cleanup and execution.cleanup else execution.token

    @property
    def idempotency_key(self) -> str:
        """A key to send to external APIs, so that they can detect a repeated request.

        In a tool or step it is unique to the call, and the same for every attempt at it. In a handler, each read
        returns a new key, which is recorded.
        """
        task, step = self.__task, self.__current()
        if step and step.key != HANDLER:
            return task.idempotency_key(step.first or step.key)
        if not (step or self.__steps.is_in_handler):
            raise UsageError(
                "This thread cannot tell which step it works for. Read run.idempotency_key before you start it."
            )
        if task.is_from_first_release:
            return task.idempotency_key("")
        key: str = self.__remember("idempotency key", lambda: task.idempotency_key(ids.new_id()))
        return key

    @typed_step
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
        """Call a sync or async function once, and record its result. The result comes back as its annotated type.

        If a crash interrupts the call, it runs again only if it is `idempotent`. Otherwise the task waits until someone
        settles it. An idempotent step also takes a `RetryPolicy` as `retry=`.
        """
        if not isinstance(name, str) or not callable(function):
            raise UsageError("run.step takes a name, a function and its arguments: run.step('load', load, day).")
        capabilities = [capabilities] if isinstance(capabilities, str) else capabilities
        returns = returns_of(function)
        result = await calls.call_step(self.__task, name, function, args, kwargs, idempotent, capabilities, returns)
        return self.__give_back(result, returns, name)

    async def tool(self, name: str, args: dict[str, Any] | None = None, /, **kwargs: Any) -> Any:
        """Call one of this agent's own tools, under its policy."""
        given = {**(args or {}), **kwargs}
        # A set's own order differs from process to process, and would change the step's key.
        given |= {key: sorted(each, key=canonical) for key, each in given.items() if isinstance(each, set | frozenset)}
        tool = self.__task.served.tools.get(name)
        returns = tool.signature.returns if tool else Any
        result = await self.__call_own_tool(name, to_steady_json(given, "The arguments"), returns)
        return self.__give_back(result, returns, name)

    def __give_back(self, result: Any, returns: Any, name: str) -> Any:
        try:
            return give_back(result, returns, name)
        except UnknownClassError as error:  # the first run got a value, so the code must not go on with an error
            self.__task.execution.on_mismatch(Mismatch(str(error)))
            raise asyncio.CancelledError from None

    async def call(
        self,
        agent: Addressee,
        task: Task | str,
        *,
        context: RunContext | None = None,
        check: bool = True,
        remember: bool | str = False,
    ) -> Task:
        """Delegate a task to another agent, wait for it to end, and return it.

        Raises `TaskFailedError` if it does not complete, unless `check` is false. The child inherits this run's
        context. A budget or permissions in `context`, or in the task's own, can only tighten it. The child remembers
        earlier calls only if they and this one pass `remember=True`, or the same name as `remember`.
        """
        task = task if isinstance(task, Task) else Task.create_infer(task)
        child = await delegation.call_agent(self.__task, name_of(agent), task, context, remember)
        return child.raise_for_state() if check else child

    @overload
    async def infer(
        self, prompt: Task | str, *, output: Schema | None = None, instruction: str | None = None
    ) -> Any: ...
    @overload
    async def infer(self, prompt: Task | str, *, output: "TypeForm[T]", instruction: str | None = None) -> T: ...
    async def infer(self, prompt: Task | str, *, output: Any = None, instruction: str | None = None) -> Any:
        """Run this agent's model loop on a prompt, with its tools and delegates, and return the answer."""
        task = prompt if isinstance(prompt, Task) else Task.create_infer(prompt)
        return await self.__task.served.infer(self, task, output, instruction)

    @overload
    async def ask(self, question: str, *, output: Schema | None = None, timeout: Seconds | None = None) -> Any: ...
    @overload
    async def ask(self, question: str, *, output: "TypeForm[T]", timeout: Seconds | None = None) -> T: ...
    async def ask(self, question: str, *, output: Any = None, timeout: Seconds | None = None) -> Any:
        """Ask the caller a question, and return the reply. Raises `WaitTimeoutError` after `timeout`, if given.

        A reply that does not fit `output`, a type or a JSON Schema, is refused, and the question stays open.
        """
        seconds = None if timeout is None else as_timedelta(timeout).total_seconds()
        declared = None if output is None else Output(output)
        reply = await questions.ask(self.__task, question, seconds, declared)
        return self.__give_back(reply, declared.kind if declared else Any, "ask")

    async def sleep(self, duration: float | timedelta) -> None:
        """Sleep durably, for seconds or for weeks, without occupying a worker."""
        await self.__sleep(as_timedelta(duration), is_deadline=False)

    async def __sleep(self, length: timedelta, is_deadline: bool) -> None:
        steps, history = self.__steps, self.__task.history

        async def work(step: OpenStep) -> None:
            key, due = f"{step.key}/timer", {"name": "sleep", "due": (ids.now() + length).isoformat()}
            started = history.steps.get(key) or steps.emit(step, "timer.started", due, key)
            kind: Any = "deadline" if is_deadline else "sleep"
            await steps.wait(step, f"{step.key}/due", datetime.fromisoformat(started.payload["due"]), kind)

        # The length is no part of the key: code that sleeps until a given time computes another on a resume.
        step = steps.ask("sleep", "sleep")
        step.is_reusable = not is_deadline
        await steps.run(step, work, "timer.fired")

    async def wait_for(self, work: Awaitable[T], timeout: float | timedelta | None) -> T:
        """`asyncio.wait_for` that raises `WaitTimeoutError`, and whose timer shows among the task's events."""
        if timeout is None:
            return await work
        key, _ = self.__steps.instant("step.recorded", ("race",), lambda: {"result": None})

        async def sleep() -> None:
            with labelled(key):
                await self.__sleep(as_timedelta(timeout), is_deadline=True)

        attempt, timer = asyncio.ensure_future(work), asyncio.create_task(sleep())
        try:
            as_timedelta(timeout)  # a timer that fails must not pass for one that has fired
            await asyncio.wait([attempt, timer], return_when=asyncio.FIRST_COMPLETED)
            identity = ("step.recorded", ["in time", key])
            _, race = self.__steps.instant("step.recorded", identity, lambda: {"result": attempt.done()}, False)
            if race["result"]:
                timer.cancel()
                return await attempt
            raise WaitTimeoutError(
                f"It did not finish within {timeout}{'' if isinstance(timeout, timedelta) else ' s'}."
            )
        finally:
            attempt.cancel()
            timer.cancel()

    async def discover(self, *names: str) -> list[AgentCard]:
        """Return the cards of those named agents that are registered. With no names, of all agents that are up."""

        async def work() -> Any:
            cards = await self._cards()
            up = (name for name, card in cards.items() if card.replicas and card.advertised)
            return to_json([cards[name] for name in names or up if name in cards], "The cards")

        cards: list[AgentCard] = restore(await self._record("discover", work, names), list[AgentCard])
        return cards

    async def continue_as_new(self, task: Task | str) -> NoReturn:
        """Stop the handler here, and restart it with this task or prompt. Later replays begin at that restart.

        It is still the same task: its caller keeps waiting, and it keeps its budget, turn, artifacts and state. Raises
        `UsageError` while a step is unfinished.
        """
        if not isinstance(task, Task | str):
            raise UsageError(f"continue_as_new takes a Task or a prompt, not {type(task).__name__}.")
        unawaited.check(self.__task)
        await rounds.continue_as_new(self.__task, task if isinstance(task, Task) else Task.create_infer(task))
        raise asyncio.CancelledError

    def patched(self, name: str) -> bool:
        """Guard a code change: False for a task that had passed this point before the change, and otherwise True.

        A task gets the same answer for a name until it ends or continues as new.
        """
        ids.check_name("A patch's name", name)
        key, round = f"patch-{ids.short_hash(name.encode())}", self.__task.history.round
        return self.__on_loop(partial(self.__patched, f"{key}-{round}" if round else key))

    def __patched(self, key: str) -> bool:
        self.__steps.check_open()
        if key not in self.__task.history.steps:
            is_new = not self.__steps.has_more_recorded()
            self.__task.journal.emit("step.recorded", {"result": is_new, "instant": True}, key)
        return bool(self.__task.history.steps[key].payload["result"])

    def scope(self, label: str) -> AbstractContextManager[None]:
        """A `with` block whose steps are never matched with identical steps outside it."""
        return labelled(label)

    def now(self) -> datetime:
        """The current time in UTC. It is recorded, so a resume gets the same value."""
        return datetime.fromisoformat(self.__remember("now", lambda: ids.now().isoformat()))

    def uuid(self) -> uuid.UUID:
        """A random UUID. It is recorded, so a resume gets the same value."""
        return uuid.UUID(self.__remember("uuid", lambda: str(uuid.uuid4())))

    def progress(self, message: str, **details: Any) -> None:
        """Report progress to clients, as a `task.progress` event."""
        self._emit("task.progress", None, lambda: to_json({"message": message, **details}, "The progress"))

    def stream(self, text: str) -> None:
        """Stream a piece of text from inside a step or a tool, like a model's tokens. It is not stored."""
        task, step = self.__task, self.__current()
        if step is None or not step.begun:
            raise UsageError("run.stream works inside a step or a tool, whose result then takes the text's place.")
        if not isinstance(text, str):
            raise UsageError(f"run.stream takes text, not a {type(text).__name__}.")

        if any(each.screen for each in step.enclosing()):
            return  # `after_tool` cannot judge pieces

        def send() -> None:
            if text and task.execution.is_open:
                step.partial = step.partial or []
                step.partial.append(text)
                attempt = task.history.steps[step.key].sequence
                task.journal.stream({"text": text, "offset": step.streamed, "attempt": attempt}, step.key)
                step.streamed += len(text)

        environment = task.served.environment
        if threading.get_ident() == environment.thread:
            send()
        else:
            environment.loop.call_soon_threadsafe(send, context=environment.context)

    def artifact(self, content: Any, name: str | None = None) -> None:
        """Add an output to the task, besides its result. It is kept even if the task fails or is cancelled."""
        made = content if isinstance(content, Artifact) else Artifact([Part.of(content)], "output", name)
        self.__on_loop(partial(self.__add_artifact, to_json(made, "The artifact")))

    def __add_artifact(self, artifact: dict[str, Any]) -> None:
        step, branch = self.__steps.current(), here.get()
        if step and (step.phase is Phase.DONE or step.is_unknown or (branch and not branch.scope.takes_tasks)):
            return  # the thread of an attempt that was given up on
        identity = ("task.artifact", artifact.get("name"))
        key, _ = self.__steps.instant("task.artifact", identity, lambda: {"artifact": artifact})
        if step:
            step.artifacts = step.artifacts or {}
            step.artifacts[key] = artifact

    def __remember(self, name: Any, make: Callable[[], Any]) -> Any:
        return self._emit("step.recorded", name, lambda: {"result": make()})["result"]

    def __current(self) -> OpenStep | None:
        """A thread that a tool starts by hand has no context to tell."""
        step = self.__steps.current()
        return step if self.__call is None or (step and self.__call in step.enclosing()) else self.__call

    def __in_place(self, function: Callable[[], T]) -> T:
        """Call it inside the step that this run is bound to."""
        if self.__call is None or self.__current() is self.__steps.current():
            return function()
        context = Context()
        context.run(inside.set, (self.__call, self.__call.label))
        return context.run(function)

    def __on_loop(self, function: Callable[[], T]) -> T:
        environment, function = self.__task.served.environment, partial(self.__in_place, function)
        if threading.get_ident() == environment.thread:
            return function()
        done: Future[T] = Future()

        def call() -> None:
            try:
                done.set_result(function())
            except BaseException as error:
                done.set_exception(error)

        environment.loop.call_soon_threadsafe(call)
        return done.result()

    # For model loops: the library's own, and those of other frameworks.

    def call_model(
        self,
        respond: Callable[[ModelCall], Awaitable[Reply]],
        *,
        provider: str = "",
        model: str = "",
        price: Mapping[str, Any] | None = None,
        metrics: bool = True,
        not_before: Callable[[], datetime | None] | None = None,
        backup: bool = False,
    ) -> Awaitable[Reply]:
        """For adapters: record `await respond(call)` as one model call, with the tokens that its `Reply` reports.

        `price` has the cost of a million tokens under `input` and `output`, and a `currency`. The call is delayed for
        as long as `not_before` returns a time. `backup` marks a fallback model.
        """
        started: dict[str, Any] = {"provider": provider, "model": model}
        if not metrics:
            started["metrics"] = False
        elif price:
            started["price"] = dict(price)
        if backup:
            started["backup"] = True
        return model_calls.call_model(self.__task, self.__bind, respond, started, not_before)

    def call_tool(
        self, name: str, args: dict[str, Any], tool: ForeignTool | None = None, *, on_edit: OnEdit | None = None
    ) -> Awaitable[Any]:
        """For adapters: call one of the agent's own tools, or the given `tool`, under the policy and the budget.

        The arguments and the result are JSON. If an approver edited the call, `on_edit` gets the changed arguments just
        before the call returns or raises.
        """
        if tool is None:
            return self.__call_own_tool(name, args, Any, on_edit)
        call = foreign.call(self.__task, self.__bind, name, args, tool)
        return call if tool.returns is Any else self.__typed(call, tool.returns, name)

    async def __typed(self, call: Awaitable[Any], returns: Any, name: str) -> Any:
        return self.__give_back(await call, returns, name)

    def __bind(self, step: OpenStep) -> "Run":
        return Run(self.__task, step)

    def __call_own_tool(
        self, name: str, args: dict[str, Any], returns: Any, on_edit: OnEdit | None = None
    ) -> Awaitable[Any]:
        return calls.call_tool(self.__task, self.__bind, name, args, returns, on_edit)

    async def record(self, name: str, function: Callable[[], Awaitable[T] | T], key: Any = None) -> T:
        """Record the result of code that is not deterministic but has no side effect. No policy or budget applies.

        A resume finds the record by `name` and `key`. Policy and budget do apply to any steps that the function takes.
        """
        returns = returns_of(function)
        result: T = self.__give_back(await calls.record_call(self.__task, name, function, key, returns), returns, name)
        return result

    def open_turn(self) -> Awaitable[OpenTurn]:
        """For adapters: start this task's conversation turn. Without a conversation it is empty, and is not saved."""
        return open_turn(self.__task)

    def vouch_for(self, *packages: str) -> None:
        """For adapters: let the task park while it waits inside the code of these packages.

        This declares that, outside steps, that code waits only for the task's other asyncio tasks.
        """
        self.__task.execution.vouched |= frozenset(packages)

    # For the library's own code on `Run`: the model loop and flows.

    @property
    def _agent(self) -> object:
        return self.__task.agent

    @property
    def _is_in_step(self) -> bool:
        return (step := self.__current()) is not None and step.key != HANDLER

    @property
    def _home(self) -> Home:
        return self.__task.served.home

    @property
    def _before_end(self) -> list[Callable[[], Awaitable[None]]]:
        """Awaited before the task's end is stored, whatever that end is. A crash may repeat them."""
        return self.__task.before_end

    def _add_turn(self, place: Place, turn: Turn, seen: Bookmark) -> Awaitable[None]:
        return add_turn(self.__task, place, turn, seen)

    def _redoing(self, type: str) -> AbstractContextManager[None]:
        """In a retry: if the earlier task emitted such an event here, no failure in this block is reused."""
        earlier = self.__task.earlier
        return earlier.redoing(self.__steps.first_key(type, None)) if earlier else nullcontext()

    async def _has_given_up_effects(self) -> bool:
        """Whether an effect of this task, or of a child that it has cancelled, was cut short or left behind."""
        if not self.patched("look for effects that were given up"):
            return False
        found: bool = await self._record("given up", partial(orphans.any_effect_given_up, self.__task))
        return found

    def _unique(self, key: str) -> str:
        return unique(self.__task, key)

    def _emit(self, type: str, identity: Any, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Emit an event once, however often the code is resumed, and give its payload."""
        payload: dict[str, Any] = self.__on_loop(partial(self.__steps.instant, type, (type, identity), make))[1]
        return payload

    async def _record(self, name: str, work: Callable[[], Awaitable[Any]], *inputs: Any) -> Any:
        """A step with no effect, and so with no policy and no cost. `work` gives a JSON value."""
        return await self.__steps.run(self.__steps.ask(name, name, *inputs), lambda _: work(), "step.completed")

    async def _record_prompt(self, prompt: Any, work: Callable[[], Awaitable[Any]]) -> tuple[str, Any]:
        """Like `_record`, for what a model is told first. Gives a label too, which stays if the prompt is reworded."""
        step = self.__steps.ask("infer", "infer", prompt)
        step.stands_for = "context.prepared"
        result = await self.__steps.run(step, lambda _: work(), "context.prepared")
        self.__task.prompts[label_within(step.label, step.key)] = Prompt(step)
        return step.key, result

    def _give_up_prompt(self) -> None:
        """Inside the scope of a prompt that the code has cancelled."""
        self.__task.prompts[inside.get()[1]].is_given_up = self.__task.has_given_up_prompt = True

    def _open_unread_turn(self) -> Awaitable[OpenTurn]:
        return open_turn(self.__task, reads_past=False)

    @property
    def _can_be_steered(self) -> bool:
        return bool(self.__task.steered_up_to) and not self._is_in_step

    def _take_steering(self, call: int) -> Awaitable[list[Task]]:
        return steering.take(self.__task, call)

    def _hand_off(self, agent: str, task: Task) -> Awaitable[Task]:
        return delegation.hand_off(self.__task, agent, task)

    @property
    def _holds_anothers_conversation(self) -> bool:
        parent = self.__task.history.submission.parent
        return parent is not None and parent.hands_off

    def _tell_caller(self, messages: list[Message], metadata: dict[str, Any] | None = None) -> None:
        told = self.__task.for_caller
        told["messages"] = [*told.get("messages", ()), *to_json(messages, "The messages")]
        told["metadata"] = told.get("metadata", {}) | (metadata or {})

    async def _call_for_model(self, call: ModelsCall, remember: bool) -> Task:
        """A delegation that a model has asked for, which to middleware is a call of a tool."""
        return (await call_as_tool(self.__task, self.__bind, call, remember)).raise_for_state()

    def _capabilities_of(self, tool: str) -> Sequence[str] | None:
        found = self.__task.served.tools.get(tool)
        return found.capabilities if found else None

    def _is_denied(self, capabilities: Sequence[str]) -> bool:
        """By the context's permissions, whatever the arguments."""
        action = RunAction("tool.call", "", {}, tuple(capabilities))
        return any(effect_of(each.permissions, action) == "deny" for each in self.context.limits if each.permissions)

    def _next_call_number(self) -> int:
        return next(self.__task.model_calls)

    def _cards(self) -> Awaitable[Mapping[str, AgentCard]]:
        """The registry as it is now, and so only for use inside a step."""
        return self.__task.mesh.registry.cards()

    async def _events_of(self, child: Task) -> list[RunEvent]:
        """Only for use inside a step."""
        history = await self.__task.mesh.journals.load(child.id, child.agent)
        return history.events if history else []
