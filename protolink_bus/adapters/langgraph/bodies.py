"""The user's code as the body of a step. An `interrupt` in it is a question, after whose reply it runs again."""

import dataclasses
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, Self

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.runnables.config import run_in_executor, var_child_runnable_config
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.types import Interrupt

from protolink_bus.adapters.langgraph.callbacks import watching
from protolink_bus.adapters.langgraph.inner_calls import InnerCalls
from protolink_bus.adapters.langgraph.progress import current_progress, finished, setting, without_fatal
from protolink_bus.adapters.langgraph.values import TAG, decode, encode, has_tag, shown
from protolink_bus.data.values import as_text
from protolink_bus.errors import UsageError
from protolink_bus.functions import call_function, is_async

# LangGraph's private keys. Its public way to answer an interrupt stops the whole graph, and so would end the step.
_SCRATCHPAD, _CHECKPOINTER, _CALL = "__pregel_scratchpad", "__pregel_checkpointer", "__pregel_call"

_body: ContextVar["Body"] = ContextVar("the body of the next step")


class Body:
    def __init__(
        self,
        title: str,
        config: RunnableConfig,
        invoke: Callable[[RunnableConfig], Any] | None,
        ainvoke: Callable[[RunnableConfig], Awaitable[Any]] | None,
        may_ask: bool,
    ) -> None:
        self._title, self._config, self._invoke, self._ainvoke, self._may_ask = title, config, invoke, ainvoke, may_ask
        self._progress = current_progress()
        self._answers: list[Any] = []
        self.calls = InnerCalls(self._progress)
        self.finished: dict[str, Any] = {}
        """The results of its own parts. A resume does not run a body that has failed, so no other body may use them."""
        self.encode: Callable[[Any], Any] = encode
        self.answer_itself: Callable[[Interrupt], Any] = lambda _: None
        """Gives None for an interrupt that is a person's to answer."""

    @classmethod
    def of(cls, title: str, bound: Any, state: Any, config: RunnableConfig, may_ask: bool) -> Self:
        ainvoke = None if _is_sync(bound) else partial(bound.ainvoke, state)
        return cls(title, config, partial(bound.invoke, state), ainvoke, may_ask)

    async def take_step(self, name: str, place: str, **judged: Any) -> Any:
        """The user's code may do anything, so it is an effect unless it is said to be idempotent."""
        progress = self._progress
        capabilities = progress.options.tool_capabilities.get(name, ())
        options = {"idempotent": self._may_ask, "capabilities": capabilities}
        options |= {key: shown(each) for key, each in judged.items()} if capabilities else {}
        # It is the same function each time, so that a call after a timeout is known for the same call.
        function: Any = _call_on_loop if self._ainvoke or self._may_ask else _call_in_thread
        with setting(_body, self):
            return result_from(await progress.once(place, partial(progress.run.step, name, function, **options)))

    async def record(self, name: str, place: str) -> Any:
        return await self._progress.once(place, partial(self._progress.run.record, name, self.on_loop))

    def in_thread(self) -> Any:
        """A sync effect is the step's own thread, so that its result still counts when it comes late."""
        try:
            with self._attempt() as config:
                result = self._invoke_here(config)
        except ParentCommand as error:
            return self._for_parent(error)
        return self.encode(result)

    async def on_loop(self) -> Any:
        question = ""
        while True:
            try:
                with self._attempt() as config:
                    result = await self._call(config)
                return self.encode(result)
            except ParentCommand as error:
                return self._for_parent(error)
            except GraphInterrupt as error:
                (asked,) = error.args[0]
                question = prompt = _question(asked)
                answer = self.answer_itself(asked)
            except Exception as error:
                if not (is_invalid_resume(error) and question):
                    raise
                self._answers.pop()
                answer, prompt = None, f"That reply does not fit. {question}"
            while answer is None:  # which LangGraph takes for no answer
                answer = await self._progress.run.ask(prompt)
            self._answers.append(answer)

    async def _call(self, config: RunnableConfig) -> Any:
        if self._ainvoke:
            try:
                return await self._ainvoke(config)
            except NotImplementedError as error:  # from a middleware that has only the sync hook
                if not (self._invoke and str(error).startswith("Asynchronous implementation of")):
                    raise
        return await call_function(self._invoke_here, config)

    def _invoke_here(self, config: RunnableConfig) -> Any:
        assert self._invoke
        self.calls.thread = threading.get_ident()
        return self._invoke(config)

    @contextmanager
    def _attempt(self) -> Iterator[RunnableConfig]:
        answers, configurable = iter(self._answers), self._config["configurable"]
        scratchpad = dataclasses.replace(
            configurable[_SCRATCHPAD],
            resume=[],
            interrupt_counter=count().__next__,
            get_null_resume=lambda consume=False: next(answers, None) if consume else None,
        )
        config = self._config.copy()
        config["configurable"] = {**configurable, _SCRATCHPAD: scratchpad, _CHECKPOINTER: None}
        config["configurable"][_CALL] = partial(self._call_task, configurable[_CALL])
        try:
            with setting(var_child_runnable_config, config), setting(finished, self.finished), watching(self.calls):
                yield config
        except GraphInterrupt:
            if not self._may_ask:
                raise UsageError(
                    f"{self._title} calls interrupt(), so it starts again after the reply."
                    " Name it in wrap(idempotent=[...]), and keep its effects in a @task or in another node."
                ) from None
            raise

    def _call_task(self, schedule: Any, function: Any, input: Any, *, retry_policy: Any = None, **options: Any) -> Any:
        """A `@task` is a step of its own. LangGraph still schedules it, with its retries and its timeout."""
        name, progress, (args, kwargs) = function.__name__, self._progress, input
        label = self.calls.label(f"task {name}", input)

        async def task() -> Any:
            def call(_: RunnableConfig) -> Any:
                return function(*args, **kwargs)

            invoke, ainvoke = (None, call) if is_async(function) else (call, None)
            body = Body(f"The task {name!r}", get_config(), invoke, ainvoke, name in progress.options.idempotent)
            progress.check()
            with progress.at(label) as place:
                return await body.take_step(name, place, arguments=[*args, kwargs] if kwargs else args)

        task.__name__ = name
        return schedule(
            task,
            ((), {}),
            retry_policy=retry_policy and [*map(without_fatal, retry_policy)],
            **options | {"cache_policy": None},
        )

    def _for_parent(self, error: ParentCommand) -> Any:
        """A graph that the body ran has sent a command up. Its address has a random id, and the node's name has not."""
        command = error.args[0]
        if command.graph == self._config["configurable"]["checkpoint_ns"]:
            command = dataclasses.replace(command, graph=self._config["metadata"]["langgraph_node"])
        return {TAG: "parent", "value": encode(command)}


def result_from(recorded: Any) -> Any:
    if has_tag(recorded, "parent"):
        raise ParentCommand(decode(recorded["value"]))
    if has_tag(recorded, "answer"):  # a tool's, which is no plain value
        return decode(recorded["value"])
    return decode(recorded)


async def _call_on_loop(**_: Any) -> Any:
    return await _body.get().on_loop()


def _call_in_thread(**_: Any) -> Any:
    return _body.get().in_thread()


def _is_sync(bound: Any) -> bool:
    if isinstance(bound, RunnableLambda):
        return not hasattr(bound, "afunc")
    if not hasattr(bound, "afunc"):
        return False
    return bound.afunc is None or getattr(bound.afunc, "func", None) is run_in_executor


def _question(asked: Interrupt) -> str:
    text = as_text(shown(asked.value))
    return f"{text}\n\nThe reply's JSON Schema: {as_text(asked.response_schema)}" if asked.response_schema else text
