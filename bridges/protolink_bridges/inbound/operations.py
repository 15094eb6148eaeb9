"""A2A's eleven operations, in terms of the mesh's client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.parts import from_a2a
from protolink_bridges.inbound import answers, owners, updates, views
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.cards import Directory
from protolink_bridges.inbound.push import Push
from protolink_bus import AgentCard, AgentClient, Message, Part, Task, TaskSummary
from protolink_bus.errors import ConflictError, NotFoundError, suggest

Stream = AsyncGenerator[a2a.Update, None]

DIRECT = "a2a_direct"
"""In the metadata of a handler's last message: answer a blocking send with that message alone, and no task."""
_DEFAULTS = a2a.SendConfiguration()


class Call(NamedTuple):
    agent: AgentCard
    caller: Caller
    legacy: bool


class Operations:
    def __init__(self, client: AgentClient, directory: Directory, push: Push) -> None:
        self._client, self._directory, self._push = client, directory, push

    async def send(self, call: Call, request: a2a.Send) -> a2a.Update:
        options, client = request.configuration or _DEFAULTS, self._client
        if not (request.message.task_id or options.return_immediately or options.task_push_notification_config):
            task = await client.send_task(call.agent.name, _new_task(call, request))
        else:
            id, begin = await self._prepare(call, request)
            task = await begin()
            if not (options.return_immediately or task.state.ended):
                task = await client.wait(id)
        if request.message.task_id:
            return a2a.Update(await self._describe(task, options.history_length))
        if task.state == "completed" and len(task.messages) > 1 and task.messages[-1].metadata.get(DIRECT):
            message = views.message(task, task.messages[-1])
            message.task_id = ""
            return a2a.Update(message=message)
        return a2a.Update(views.describe(task, options.history_length))

    async def send_streaming(self, call: Call, request: a2a.Send) -> Stream:
        id, begin = await self._prepare(call, request)
        new, history = not request.message.task_id, (request.configuration or _DEFAULTS).history_length
        return updates.follow(self._client, id, begin, new=new, history_length=history, until_end=False)

    async def _prepare(self, call: Call, request: a2a.Send) -> tuple[str, Callable[[], Awaitable[Task]]]:
        """Check a send. Gives its task's id, and what carries it out and then gives the task."""
        client, message = self._client, request.message
        act: Callable[[], Awaitable[object]]
        if message.task_id:
            task = await self._own(call, message.task_id)
            if message.context_id not in ("", views.context_id(task)):
                raise A2AError(Reason.INVALID_PARAMS, f"Task {task.id} belongs to another context.")
            act = answers.prepare(client, task, message, call.caller)
        else:
            new = _new_task(call, request)
            act = partial(client.submit, call.agent.name, new)
            task = structs.replace(new, id=owners.id_of(call.caller, new))

        async def begin() -> Task:
            webhook: AbstractAsyncContextManager[object] = nullcontext()
            if config := (request.configuration or _DEFAULTS).task_push_notification_config:
                webhook = self._push.adding(task.id, config, call.caller.account, call.legacy)
            async with webhook:
                await act()
            return await client.get_task(task.id) if message.task_id else task

        return task.id, begin

    async def get(self, call: Call, query: a2a.TaskQuery) -> a2a.Task:
        return await self._describe(await self._own(call, query.id), query.history_length)

    async def list(self, call: Call, query: a2a.ListQuery) -> dict[str, Any]:
        def order(row: TaskSummary) -> tuple[datetime, str]:
            return row.updated_at, row.id

        scope = {views.CALLER: call.caller.id} | ({views.CONTEXT: query.context_id} if query.context_id else {})
        after, since = _page_start(query.page_token), query.status_timestamp_after
        rows = [
            row
            for row in await self._client.list_tasks(agent=call.agent.name, metadata=scope, limit=None)
            if owners.is_own(call.caller, row.context)
            and query.status in (a2a.State.UNSPECIFIED, views.STATES[row.state])
            and not (since and row.updated_at < since)
        ]
        rest = sorted((row for row in rows if not after or order(row) < after), key=order, reverse=True)
        page = rest[: query.page_size]
        tasks = await asyncio.gather(*(self._listed(row.id, query) for row in page))
        token = f"{page[-1].updated_at:%Y%m%dT%H%M%S.%fZ}_{page[-1].id}" if len(rest) > len(page) else ""
        found = [task for task in tasks if task]
        return {"tasks": found, "nextPageToken": token, "pageSize": query.page_size, "totalSize": len(rows)}

    async def _listed(self, id: str, query: a2a.ListQuery) -> a2a.Task | None:
        try:
            task = await self._describe(await self._client.get_task(id), query.history_length)
        except NotFoundError:  # it has just expired
            return None
        task.artifacts = task.artifacts if query.include_artifacts else []
        return task

    async def cancel(self, call: Call, query: a2a.TaskQuery) -> a2a.Task:
        task = await self._own(call, query.id)
        if task.state.ended:
            raise A2AError(Reason.TASK_NOT_CANCELABLE, f"Task {task.id} is {task.state} already.")
        try:
            return await self._describe(await self._client.cancel_task(task.id, "Its caller canceled it."), None)
        except ConflictError as error:
            raise A2AError(Reason.TASK_NOT_CANCELABLE, str(error)) from None

    async def subscribe(self, call: Call, query: a2a.TaskQuery) -> Stream:
        task = await self._own(call, query.id)
        if task.state.ended:
            raise A2AError(Reason.UNSUPPORTED_OPERATION, f"Task {task.id} is {task.state}. Get it instead.")
        return updates.follow(self._client, task.id, partial(self._client.get_task, task.id))

    async def create_push(self, call: Call, config: a2a.PushConfig) -> a2a.PushConfig:
        if not config.task_id:
            raise A2AError(Reason.INVALID_PARAMS, "A webhook needs a taskId.")
        task = await self._own(call, config.task_id)
        async with self._push.adding(task.id, config, call.caller.account, call.legacy) as stored:
            return stored

    async def get_push(self, call: Call, query: a2a.PushQuery) -> a2a.PushConfig:
        if config := await self._push.get((await self._own(call, query.task_id)).id, query.id):
            return config
        raise A2AError(Reason.TASK_NOT_FOUND, f"Task {query.task_id} has no webhook {query.id!r}.")

    async def list_push(self, call: Call, query: a2a.PushListQuery) -> dict[str, Any]:
        configs = await self._push.all((await self._own(call, query.task_id)).id)
        rest = [each for each in configs if each.id > query.page_token]
        page = rest[: query.page_size or None]
        return {"configs": page, "nextPageToken": page[-1].id if len(rest) > len(page) else ""}

    async def delete_push(self, call: Call, query: a2a.PushQuery) -> a2a.Nothing:
        await self._push.delete((await self._own(call, query.task_id)).id, query.id)
        return a2a.Nothing()

    async def extended_card(self, call: Call, _: a2a.Nothing) -> dict[str, Any]:
        return self._directory.describe(call.agent, extended=True)

    async def _own(self, call: Call, id: str) -> Task:
        return await owners.own_task(self._client, call.agent.name, call.caller, id)

    async def _describe(self, task: Task, history_length: int | None) -> a2a.Task:
        events = () if history_length == 0 else (await updates.stored_events(self._client, task.id))[0]
        return views.describe(task, history_length, events)


METHODS: dict[str, tuple[type, Callable[[Operations, Call, Any], Awaitable[Any]]]] = {
    "SendMessage": (a2a.Send, Operations.send),
    "SendStreamingMessage": (a2a.Send, Operations.send_streaming),
    "GetTask": (a2a.TaskQuery, Operations.get),
    "ListTasks": (a2a.ListQuery, Operations.list),
    "CancelTask": (a2a.TaskQuery, Operations.cancel),
    "SubscribeToTask": (a2a.TaskQuery, Operations.subscribe),
    "CreateTaskPushNotificationConfig": (a2a.PushConfig, Operations.create_push),
    "GetTaskPushNotificationConfig": (a2a.PushQuery, Operations.get_push),
    "ListTaskPushNotificationConfigs": (a2a.PushListQuery, Operations.list_push),
    "DeleteTaskPushNotificationConfig": (a2a.PushQuery, Operations.delete_push),
    "GetExtendedAgentCard": (a2a.Nothing, Operations.extended_card),
}
STREAMING = frozenset({"SendStreamingMessage", "SubscribeToTask"})


def _new_task(call: Call, request: a2a.Send) -> Task:
    """The context is made here alone, so nothing that a caller sends can set a budget, a permission or an owner."""
    message = request.message
    parts = [_tool_call(call.agent, part) or from_a2a(part) for part in message.parts]
    extras = {"metadata": request.metadata, "referenceTaskIds": message.reference_task_ids}
    task = Task(messages=[Message("user", parts, message.message_id, metadata=message.metadata)])
    if request.metadata or message.reference_task_ids:
        task.metadata = {"a2a": extras}
    task.context = owners.in_conversation(call.caller, task, message.context_id or task.id)
    if not message.context_id:
        task._open_conversation()
    return task


def _tool_call(agent: AgentCard, part: a2a.Part) -> Part | None:
    data = part.data
    if not (isinstance(data, dict) and isinstance(data.get("tool"), str) and data.keys() <= {"tool", "args"}):
        return None
    if not (tools := [skill.id for skill in agent.skills if skill.input_schema is not None]):
        return None
    if (name := data["tool"][:200]) not in tools:
        raise A2AError(Reason.INVALID_PARAMS, f"{agent.name!r} has no tool {name!r}.{suggest(name, tools)}")
    if not isinstance(data.get("args", {}), dict):
        raise A2AError(Reason.INVALID_PARAMS, "A tool's args are an object.")
    return Part.tool_call(name, data.get("args"))


def _page_start(token: str) -> tuple[datetime, str] | None:
    if not token:
        return None
    try:
        time, id = token.split("_")
        return datetime.strptime(time, "%Y%m%dT%H%M%S.%f%z"), id
    except ValueError:
        raise A2AError(Reason.INVALID_PARAMS, "This pageToken is not from a list of tasks.") from None
