"""What a model can call: its agent's tools, other agents, and whoever gave it the task."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from protolink_bus.agent import RESERVED, Agent
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.task import Task
from protolink_bus.data.values import to_json
from protolink_bus.errors import BudgetExceededError, InvalidArgumentsError, ProtolinkError
from protolink_bus.inference.offers import DELEGATING
from protolink_bus.inference.results import result_message, with_edit
from protolink_bus.inference.roster import DELEGATION, SEARCH, Roster, roster_of
from protolink_bus.inference.sizes import shorten
from protolink_bus.llm import AGENT_CALL, ChatMessage, ToolCall, ToolSpec
from protolink_bus.run.run import ModelsCall, Run, stops_task
from protolink_bus.tools.tool import Tool


async def ask_user(question: str, run: Run) -> Any:
    """Ask the person who gave you this task for something that only they can tell you, and wait for the reply."""
    return await run.ask(question)


def asking_tool() -> Tool:
    return Tool(ask_user, idempotent=True, capabilities=["user.ask"])


class Toolbox:
    def __init__(self, agent: Agent, tools: Mapping[str, Tool]) -> None:
        self._agent, self._tools = agent, tools
        self._describe()
        self._roster: tuple[object, Roster] = (None, Roster([], 0))

    def _describe(self) -> None:
        self._described = dict(self._tools)
        self._own = tuple(ToolSpec(name, tool.description, tool.input_schema) for name, tool in self._tools.items())
        self._with_delegation = (*self._own, DELEGATION)
        self._with_search = (*self._with_delegation, SEARCH)

    def specs(self, delegates: bool, search: bool) -> tuple[ToolSpec, ...]:
        """The same tuple until the tools change, so that what models derive from it is cached."""
        if self._described != self._tools:
            self._describe()
        return self._with_search if search else self._with_delegation if delegates else self._own

    async def roster(self, run: Run) -> Roster:
        if run.context.limits and run._is_denied(DELEGATING):
            return Roster([], 0)
        if self._agent.delegates != () and (cards := await run._cards()) is not self._roster[0]:
            self._roster = (cards, roster_of(self._agent, cards))
        return self._roster[1]

    async def act(self, run: Run, call: ToolCall, max_chars: int, remember: bool = False) -> ChatMessage:
        """Run one call. What goes wrong goes back to the model, unless the budget is spent or a hook stops it."""
        edited: dict[str, Any] = {}
        try:
            if call.name not in RESERVED:
                result = await run.call_tool(call.name, call.args, on_edit=edited.update)
            elif call.name == AGENT_CALL:
                asked = ModelsCall(call.args, partial(_delegation, self._agent), _answer)
                artifacts = (await run._call_for_model(asked, remember)).artifacts
                result, edited = _answer(artifacts), _edit_in(artifacts)
            else:
                result = await self._search(run, call.args.get("query"))
        except BudgetExceededError:
            raise
        except Exception as error:
            if stops_task(error):
                raise
            text = str(error) if isinstance(error, ProtolinkError) else f"{type(error).__name__}: {error}"
            message = ChatMessage("tool", shorten(text, max_chars), call_id=call.id, name=call.name, is_error=True)
        else:
            message = result_message(call, result, max_chars)
        return with_edit(message, edited, max_chars) if edited else message

    async def _search(self, run: Run, query: Any) -> Any:
        if not isinstance(query, str):
            raise InvalidArgumentsError(f"{SEARCH.name} needs a `query`: a few key words.")

        async def work() -> str:
            return (await self.roster(run)).search(query)

        return await run._record(SEARCH.name, work, query)


def _result_parts(artifacts: list[Artifact]) -> list[Part]:
    return next((each.parts for each in reversed(artifacts) if each.kind == "result" and each.parts), [])


def _edit_in(artifacts: list[Artifact]) -> dict[str, Any]:
    """What an approver has changed in the call of a delegate's tool."""
    changes = parts[0].metadata.get("edited_args") if (parts := _result_parts(artifacts)) else None
    return changes if isinstance(changes, dict) else {}


def _answer(artifacts: list[Artifact]) -> Any:
    """The result with all its parts, such as a text and a picture."""
    parts = _result_parts(artifacts)
    values = [to_json(part, "The result") if part.type == "file" else part.content for part in parts]
    return values[0] if len(values) == 1 else values or None


def _delegation(own: Agent, args: dict[str, Any]) -> tuple[str, Task]:
    agent, prompt, tool = args.get("agent"), args.get("prompt"), args.get("tool")
    action = args.get("action") or ("tool_call" if tool else "infer")
    if isinstance(text := args.get("args"), str):
        with suppress(msgspec.DecodeError, RecursionError):
            args = args | {"args": msgspec.json.decode(text)}
    if agent == own.name:
        raise InvalidArgumentsError("You cannot call yourself. Use your own tools, or answer.")
    if isinstance(agent, str) and action == "infer" and isinstance(prompt, str) and prompt:
        return agent, Task.create_infer(prompt)
    if (
        isinstance(agent, str)
        and action == "tool_call"
        and isinstance(tool, str)
        and isinstance(args.get("args") or {}, dict)
    ):
        return agent, Task.create_tool_call(tool, args.get("args") or {})
    raise InvalidArgumentsError(
        f"{AGENT_CALL} needs `agent`, and either action 'infer' with `prompt`, or 'tool_call' with `tool` and `args`."
    )
