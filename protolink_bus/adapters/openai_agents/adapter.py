"""A task as one run of the agent, and as one turn of its conversation."""

import asyncio
from collections.abc import Mapping
from copy import copy
from typing import Any

from agents import (
    Agent,
    AgentsException,
    InputGuardrailTripwireTriggered,
    MultiProvider,
    OutputGuardrailTripwireTriggered,
)
from agents.run_config import RunOptions

from protolink_bus.adapters import OpenTurn, Options, opening
from protolink_bus.adapters.openai_agents import messages, survey
from protolink_bus.adapters.openai_agents.runner import Host, hosting
from protolink_bus.adapters.openai_agents.transcript import Transcript
from protolink_bus.data.task import Task
from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm import ChatMessage
from protolink_bus.run.run import Run

_NOT_OPTIONS = {
    "context": "Give it as deps=lambda task, run: context.",
    **dict.fromkeys(
        ("session", "conversation_id", "previous_response_id"), "A task's session_id keeps the conversation."
    ),
}


class AgentsAdapter:
    def __init__(self, agent: Agent[Any], options: Options) -> None:
        _check_run_options(options.run_options)
        survey.check(agent, options)
        self._agent, self._options = agent, options
        self._provider = MultiProvider()

    async def answer(self, task: Task, run: Run) -> Any:
        run.vouch_for("agents")
        options = self._options
        turn = await run.open_turn() if options.remember else OpenTurn()
        turn.messages += opening(task)
        said, transcript = messages.as_input([*turn.past, *turn.messages]), Transcript(turn.messages)
        given = {**options.run_options, "context": options.make_deps(task, run)}
        with hosting(Host(options, self._provider, asyncio.get_running_loop())) as runner:
            try:
                result = await runner.run_durably(self._in_charge(turn.past), said, given, transcript)
            except AgentsException as error:
                transcript.add_items(error.run_data.new_items if error.run_data else ())
                if isinstance(error, InputGuardrailTripwireTriggered):
                    transcript.block_prompt()
                elif isinstance(error, OutputGuardrailTripwireTriggered):
                    transcript.block_answer()
                raise
        transcript.add_items(result.new_items)
        transcript.end_with(result.final_output)
        return result.final_output

    def _in_charge(self, past: list[ChatMessage]) -> Agent[Any]:
        """The agent that had the last word goes on, as with `result.last_agent`."""
        first, name = self._agent, messages.last_speaker(past)
        if name in (None, first.name) or (last := survey.find(first, name)) is None:
            return first
        # The SDK runs only the input guardrails of the agent that begins, and a hand-off must not lift ours.
        last = copy(last)
        last.input_guardrails = first.input_guardrails + [
            each for each in last.input_guardrails if each not in first.input_guardrails
        ]
        return last


def adapt(theirs: Agent[Any], options: Options) -> AgentsAdapter:
    return AgentsAdapter(theirs, options)


def _check_run_options(given: Mapping[str, Any]) -> None:
    known = RunOptions.__annotations__.keys() - _NOT_OPTIONS.keys()
    for name in given:
        if name not in known:
            raise UsageError(f"run_options takes no {name!r}. {_NOT_OPTIONS.get(name) or suggest(name, known).strip()}")
