"""A model passes its conversation on.

The agent that the client addresses keeps the conversation, and delegates each turn to whoever holds it. A holder that
passes it on only names the next, so the tree stays one level deep however often that happens.
"""

from collections.abc import Mapping
from functools import cache, lru_cache

from msgspec.structs import replace

from protolink_bus.agent import Agent
from protolink_bus.data.card import AgentCard
from protolink_bus.data.content import Message
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import as_text
from protolink_bus.errors import BudgetExceededError, DeniedError, ModelError, NotFoundError, RejectedError
from protolink_bus.inference.retelling import retold, unseen
from protolink_bus.inference.transcript import Transcript
from protolink_bus.llm import ChatMessage, ToolCall, ToolSpec
from protolink_bus.llm.chat import AGENT_HANDOFF
from protolink_bus.llm.output import Output
from protolink_bus.run.run import Run

NEXT = "handoff"
"""In the metadata of a holder's task: the agent that it passes the conversation on to."""


def instruction(agent: Agent, cards: Mapping[str, AgentCard]) -> str:
    lines = (f"- {name}: {cards[name].description}" if name in cards else f"- {name}" for name in agent.handoffs)
    return "\n".join([f"You can hand the conversation to one of these with {AGENT_HANDOFF}:", *lines])


@cache
def _spec(names: tuple[str, ...]) -> ToolSpec:
    schema = {"type": "object", "properties": {"agent": {"type": "string", "enum": [*names]}}, "required": ["agent"]}
    return ToolSpec(AGENT_HANDOFF, "Hand the conversation to an agent, who sees it and answers from here on.", schema)


@lru_cache(256)
def with_handoff(tools: tuple[ToolSpec, ...], names: tuple[str, ...]) -> tuple[ToolSpec, ...]:
    return (*tools, _spec(names))


class Handoffs:
    def __init__(
        self, run: Run, agent: Agent, names: tuple[str, ...], transcript: Transcript, task: Task, output: Output | None
    ) -> None:
        self._run, self._agent, self._names, self._transcript = run, agent, names, transcript
        self._prompt = _prompt_of(task, output.schema if output else None)
        # A retry must begin where its task did, though that has since moved the conversation on.
        start = [transcript.bookmark.holder, transcript.has_past]
        holder, self._has_past = run._emit("step.recorded", "holder", lambda: {"result": start})["result"]
        holder = None if run._holds_anothers_conversation else holder
        self._next, self._by, self._count = holder, "", 0

    def ask_for(self, call: ToolCall) -> ChatMessage:
        """It happens once the reply's other calls have run."""
        name, problem = call.args.get("agent"), None
        if name not in self._names:
            problem = f"You can hand off only to: {', '.join(self._names)}."
        elif self._next:
            problem = f"You are handing off to {self._next} already."
        else:
            self._next, self._by = name, self._agent.name
        text = problem or f"The conversation goes to {name}."
        return ChatMessage("tool", text, call_id=call.id, name=call.name, is_error=problem is not None)

    async def follow(self) -> Task | None:
        """The task that has answered in our place, or None if it is our model's turn."""
        run, turn, own = self._run, self._transcript.turn, self._agent.name
        while (agent := self._next) and agent != own:
            self._next = None
            if self._by:
                run._emit("conversation.handed_off", None, lambda: {"by": self._by, "to": agent})
            if run._holds_anothers_conversation:
                run._tell_caller(self._this_turn()[1], {NEXT: agent})
                return self._ends_with(Task(), f"[The conversation goes to {agent}.]")
            try:
                child = await self._delegate(agent)
            except (NotFoundError, DeniedError) as error:
                turn.messages.append(ChatMessage("user", f"[The conversation cannot go to {agent}. {error}]"))
                turn.holder = own
                return None
            if NEXT not in child.metadata:
                return self._ends_with(child, as_text(child.result))
            self._next, self._by = as_text(child.metadata[NEXT]), agent
        if self._next:  # it has come back to us
            if self._by:
                run._emit("conversation.handed_off", None, lambda: {"by": self._by, "to": own})
            self._next, turn.holder = None, own
        return None

    def _ends_with(self, task: Task, words: str) -> Task:
        self._transcript.add_reply(ChatMessage("assistant", words))
        self._transcript.answered = True
        return task

    async def _delegate(self, agent: str) -> Task:
        transcript, turn, self._count = self._transcript, self._transcript.turn, self._count + 1
        if self._count > self._agent.max_depth:
            raise BudgetExceededError(f"The conversation was handed off {self._count} times in one turn (max_depth).")
        seen, turn.holder = transcript.bookmark.seen.get(agent, 0), agent
        past = await unseen(self._run, agent, seen, transcript.since) if self._has_past else []
        before, done, steering = self._this_turn()
        asked = Task(messages=[*past, *before, *done, self._prompt, *steering])  # the user has the last word
        child = await self._run._hand_off(agent, asked)
        for message in child.messages[len(asked.messages) :]:
            transcript.hear(message)
        if child.state is TaskState.COMPLETED or _was_refused(child):
            turn.seen_by = turn.seen_by | {agent: transcript.bookmark.turns}
        if _was_refused(child):  # told again with the next turn, it would stop that too
            transcript.withhold(0)
            transcript.refused = not past  # the cause may lie there, so keep the turn that says it has been told
        if child.state is TaskState.REJECTED:
            raise RejectedError(child.error or f"{agent!r} has rejected the turn.")
        child.raise_for_state()
        return child

    def _this_turn(self) -> tuple[list[Message], list[Message], list[Message]]:
        """What came with the prompt, what has been done since, and the steering messages."""
        turn, steering = self._transcript.turn, self._transcript.steering
        since = turn.messages[turn.prompt_index + 1 :]
        done = (each for each in since if not any(each is other for other in steering))
        return retold(turn.messages[: turn.prompt_index]), retold(done), retold(steering)


def _was_refused(child: Task) -> bool:
    """By a guardrail, or by the model's server before any tool has run."""
    failure, has_acted = child.failure, bool(child.usage and child.usage.tool_calls)
    is_final = failure is not None and failure.code == ModelError.code and not failure.attributes.get("retryable")
    return child.state is TaskState.REJECTED or (is_final and not has_acted)


def _prompt_of(task: Task, schema: Mapping[str, object] | None) -> Message:
    """The user's message for a holder, who must answer in the form that we would have."""
    message = task.messages[-1] if task.messages else Message.user("")
    wanted = {} if schema is None else {"output_schema": schema}
    return replace(message, parts=[replace(each, metadata=each.metadata | wanted) for each in message.parts])
