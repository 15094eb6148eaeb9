"""The models and tools that a step's body calls by itself. Each call is a step, open from its start to its end."""

import asyncio
import concurrent.futures
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.messages.utils import count_tokens_approximately
from langgraph.errors import GraphBubbleUp

from protolink_bus.adapters.langgraph import replies
from protolink_bus.adapters.langgraph.inner_tools import Answered, is_lost, to_record
from protolink_bus.adapters.langgraph.messages import to_chat
from protolink_bus.adapters.langgraph.progress import FATAL, Progress
from protolink_bus.adapters.langgraph.values import shown
from protolink_bus.background import log
from protolink_bus.data.ids import short_hash
from protolink_bus.data.values import canonical
from protolink_bus.errors import OutcomeUnknownError, UsageError
from protolink_bus.llm import Reply
from protolink_bus.run.run import ModelCall

T = TypeVar("T")


def wait_from_thread(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    return result_in_thread(asyncio.run_coroutine_threadsafe(work, loop))


def result_in_thread(future: concurrent.futures.Future[T]) -> T:
    try:
        return future.result()
    except concurrent.futures.CancelledError:  # an `Exception`, which a fallback or a retry would catch
        raise asyncio.CancelledError from None


class _Call:
    """The step runs in an asyncio task of its own, while the caller makes the call."""

    step: asyncio.Task[Any]
    model: ModelCall | None = None

    def __init__(self) -> None:
        self.decided = asyncio.Event()
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def begin(self) -> Awaitable[Any]:
        self.decided.set()
        return self.outcome


class InnerCalls:
    def __init__(self, progress: Progress) -> None:
        self._progress, self.loop = progress, progress.loop
        self.thread: int | None = None
        """The one that a sync body runs in."""
        self.own_tool: str | None = None
        """The tool that is the body itself, and so has its step."""
        self.own_run: UUID | None = None
        self.seen: set[UUID] = set()
        self._open: dict[UUID, _Call] = {}
        self._fatal: BaseException | None = None
        self._models: list[tuple[str, asyncio.Task[Reply]]] = []
        """All model calls so far, with the digests of their prompts."""
        self._earlier: list[tuple[str, asyncio.Task[Reply]]] = []
        """Those from before an interrupt that the body has yet to make again."""
        self._tools: list[tuple[str, Any, asyncio.Task[Any]]] = []
        self._earlier_tools: list[tuple[str, Any, asyncio.Task[Any]]] = []
        self._labels: Counter[str] = Counter()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """One run of the body, which cannot swallow a fatal error."""
        self._earlier = [each for each in self._models if each[1].done() and not each[1].cancelled()]
        self._earlier_tools = [each for each in self._tools if each[2].done() and not each[2].cancelled()]
        self.own_run, self._labels = None, Counter()
        try:
            yield
        except Exception:
            if self._fatal is None:
                raise
        finally:
            for run_id in self.seen:
                replies.withdraw(run_id)
        if self._fatal:
            raise self._fatal

    def is_side_thread(self) -> bool:
        return threading.get_ident() != self.thread

    def label(self, kind: str, input: Any) -> str:
        """Tells the body's graphs and tasks apart. Threads start theirs in any order, so there the input must."""
        if self.is_side_thread() and threading.get_ident() != self._progress.thread:
            with suppress(UsageError):
                kind += f" {short_hash(canonical(shown(input)))}"
        self._labels[kind] += 1
        return f"{kind} {self._labels[kind]} "

    def is_own(self, run_id: UUID, name: str) -> bool:
        if self.own_run is None and name == self.own_tool:
            self.own_run = run_id
            self.seen.add(run_id)
        return self.own_run == run_id

    async def start_model(
        self, run_id: UUID, messages: list[BaseMessage], metadata: dict[str, Any], in_side_thread: bool = False
    ) -> Reply | None:
        """Returns once the call may begin, or with the reply that it has had before."""
        self.seen.add(run_id)
        digest = short_hash(repr([(each.type, each.content) for each in messages]).encode(errors="replace"))
        if self._earlier:
            found = next((each for each in self._earlier if each[0] == digest), self._earlier[0])
            self._earlier.remove(found)
            return found[1].result()
        call, run = _Call(), self._progress.run

        async def respond(model: ModelCall) -> Reply:
            call.model, model.meter.is_sent = model, True
            model.estimate_input = lambda: count_tokens_approximately(messages)
            return _reply((await call.begin()).generations[0][0].message, model)

        async def step() -> Reply:
            # Threads start their calls in any order, so only the prompt tells whose a recorded reply is.
            with run.scope(digest) if in_side_thread else nullcontext():
                provider, name = metadata.get("ls_provider") or "", metadata.get("ls_model_name") or ""
                return await run.call_model(respond, provider=provider, model=name, price=self._progress.options.price)

        self._start(run_id, call, step)
        self._models.append((digest, call.step))
        if not await self._may_begin(run_id, call):
            reply: Reply = call.step.result()
            return reply
        assert call.model
        call.model.made_here()
        return None

    async def start_tool(self, run_id: UUID, name: str, text: str, details: dict[str, Any]) -> None:
        """Returns once the call may begin, or raises `Answered` with the result that it has had before."""
        self.seen.add(run_id)
        progress, call, inputs = self._progress, _Call(), details.get("inputs")
        args, call_id = shown({"input": text} if inputs is None else inputs), details.get("tool_call_id")

        async def wait(_: Any) -> Any:
            return to_record(await call.begin(), name, call_id)

        if earlier := next((each for each in self._earlier_tools if each[:2] == (name, args)), None):
            self._earlier_tools.remove(earlier)
            step = earlier[2]
        else:
            tool = progress.options.tool(name, wait, needs_approval=call_id in progress.needs_approval)
            self._start(run_id, call, lambda: progress.run.call_tool(name, args, tool))
            self._tools.append((name, args, step := call.step))
            if await self._may_begin(run_id, call):
                return
        if not is_lost(step.result()):
            raise Answered(step.result())
        if name not in progress.options.idempotent:
            # With more steps on record the task stops here and does not fail, and its status names this step.
            await progress.run.record(f"a second call of {name}, which is not idempotent", lambda: None)
            self._fatal = UsageError(
                f"The tool {name!r} has run, and its result could not be recorded for the code that calls it again."
                " Return plain data from it, or name it in wrap(idempotent=[...])."
            )
            raise self._fatal

    def stream(self, run_id: UUID, text: str) -> None:
        if (call := self._open.get(run_id)) and call.model and not call.step.done():
            call.model.stream(text)

    async def end(self, run_id: UUID, output: Any, error: BaseException | None) -> None:
        """Returns once the result is recorded, so that the journal has the order of the body's steps."""
        if replies.withdraw(run_id):
            log().warning(
                "A model was called again in a node that ran again. With stream(), or with a cache setting of its own,"
                " it cannot be given its recorded reply."
            )
        if (call := self._open.pop(run_id, None)) is None or call.step.done():
            return
        if error is None:
            call.outcome.set_result(output)
        elif isinstance(error, Exception) and not isinstance(error, OutcomeUnknownError | GraphBubbleUp):
            call.outcome.set_exception(error)
        else:
            call.step.cancel()  # which leaves an effect unknown
        await asyncio.wait([call.step])
        if isinstance(error, FATAL):
            self._fatal = self._fatal or error
        if error is None:
            call.step.result()

    def _start(self, run_id: UUID, call: _Call, step: Callable[[], Awaitable[Any]]) -> None:
        async def take_step() -> Any:
            try:
                return await step()
            except FATAL as error:
                self._fatal = self._fatal or error
                raise

        def on_done(task: asyncio.Task[Any]) -> None:
            call.decided.set()
            if not task.cancelled():
                task.exception()  # the caller has it

        if self._fatal:
            raise self._fatal
        self._open[run_id], call.step = call, asyncio.create_task(take_step())
        call.step.add_done_callback(on_done)

    async def _may_begin(self, run_id: UUID, call: _Call) -> bool:
        """False if the step has a recorded result. Raises its recorded error, or the refusal."""
        try:
            await call.decided.wait()
        except asyncio.CancelledError:
            call.step.cancel()
            raise
        if call.step.done():
            del self._open[run_id]
            call.step.result()
        return not call.step.done()


def _reply(message: BaseMessage, call: ModelCall) -> Reply:
    if not (usage := getattr(message, "usage_metadata", None)):  # a budget must bind all the same
        return Reply(to_chat(message), call.estimate_input(), count_tokens_approximately([message]))
    details = usage.get("input_token_details", {})
    return Reply(
        to_chat(message),
        usage["input_tokens"],
        usage["output_tokens"],
        cached_tokens=details.get("cache_read") or 0,
        cache_write_tokens=details.get("cache_creation") or 0,
    )
