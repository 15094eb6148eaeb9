"""Agents as MCP tools: a call is a task, and what the task needs from a person is an elicitation."""

import asyncio
import re
import time
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound import answers, owners, views
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.doors import mcp_forms
from protolink_bridges.inbound.doors.door import describe, what_was_done, why_no_answer
from protolink_bridges.inbound.service import Service
from protolink_bus import AgentCard, AgentClient, Part, RunEvent, Task
from protolink_bus.background import Background
from protolink_bus.client.answer import AnswerTokens
from protolink_bus.client.streaming import follow
from protolink_bus.data.requests import InboxRequest
from protolink_bus.data.values import as_text
from protolink_bus.errors import ConflictError, NotFoundError, suggest

Context = ServerRequestContext[Any, Any]
Result = types.CallToolResult | types.InputRequiredResult

_SCHEMA = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "What the agent is to do. Each call with a prompt is a new task."},
        "conversation": {"type": "string", "description": "Any name. The agent remembers the calls that share it."},
        "task_id": {"type": "string", "description": "In place of a prompt: get the outcome of an earlier call."},
    },
    "additionalProperties": False,
}
_FORMS = types.ClientCapabilities(elicitation=types.ElicitationCapability(form=types.FormElicitationCapability()))


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    conversation: str | None = None
    task_id: str | None = None


def tool_name(agent: str) -> str:
    """In the characters that MCP and the models' APIs all allow."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", agent)[:64]
    return plain if plain == agent else f"{plain[:55]}_{owners.digest(agent)[:8]}"


class Tools:
    is_stopping = False

    def __init__(self, service: Service, client: AgentClient, background: Background) -> None:
        self._service, self._client, self._background = service, client, background
        self._agents: dict[str, str] = {}

    async def listing(self, ctx: Context, params: object) -> types.ListToolsResult:
        self._service.requests["tools/list"] += 1
        try:
            cards = [card for card in await self._read() if card.advertised]
        except Exception as error:
            raise MCPError(types.INTERNAL_ERROR, str(self._service.refusal(error))) from None
        return types.ListToolsResult(tools=[_tool(card) for card in sorted(cards, key=lambda card: card.name)])

    async def call(self, ctx: Context, params: types.CallToolRequestParams) -> Result:
        self._service.requests["tools/call"] += 1
        call = None
        try:
            call = _Call(self._client, ctx, await self._find(params.name))
            return await call.perform(params)
        except asyncio.CancelledError:
            if call and call.task_id and call.owns_task and not self.is_stopping:
                self._background.start(self._cancel(call.task_id))
            raise
        except Exception as error:
            refusal = self._service.refusal(error)
            if refusal.reason is Reason.AGENT_NOT_FOUND:
                raise MCPError(types.INVALID_PARAMS, str(refusal)) from None
            if call and call.task_id and refusal.reason.http >= 500:
                return _error(f"{refusal} The task may be running. {_how_to_go_on(call.task_id)}", call.task_id)
            if call and call.task_id and call.has_answered:  # such as a reply that does not fit
                return _error(f"{refusal} {_how_to_go_on(call.task_id)}", call.task_id)
            return _error(str(refusal))

    async def _read(self) -> list[AgentCard]:
        cards = await self._service.directory.taking_prompts()
        self._agents = {tool_name(card.name): card.name for card in cards}
        return cards

    async def _find(self, tool: str) -> str:
        if tool not in self._agents:
            listed = [tool_name(card.name) for card in await self._read() if card.advertised]
            if tool not in self._agents:
                raise A2AError(Reason.AGENT_NOT_FOUND, f"There is no tool {tool[:80]!r}.{suggest(tool[:80], listed)}")
        return (await self._service.directory.find(self._agents[tool])).name

    async def _cancel(self, task_id: str) -> None:
        with suppress(ConflictError, NotFoundError):  # it has ended, or was never stored
            await self._client.cancel_task(task_id, "Its caller canceled it.")


class _Call:
    task_id: str | None = None
    has_answered = False
    owns_task = False
    """Whether to cancel the call is to cancel its task. One that only asks for an outcome does not."""

    def __init__(self, client: AgentClient, ctx: Context, agent: str) -> None:
        assert ctx.request is not None
        self._client, self._ctx, self._agent = client, ctx, agent
        self._caller: Caller = ctx.request.scope["caller"]
        self._reported = 0

    async def perform(self, params: types.CallToolRequestParams) -> Result:
        arguments = _arguments(params.arguments or {})
        self.owns_task = not arguments.task_id
        if params.request_state is not None:
            task = await self._resume(params.request_state)
            if not await self._answer(task, params.input_responses or {}):
                return await _result(self._client, await self._client.get_task(task.id))
            task = await self._follow(task.id)
        elif params.input_responses:
            raise A2AError(Reason.INVALID_PARAMS, "inputResponses need the requestState that came with their requests.")
        elif arguments.task_id:
            task = await self._follow((await self._own(arguments.task_id)).id)
        else:
            task = await self._start(arguments.prompt or "", arguments.conversation)

        while asked := [each for each in task.requests if self._can_ask(each)]:
            if self._ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:  # the client calls again, on any replica
                forms: dict[str, Any] = {each.id: types.ElicitRequest(params=mcp_forms.form(each)) for each in asked}
                return types.InputRequiredResult(input_requests=forms, request_state=f"{self._reported}:{task.id}")
            filled = await self._elicit(asked[0], task.id)
            task = await self._client.get_task(task.id)
            if not await self._answer(task, {asked[0].id: filled}):
                break
            task = await self._follow(task.id)
        return await _result(self._client, task)

    async def _start(self, prompt: str, conversation: str | None) -> Task:
        task, door = Task.create_infer(prompt), {views.DOOR: "MCP"}
        if conversation:
            task.context = owners.in_conversation(self._caller, task, conversation, **door)
        else:
            task.context = owners.alone(self._caller, task, **door)
        self.task_id = owners.id_of(self._caller, task)
        if (self._ctx.meta or {}).get("progress_token") is None:
            return await self._client.send_task(self._agent, task)
        return await self._follow(await self._client.submit(self._agent, task))

    async def _resume(self, state: str) -> Task:
        """The state needs no signature: it names a task, and only that task's caller gets any further."""
        if not (found := re.fullmatch(r"([0-9]{1,9}):(.+)", state)):
            raise A2AError(Reason.INVALID_PARAMS, "This requestState is not from this server.")
        self._reported = int(found[1])
        return await self._own(found[2])

    async def _own(self, id: str) -> Task:
        task = await owners.own_task(self._client, self._agent, self._caller, id[:400])
        self.task_id = task.id
        return task

    async def _follow(self, id: str) -> Task:
        """From the first event, so the count of its progress is the same in each round and on each replica."""
        count, client = 0, self._client
        async with aclosing(client.events(id)) as events:
            async for item in follow(events, AnswerTokens(id), client.get_task):
                if isinstance(item, Task):
                    task = item
                elif isinstance(item, RunEvent) and (message := _progress(item)):
                    count += 1
                    if count > self._reported:
                        self._reported = count
                        await self._ctx.session.report_progress(count, message=message)
        return task

    def _can_ask(self, request: InboxRequest) -> bool:
        has_expired = (self._caller.expires or float("inf")) < time.time()  # a form can outlive its token
        may = answers.may_answer(self._caller, request.kind) and not has_expired
        return may and self._ctx.session.check_client_capability(_FORMS)

    async def _elicit(self, request: InboxRequest, task_id: str) -> types.ElicitResult | None:
        """None if the client fails, or the request is closed in another way meanwhile."""
        form = mcp_forms.form(request)
        eliciting = self._ctx.session.elicit_form(form.message, form.requested_schema, self._ctx.request_id)
        asking, watching = asyncio.create_task(eliciting), asyncio.create_task(self._until_closed(request, task_id))
        try:
            await asyncio.wait([asking, watching], return_when=asyncio.FIRST_COMPLETED)
            with suppress(MCPError, ValidationError):
                return asking.result() if asking.done() else watching.result()
            return None
        finally:
            asking.cancel()
            watching.cancel()

    async def _until_closed(self, request: InboxRequest, task_id: str) -> None:
        async with aclosing(self._client.events(task_id)) as events:
            async for event in events:
                closed = event.payload.get("answer") if event.type in views.ANSWERED else None
                if event.type == "request.withdrawn":
                    closed = event.payload
                if (closed and closed["request_id"] == request.id) or (
                    event.final and event.task_id == request.task_id
                ):
                    return

    async def _answer(self, task: Task, filled: dict[str, Any]) -> bool:
        """Store what the forms say. False if one was put aside, so that its request stays open."""
        is_complete = self.has_answered = True
        for request in task.requests:
            if request.id not in filled:
                continue
            if self._can_ask(request) and (answer := mcp_forms.answer(request, filled[request.id])):
                await answers.store(self._client, [answer], f"mcp {self._caller.id}")
            else:
                is_complete = False
        return is_complete


def _arguments(given: dict[str, Any]) -> _Arguments:
    try:
        arguments = msgspec.convert(given, _Arguments)
    except msgspec.ValidationError as error:
        raise A2AError(Reason.INVALID_PARAMS, f"The arguments are wrong: {str(error)[:300]}.") from None
    if bool(arguments.prompt) == bool(arguments.task_id):
        raise A2AError(Reason.INVALID_PARAMS, "Give either a prompt, or the task_id of an earlier call.")
    return arguments


def _tool(card: AgentCard) -> types.Tool:
    description = card.description or f"Ask the agent {card.name}."
    return types.Tool(name=tool_name(card.name), title=card.name, description=description, input_schema=_SCHEMA)


def _progress(event: RunEvent) -> str | None:
    if event.type == "task.progress":
        return str(event.payload["message"])
    is_first = event.type == "task.status" and event.sequence == 1 and event.task_id == event.root_id
    return f"Task {event.task_id} has begun." if is_first else None


async def _result(client: AgentClient, task: Task) -> types.CallToolResult:
    if not task.state.ended:
        needs = "".join(f"\n\n{describe(each)}" for each in task.requests)
        why = f"Task {task.id} is not finished. It waits for a person, and got no answer through this client."
        return _error(f"{why}{needs}\n\n{_how_to_go_on(task.id)}", task.id)
    if task.state != "completed":
        return _error(why_no_answer(task, await what_was_done(client, task)), task.id)
    parts = next((each.parts for each in reversed(task.artifacts) if each.kind == "result" and each.parts), [])
    structured = task.result if isinstance(task.result, dict) else None
    return types.CallToolResult(content=list(map(_block, parts)), structured_content=structured, _meta=_meta(task.id))


def _block(part: Part) -> types.ContentBlock:
    if part.type != "file":
        return types.TextContent(text=as_text(part.content))
    if part.media_type and part.media_type.startswith("image/"):
        return types.ImageContent(data=part.content, mime_type=part.media_type)
    uri = f"attachment:{quote(part.filename or 'result')}"
    file = types.BlobResourceContents(uri=uri, mime_type=part.media_type, blob=part.content)
    return types.EmbeddedResource(resource=file)


def _how_to_go_on(task_id: str) -> str:
    return f'Do not send the prompt again, or the work is done twice. Call this tool with {{"task_id": "{task_id}"}}.'


def _error(text: str, task_id: str | None = None) -> types.CallToolResult:
    meta = _meta(task_id) if task_id else None
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True, _meta=meta)


def _meta(task_id: str) -> dict[str, Any]:
    return {"protolink/task_id": task_id}
