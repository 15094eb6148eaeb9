"""Ask the model, do what it asks for, and ask again until it answers."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import BudgetExceededError, ModelError, UsageError
from protolink_bus.inference import handoff
from protolink_bus.inference.asking import Asker
from protolink_bus.inference.handoff import Handoffs
from protolink_bus.inference.opening import opening
from protolink_bus.inference.retrieval import retrieve
from protolink_bus.inference.roster import Roster
from protolink_bus.inference.setup import Setup, set_up
from protolink_bus.inference.steering import take_steering
from protolink_bus.inference.toolbox import Toolbox
from protolink_bus.inference.transcript import Transcript
from protolink_bus.llm import LLM, ChatMessage, ToolCall, ToolSpec
from protolink_bus.llm.chat import AGENT_HANDOFF
from protolink_bus.llm.output import Output
from protolink_bus.memory.places import place_of
from protolink_bus.run.run import Run
from protolink_bus.tools.tool import Tool


class Inference:
    """One agent's model loop."""

    def __init__(self, agent: Agent, tools: Mapping[str, Tool]) -> None:
        self._agent, self._toolbox = agent, Toolbox(agent, tools)

    async def infer(self, run: Run, task: Task, output: Any, instruction: str | None, is_aside: bool = False) -> Any:
        """An aside is answered with no tools."""
        agent, toolbox, messages = self._agent, self._toolbox, opening(task)
        if (llm := agent.llm) is None:
            raise UsageError(f"Agent {agent.name!r} has no model: give it llm=.")
        prompt, typed = messages[-1].content, _output(task, output, agent.output)
        # What a tool asks the model for its own ends is no part of the conversation.
        place = place_of(run._home, run.context)
        remembers = place is not None and agent.remember and not run._is_in_step
        handoffs = () if not agent.handoffs or is_aside or run._is_in_step else agent.handoffs
        transcript = Transcript(run, place, messages)

        async def prepare() -> Any:
            if typed:
                await asyncio.to_thread(typed.verify)
            roster = Roster([], 0) if is_aside else await toolbox.roster(run)
            told = [instruction, handoff.instruction(agent, await run._cards())] if handoffs else [instruction]
            setup = set_up(agent, llm, toolbox, roster, task, prompt, "\n\n".join(filter(None, told)))
            setup.handoffs, setup.draft = handoffs, bool(agent._handler or typed)
            if remembers:
                await transcript.recall(setup)
            return msgspec.to_builtins(setup)

        key, recorded = await run._record_prompt(task.identity()[0], prepare)
        setup = msgspec.convert(recorded, Setup)
        with run.scope(key):
            passages = [] if setup.retrieval == "auto" or is_aside else await retrieve(run, toolbox, setup, prompt)
            transcript.begin(key, setup, passages)
            try:
                loop = _Loop(run, llm, None if is_aside else toolbox, setup, transcript, typed)
                if setup.handoffs:
                    loop.handoffs = Handoffs(run, agent, setup.handoffs, transcript, task, typed)
                answer = await loop.answer(agent.max_iterations)
            except asyncio.CancelledError:
                run._give_up_prompt()
                raise
            except ModelError as error:
                transcript.refused = not error.retryable
                raise
            finally:
                transcript.over = True
        if isinstance(answer, Task):
            return typed.value(as_text(answer.result)) if typed and answer.state.ended else answer.result
        return typed.value(answer) if typed else answer


def _output(task: Task, asked: Any, default: Any) -> Output | None:
    """What this call asks for, or else the task, or else the agent."""
    for part in task.messages[-1].parts if asked is None and task.messages else ():
        asked = part.metadata.get("output_schema", asked)
    asked = default if asked is None else asked
    return None if asked is None or asked is str else Output(asked)


def _tools(toolbox: Toolbox | None, setup: Setup) -> tuple[ToolSpec, ...]:
    tools = toolbox.specs(setup.delegates, setup.search) if toolbox else ()
    return handoff.with_handoff(tools, setup.handoffs) if setup.handoffs else tools


class _Loop:
    handoffs: Handoffs | None = None

    def __init__(
        self, run: Run, llm: LLM, toolbox: Toolbox | None, setup: Setup, transcript: Transcript, output: Output | None
    ) -> None:
        self._run, self._llm, self._toolbox, self._setup = run, llm, toolbox, setup
        self._transcript = transcript
        self._asker = Asker(run, llm, setup, transcript, partial(_tools, toolbox, setup), output)

    async def answer(self, limit: int) -> str | Task:
        """The model's own, or the task of the agent that it has handed the conversation to."""
        transcript, failures = self._transcript, 0
        messages = transcript.turn.messages
        for call in range(limit + 1):
            if self.handoffs and (other := await self.handoffs.follow()):
                return other
            if call == limit:
                break
            if self._run._can_be_steered:
                await take_steering(self._run, transcript, call)
            reply = await self._asker.reply()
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

    async def _act(self, call: ToolCall) -> ChatMessage:
        """A delegate remembers if the model that calls it does."""
        setup = self._setup
        if self.handoffs and call.name == AGENT_HANDOFF:
            return self.handoffs.ask_for(call)
        if self._toolbox is None:
            return ChatMessage("tool", "You have no tools now. Answer.", call_id=call.id, name=call.name, is_error=True)
        return await self._toolbox.act(self._run, call, setup.max_result_chars, setup.conversation is not None)

    async def _act_together(self, calls: Sequence[ToolCall]) -> list[ChatMessage]:
        results = self._transcript.results

        async def one(call: ToolCall) -> None:
            results[call.id] = await self._act(call)

        await asyncio.gather(*map(one, calls))
        return [results.pop(call.id) for call in calls]
