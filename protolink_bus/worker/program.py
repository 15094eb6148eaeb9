"""What an agent does with a task: wait its turn, then call a tool, the handler or the model, and tell of the end."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.requests import Answer
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import to_json
from protolink_bus.engine.branches import OpenStep, inside, label_within
from protolink_bus.engine.claims import Ending
from protolink_bus.engine.execution import Execution
from protolink_bus.errors import RejectedError, UsageError
from protolink_bus.functions import call_function
from protolink_bus.inference.steering import ASIDE, as_aside
from protolink_bus.mesh.turns import takes_turn
from protolink_bus.run import handler, outcomes, requests, rounds, steering, unawaited
from protolink_bus.run.delegation import STEERED_UP_TO
from protolink_bus.run.retry import EarlierTask
from protolink_bus.run.reuse import carry_over
from protolink_bus.run.run import Run, make_current
from protolink_bus.run.task import RunningTask, ServedAgent
from protolink_bus.worker import endings, turns

_ENDING = "$ending"


class AgentProgram:
    def __init__(self, agent: Agent, served: ServedAgent, execution: Execution) -> None:
        self._agent, self._served, self._execution = agent, served, execution
        self._task = RunningTask(served, execution)
        if execution.history.events and handler.is_unfinished(self._task):
            execution.steps.root.drop_script()  # it is settled first, and a replay would let no step begin

    async def perform(self) -> Ending:
        running = self._task
        task = running.prepare()
        if running.history.submission.retry and rounds.needs_earlier_task(running.history):
            await self.load_earlier_task()
        if running.history.round:
            inside.set((None, label_within("", f"round {running.history.round}")))
        if self._agent._handler and not running.journal.confirmed_at and not self._tool_calls(task):
            await self._claim()
        running.steps.check_open()
        ending: Ending = await self._task.steps.root.run(asyncio.current_task(), self.work(task))
        if running.writes:
            unawaited.check(running)
        return ending

    async def _claim(self) -> None:
        """So that even a handler's own code runs in one place."""
        if not self._task.journal.dry_run:
            await self._task.journal.stored()

    async def load_earlier_task(self) -> None:
        running = self._task
        running.earlier = running.steps.earlier = earlier = await EarlierTask.load(running.mesh, running.history)
        earlier.carry_over = partial(carry_over, running)
        if script := earlier.recording.script(""):
            self._task.steps.root.keys.follow(script)

    def _tool_calls(self, task: Task) -> list[Part]:
        """Those that go straight to tools."""
        calls = [part for part in task.messages[-1].parts if part.type == "tool_call"] if task.messages else []
        names, tools = map(tool_name, calls), self._served.tools
        if self._agent._handler and not all(name in tools or self._task.requested_tool(name) for name in names):
            return []
        return calls

    async def work(self, task: Task) -> Ending:
        agent, running, run = self._agent, self._task, Run(self._task)
        make_current(running)
        if not running.history.round and takes_turn(running.history):
            aside = partial(self._answer_aside, task, run) if self._is_steerable(task) else None
            if ending := await turns.wait(running, aside):
                return ending
            await self._execution.take_place()
        if running.earlier and running.earlier.rounds and not running.history.round:
            await rounds.join(running)
        callers = running.context.agent_chain[-2:-1]
        if agent.called_by is not None and callers and callers[0] not in agent.called_by:
            raise RejectedError(f"Agent {agent.name!r} takes no tasks from {callers[0]!r}.")
        if parts := self._tool_calls(task):
            calls = [_tool_call(part) for part in parts]
            outputs = [await _tool_output(run, *call) for call in calls]
            return {"state": TaskState.COMPLETED, "artifacts": [Artifact(outputs)]}
        if agent._handler is not None:
            known = {each.id for each in task.messages} | {each.id for each in task.artifacts}
            if handler.is_effect(running, agent._handler, agent._is_handler_idempotent):
                return self._told(await self._call_as_effect(partial(agent._handler, task, run), known))
            return self._told(_completion(await running.steps.root.call(agent._handler, (task, run), {}), known))
        if agent.llm is None:
            tools = self._served.tools
            offer = f"Call one of its tools: {', '.join(tools)}." if tools else "It has no tools either."
            raise RejectedError(f"Agent {agent.name!r} has no model or handler to read a prompt. {offer}")
        if parent := running.history.submission.parent:
            running.steered_up_to = parent.steered_up_to
        elif running.context.session_id:
            running.steered_up_to = running.history.queued_seq
        return self._told(_answered(await run.infer(task)))

    def _is_steerable(self, task: Task) -> bool:
        """A handler would never see the message, and may be there to check each one."""
        return self._agent.llm is not None and self._agent._handler is None and steering.is_prompt(task)

    async def _answer_aside(self, task: Task, run: Run, pending: str) -> Ending:
        await self._execution.take_place()
        return _answered(await self._served.infer(run, as_aside(task, pending), None, ASIDE, is_aside=True))

    def _told(self, ending: Ending) -> Ending:
        if told := self._task.for_caller:
            metadata = ending.get("metadata", {}) | told["metadata"]
            if self._task.history.submission.parent and self._task.steered_up_to:
                metadata[STEERED_UP_TO] = self._task.steered_up_to
            ending |= {"messages": [*told["messages"], *ending.get("messages", ())], "metadata": metadata}
        return ending

    async def _call_as_effect(self, call: Callable[[], Any], known: set[str]) -> Ending:
        def recordable() -> Any:
            result = call()
            return result if inspect.isawaitable(result) else {_ENDING: _completion(result, known)}

        result = await handler.call_as_effect(self._task, recordable, self._agent._is_handler_idempotent)
        if isinstance(result, dict) and _ENDING in result:
            return {**result[_ENDING], "state": TaskState.COMPLETED}
        return _completion(result, known)  # what a person has settled it with, or an awaitable has given

    def take_answer(self, answer: Answer, stored_at: float) -> None:
        requests.accept(self._task, answer, stored_at)

    def offer(self, step: OpenStep, result: dict[str, Any] | None) -> None:
        outcomes.offer(self._task, step, result)

    async def before_round_end(self) -> None:
        while self._task.before_end:
            await self._task.before_end.pop(0)()

    async def before_end(self, ending: Ending) -> None:
        running = self._task
        if running.before_end:
            await self.before_round_end()
        if running.history.started or running.history.round or running.history.holders:
            cut_short = outcomes.possible_effects(running)
            if running.history.holders:
                cut_short += await outcomes.possible_effects_of_holders(running)
            if cut_short:
                ending["may_have_happened"] = to_json(cut_short, "The effects")
        if ending["state"] is not TaskState.COMPLETED and self._agent._on_abort:
            running.journal.unpause()
            await self._call_on_abort(self._agent._on_abort)

    async def _call_on_abort(self, on_abort: Any) -> None:
        """Whatever it does, the task ends."""
        history, environment = self._task.history, self._served.environment
        earlier = history.round and await self._task.mesh.journals.load(history.task_id, history.agent)
        steps = earlier.steps | history.steps if earlier else history.steps
        done = (each for each in steps.values() if each.type == "action.completed")
        results = {each.payload["name"]: each.payload["result"] for each in sorted(done, key=lambda e: e.sequence)}

        async def call() -> None:
            try:
                await call_function(on_abort, history.task_id, results)
            except (Exception, SystemExit) as error:
                log().error("on_abort failed", task=history.task_id, exc_info=error)

        calling = environment.background.start(call())
        await asyncio.wait([calling], timeout=environment.mesh.settings.cleanup_timeout)
        if calling.cancel():
            log().error("on_abort is out of time", task=history.task_id)

    async def after_end(self) -> None:
        await endings.announce(self._task.mesh, self._task.history, self._execution.canceled)


def _answered(answer: Any) -> Ending:
    return {"state": TaskState.COMPLETED, "artifacts": [Artifact([Part.infer_output(to_json(answer, "The answer"))])]}


def tool_name(part: Part) -> str | None:
    name = part.content.get("tool_name") if isinstance(part.content, dict) else None
    return name if isinstance(name, str) else None


def _tool_call(part: Part) -> tuple[str, dict[str, Any], str | None]:
    if (name := tool_name(part)) is None or not isinstance(args := part.content.get("args", {}), dict):
        raise RejectedError("A tool call needs a `tool_name`, and an object as its `args`.")
    return name, args, part.content.get("call_id")


async def _tool_output(run: Run, name: str, args: dict[str, Any], id: str | None) -> Part:
    edited: dict[str, Any] = {}
    part = Part.tool_output(id, await run.call_tool(name, args, on_edit=edited.update))
    if edited:
        part.metadata["edited_args"] = edited
    return part


class _Returned(msgspec.Struct, omit_defaults=True):
    artifacts: list[Artifact]
    messages: list[Message] = []
    metadata: dict[str, Any] = {}


def _completion(result: Any, known: set[str]) -> Ending:
    """A handler may return any value, a part, an artifact, a message, or a task with new ones of those."""
    if type(result) is str:  # which cannot be malformed
        return {
            "state": TaskState.COMPLETED,
            "artifacts": [Artifact([Part.of(to_json(result, "The handler's result"))])],
        }
    if isinstance(result, Task):
        messages = [each for each in result.messages if each.id not in known]
        returned = _Returned([each for each in result.artifacts if each.id not in known], messages, result.metadata)
    elif isinstance(result, Artifact):
        returned = _Returned([result])
    else:
        returned = _Returned([Artifact(result.parts if isinstance(result, Message) else [Part.of(result)])])
    ending = to_json(returned, "The handler's result")
    try:  # as its readers will
        artifacts = msgspec.convert(ending, _Returned).artifacts
    except msgspec.ValidationError as error:
        raise UsageError(f"The handler's result is malformed: {error}.") from None
    return {"state": TaskState.COMPLETED, **ending, "artifacts": artifacts}
