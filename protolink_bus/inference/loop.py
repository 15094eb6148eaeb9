"""Ask the model, do what it asks for, and ask again until it answers."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.data.task import Task
from protolink_bus.errors import BudgetExceededError, ModelError, UsageError
from protolink_bus.inference.compaction import Compactor
from protolink_bus.inference.opening import opening
from protolink_bus.inference.retrieval import retrieve
from protolink_bus.inference.setup import Setup, set_up
from protolink_bus.inference.toolbox import Toolbox
from protolink_bus.inference.transcript import Transcript
from protolink_bus.llm import LLM, ChatMessage, ContextOverflowError, Reply, Request, ToolCall
from protolink_bus.llm.output import Output
from protolink_bus.memory.places import place_of
from protolink_bus.run.run import Run
from protolink_bus.tools.tool import Tool

_MAX_SHRINKS = 4


class Inference:
    """One agent's model loop."""

    def __init__(self, agent: Agent, tools: Mapping[str, Tool]) -> None:
        self._agent, self._toolbox = agent, Toolbox(agent, tools)

    async def infer(self, run: Run, task: Task, output: Any, instruction: str | None) -> Any:
        agent, toolbox, messages = self._agent, self._toolbox, opening(task)
        if (llm := agent.llm) is None:
            raise UsageError(f"Agent {agent.name!r} has no model: give it llm=.")
        prompt, typed = messages[-1].content, _output(task, output, agent.output)
        # What a tool asks the model for its own ends is no part of the conversation.
        place = place_of(run._home, run.context)
        remembers = place is not None and agent.remember and not run._is_in_step
        transcript = Transcript(run, place, messages)

        async def prepare() -> Any:
            if typed:
                await asyncio.to_thread(typed.verify)
            setup = set_up(agent, llm, toolbox, await toolbox.roster(run), task, prompt, instruction)
            if remembers:
                await transcript.recall(setup)
            return msgspec.to_builtins(setup)

        key, recorded = await run._record_prompt(task.identity()[0], prepare)
        setup = msgspec.convert(recorded, Setup)
        with run.scope(key):
            passages = [] if setup.retrieval == "auto" else await retrieve(run, toolbox, setup, prompt)
            transcript.begin(key, setup, passages)
            try:
                answer = await _Loop(run, llm, toolbox, setup, transcript, typed).answer(agent.max_iterations)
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
        self, run: Run, llm: LLM, toolbox: Toolbox, setup: Setup, transcript: Transcript, output: Output | None
    ) -> None:
        self._run, self._llm, self._toolbox, self._setup = run, llm, toolbox, setup
        self._transcript, self._output = transcript, output
        self._system = ChatMessage("system", setup.system)
        self._compactor = Compactor(run, llm, setup, transcript)

    async def answer(self, limit: int) -> str:
        transcript, failures = self._transcript, 0
        messages = transcript.turn.messages
        for _ in range(limit):
            reply = await self._reply()
            transcript.add_reply(reply.message)
            if reply.problem:
                if (failures := failures + 1) > self._llm.max_parse_failures:
                    raise ModelError(f"The model gave {failures} unusable replies in a row. The last: {reply.problem}")
                messages.append(ChatMessage("user", reply.problem))
            elif len(calls := reply.message.tool_calls) == 1:
                messages.append(await self._act(calls[0]))
                failures = 0
            elif calls:
                messages += await self._act_together(calls)
                failures = 0
            else:
                transcript.answered = True
                return reply.message.content
        raise BudgetExceededError(f"The model gave no answer in {limit} calls (max_iterations).")

    async def _reply(self) -> Reply:
        run, window, shrinks = self._run, self._setup.window, 0
        transcript, number = self._transcript, run._next_call_number()
        if window:
            await self._compactor.fit()
        while True:
            asked = partial(self._with_past, number) if transcript.has_past else self._request(number, ())
            try:
                reply = await run._call_model(self._llm, asked, self._output, transcript.streamed)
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
        tools = self._toolbox.specs(self._setup.delegates, self._setup.search)
        return Request(messages, tools, self._output.schema if self._output else None, number)

    async def _act(self, call: ToolCall) -> ChatMessage:
        """A delegate remembers if the model that calls it does."""
        setup = self._setup
        return await self._toolbox.act(self._run, call, setup.max_result_chars, setup.conversation is not None)

    async def _act_together(self, calls: Sequence[ToolCall]) -> list[ChatMessage]:
        results = self._transcript.results

        async def one(call: ToolCall) -> None:
            results[call.id] = await self._act(call)

        await asyncio.gather(*map(one, calls))
        return [results.pop(call.id) for call in calls]
