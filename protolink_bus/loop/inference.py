"""Ask the model, do what it asks for, and ask again until it answers."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from protolink_bus.data.task import Task
from protolink_bus.errors import BudgetExceededError, ModelError
from protolink_bus.llm import LLM, ChatMessage, ContextOverflowError, Reply, Request, ToolCall
from protolink_bus.loop.briefing import Briefing, brief
from protolink_bus.loop.compaction import Compactor
from protolink_bus.loop.model_call import call_model
from protolink_bus.loop.opening import opening
from protolink_bus.loop.output import Output
from protolink_bus.loop.retrieval import retrieve
from protolink_bus.loop.toolbox import act, tool_specs
from protolink_bus.loop.transcript import Transcript
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.steps import Step, labelled, scope

_MAX_SHRINKS = 4


async def infer(execution: Execution, llm: LLM, task: Task, output: Any, instruction: str | None) -> Any:
    agent, steps = execution.host.agent, execution.steps
    key, messages = steps.key("infer", task.identity()[0]), opening(task)
    prompt, typed = messages[-1].content, _output(task, output, agent.output)
    # What a tool asks the model for its own ends is no part of the conversation.
    session = execution.context.session_id if agent.remember and scope.get()[0] is None else None
    transcript = Transcript(execution, key, session, messages)

    async def prepare(step: Step) -> Any:
        if typed:
            await asyncio.to_thread(typed.verify)
        briefing = await brief(execution.host, llm, task, prompt, instruction)
        if session is not None:
            await transcript.recall(briefing)
        return msgspec.to_builtins(briefing)

    with labelled(key):
        briefing = msgspec.convert(await steps.run(key, "infer", prepare, "context.prepared"), Briefing)
        transcript.begin(briefing, [] if briefing.retrieval == "auto" else await retrieve(execution, briefing, prompt))
        try:
            answer = await _Loop(execution, llm, briefing, transcript, typed).answer()
        except ModelError as error:
            transcript.refused = not error.retryable
            raise
        finally:
            transcript.over = True
    return typed.value(answer) if typed else answer


def _output(task: Task, asked: Any, default: Any) -> Output | None:
    """What this call asks for, or else the task, or else the agent."""
    for part in task.messages[-1].parts if asked is None and task.messages else ():
        asked = part.metadata.get("output_schema", asked)
    asked = default if asked is None else asked
    return None if asked is None or asked is str else Output(asked)


class _Loop:
    def __init__(
        self, execution: Execution, llm: LLM, briefing: Briefing, transcript: Transcript, output: Output | None
    ) -> None:
        self._execution, self._llm, self._briefing = execution, llm, briefing
        self._transcript, self._output = transcript, output
        self._system = ChatMessage("system", briefing.system)
        self._tools = tool_specs(execution.host, briefing.delegates, briefing.search)
        self._compactor = Compactor(execution, llm, briefing, transcript)

    async def answer(self) -> str:
        execution, transcript, failures = self._execution, self._transcript, 0
        messages, limit = transcript.turn.messages, execution.host.agent.max_iterations
        for _ in range(limit):
            reply = await self._reply()
            transcript.add_reply(reply.message)
            if reply.problem:
                if (failures := failures + 1) > self._llm.max_parse_failures:
                    raise ModelError(f"The model gave {failures} unusable replies in a row. The last: {reply.problem}")
                messages.append(ChatMessage("user", reply.problem))
            elif len(calls := reply.message.tool_calls) == 1:
                messages.append(await act(execution, calls[0], self._briefing.max_result_chars))
                failures = 0
            elif calls:
                messages += await self._act_together(calls)
                failures = 0
            else:
                transcript.answered = True
                return reply.message.content
        raise BudgetExceededError(f"The model gave no answer in {limit} calls (max_iterations).")

    async def _reply(self) -> Reply:
        execution, window, shrinks = self._execution, self._briefing.window, 0
        transcript, number = self._transcript, next(execution.model_calls)
        if window:
            await self._compactor.fit()
        while True:
            asked = partial(self._with_past, number) if transcript.has_past else self._request(number, ())
            try:
                reply = await call_model(execution, self._llm, asked, self._output, transcript.streamed)
            except ContextOverflowError:
                if (shrinks := shrinks + 1) > _MAX_SHRINKS or not await self._compactor.shrink():
                    raise
            except ModelError as error:
                # A tool may return a picture to a model that cannot see.
                if error.retryable or not transcript.drop_new_files():
                    raise
            else:
                if window:
                    self._compactor.learn(reply)
                return reply

    async def _with_past(self, number: int) -> Request:
        return self._request(number, await self._transcript.earlier())

    def _request(self, number: int, earlier: Sequence[ChatMessage]) -> Request:
        messages = [self._system, *earlier, *self._transcript.turn.shown()]
        return Request(messages, self._tools, self._output.schema if self._output else None, number)

    async def _act_together(self, calls: Sequence[ToolCall]) -> list[ChatMessage]:
        results = self._transcript.results

        async def one(call: ToolCall) -> None:
            results[call.id] = await act(self._execution, call, self._briefing.max_result_chars)

        await asyncio.gather(*map(one, calls))
        return [results.pop(call.id) for call in calls]
