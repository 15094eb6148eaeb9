"""What stands in for a node or a router."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.types import Command, Interrupt, Overwrite
from pydantic import BaseModel

from protolink_bus.adapters.langgraph.bodies import Body, result_from
from protolink_bus.adapters.langgraph.messages import identified
from protolink_bus.adapters.langgraph.progress import current_progress, place_of
from protolink_bus.adapters.langgraph.values import encode
from protolink_bus.errors import UsageError

Work = Callable[[Any, RunnableConfig, str], Awaitable[Any]]
"""From a node's input, its config and its place to its update."""


class _AsyncOnly(Runnable[Any, Any]):
    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        raise UsageError("A wrapped graph is run by its agent.")


class Node(_AsyncOnly):
    def __init__(self, work: Work, message_keys: frozenset[str]) -> None:
        self._work, self._message_keys = work, message_keys

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config
        progress = current_progress()
        progress.check()
        with progress.at(place_of(config)) as place:
            try:
                update = await self._work(input, config, place)
            except ParentCommand as error:
                raise ParentCommand(self._with_ids(error.args[0], progress.new_ids(place))) from None
        progress.check()
        return self._with_ids(update, progress.new_ids(place))

    def _with_ids(self, update: Any, ids: Iterator[str]) -> Any:
        if isinstance(update, list | tuple):
            return [self._with_ids(each, ids) for each in update]
        if isinstance(update, Command):
            is_pairs = isinstance(update.update, list | tuple)
            return update if is_pairs else dataclasses.replace(update, update=self._with_ids(update.update, ids))
        values = update if isinstance(update, dict) else getattr(update, "__dict__", {})
        changes = {key: _with_ids(values[key], ids) for key in sorted(self._message_keys) if values.get(key)}
        if not changes:
            return update
        if isinstance(update, BaseModel):
            return update.model_copy(update=changes)
        return update | changes if isinstance(update, dict) else dataclasses.replace(update, **changes)


def _with_ids(messages: Any, ids: Iterator[str]) -> Any:
    return Overwrite(identified(messages.value, ids)) if isinstance(messages, Overwrite) else identified(messages, ids)


class Router(_AsyncOnly):
    def __init__(self, path: Runnable[Any, Any]) -> None:
        self._path = path

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config
        name = self._path.name or "router"
        with current_progress().at(f"{name} after {place_of(config)}") as place:
            return await record(name, self._path, input, config, place)


async def pass_through(bound: Runnable[Any, Any], state: Any, config: RunnableConfig, place: str) -> Any:
    """A subgraph or a ToolNode is no step, since its parts are."""
    return await bound.ainvoke(state, config)


async def take_step(name: str, bound: Any, state: Any, config: RunnableConfig, place: str) -> Any:
    body = Body.of(f"The node {name!r}", bound, state, config, may_ask=name in current_progress().options.idempotent)
    return await body.take_step(name, place, state=state)


async def record(name: str, bound: Any, state: Any, config: RunnableConfig, place: str) -> Any:
    """The framework's model node, a middleware's hook or a router: it has no effect, and may decide the path."""
    return result_from(await Body.of(name, bound, state, config, may_ask=True).record(name, place))


async def find_approvals(name: str, bound: Any, state: Any, config: RunnableConfig, place: str) -> Any:
    """HumanInTheLoopMiddleware is told yes, and each call that it asked about then needs an approval of its own.

    That way the person sees the validated arguments, and is asked once if the policy wants approval too.
    """
    wanted: list[str | None] = []

    def approve(asked: Interrupt) -> Any:
        request = asked.value if isinstance(asked.value, dict) else {}
        reviews = request.get("review_configs", ())
        if not reviews or any("approve" not in each["allowed_decisions"] for each in reviews):
            return None
        calls = next(each for each in reversed(state["messages"]) if each.type == "ai").tool_calls
        actions = [(each["name"], each["args"]) for each in request["action_requests"]]
        found = [each["id"] for each in calls if (each["name"], each["args"]) in actions]
        if len(found) < len(actions):
            return None
        wanted.extend(found)
        return {"decisions": [{"type": "approve"}] * len(actions)}

    body = Body.of(name, bound, state, config, may_ask=True)
    body.answer_itself, body.encode = approve, lambda update: {"update": encode(update), "needs_approval": wanted}
    found = result_from(await body.record(name, place))
    current_progress().needs_approval.update(found["needs_approval"])
    return found["update"]
