"""The OpenAI chat API at `/v1`, where a model is an agent."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from aiohttp import web

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.protojson import decode, encode
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.bindings import http
from protolink_bridges.inbound.doors import chat_notices, chat_request
from protolink_bridges.inbound.doors.chat_turn import ChatError, Plan, Turn
from protolink_bridges.inbound.doors.door import Door, what_was_done, why_no_answer
from protolink_bridges.inbound.doors.receipts import Receipts
from protolink_bridges.inbound.service import Service
from protolink_bus import AgentClient, Task
from protolink_bus.client.streaming import AnswerText, follow, text_of
from protolink_bus.errors import AnswerReplacedError

_CODES = {
    Reason.AGENT_NOT_FOUND: "model_not_found",
    Reason.UNAUTHENTICATED: "invalid_api_key",
    Reason.LIMIT_EXCEEDED: "rate_limit_exceeded",
}


class OpenAIDoor(Door):
    def __init__(self, service: Service, client: AgentClient) -> None:
        super().__init__(service, client)
        self._receipts = Receipts(client)

    def add_to(self, app: web.Application) -> None:
        app.router.add_get("/v1/models", partial(self._serve, "models", self._models))
        app.router.add_get("/v1/models/{name:.+}", partial(self._serve, "models", self._models))
        app.router.add_post("/v1/chat/completions", partial(self._serve, "chat/completions", self._complete))

    async def _serve(
        self, method: str, handler: Callable[[web.Request, Caller], Awaitable[web.StreamResponse]], request: web.Request
    ) -> web.StreamResponse:
        try:
            caller = await self._admit(request)
            self._service.requests[method] += 1
            return await handler(request, caller)
        except Exception as error:
            refusal = self._service.refusal(error)
            response = http.refuse(refusal, _error(refusal))
            if isinstance(refusal, ChatError):
                response.set_status(refusal.status)
            return response

    async def _models(self, request: web.Request, caller: Caller) -> web.Response:
        def model(name: str) -> dict[str, Any]:
            return {"id": name, "object": "model", "created": 0, "owned_by": "protolink-bus"}

        if name := request.match_info.get("name"):
            return _json(model((await self._service.directory.find(name)).name))
        cards = await self._service.directory.taking_prompts()
        return _json({"object": "list", "data": [model(card.name) for card in cards if card.advertised]})

    async def _complete(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        service, headers = self._service, request.headers
        chat = chat_request.read(decode(await http.read_body(service, request)))
        chat.model = (await service.directory.find(chat.model)).name
        turn = Turn(self._client, self._receipts, caller, chat)
        with turn.held:
            if chat.stream:
                turn.held.enter_context(service.limits.stream(caller.account, drain=True))
            plan = await turn.plan(headers.get("Idempotency-Key"), headers.get("X-Stainless-Retry-Count", "0") != "0")
            head = {"id": f"chatcmpl-{plan.task_id}", "created": int(time.time()), "model": chat.model}
            if not chat.stream:
                return _json(head | await self._whole(turn, plan, caller, chat.model))
            head["object"] = "chat.completion.chunk"
            with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
            async with aclosing(self._chunks(turn, plan, caller, with_usage)) as chunks:
                return await http.send_events(service, request, chunks, partial(_event, head), _error_event)

    async def _whole(self, turn: Turn, plan: Plan, caller: Caller, agent: str) -> dict[str, Any]:
        if plan.new:
            task = await self._client.send_task(agent, plan.new)
        else:
            await plan.begin()
            task = await self._client.wait(plan.task_id)
        text = await _close(self._client, turn, task, caller) or text_of(task)
        message = {"role": "assistant", "content": f"{plan.note}\n\n{text}" if plan.note else text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return {"object": "chat.completion", "choices": [choice], "usage": _usage(task)}

    async def _chunks(
        self, turn: Turn, plan: Plan, caller: Caller, with_usage: bool
    ) -> AsyncGenerator[dict[str, Any] | None, None]:
        """None is the mark of a stream that is whole."""
        answer, has_text = AnswerText(plan.task_id), False
        async with self._client.watch(plan.task_id) as events:
            await plan.begin()
            yield _chunk({"role": "assistant", "content": plan.note and f"{plan.note}\n\n"})
            async with aclosing(follow(events, answer.tokens, self._client.get_task)) as items:
                async for item in items:
                    try:
                        text = answer.see(item)
                    except AnswerReplacedError as error:
                        raise ChatError(error.code, f"{error} Send the same request again for its answer.") from None
                    if text:
                        has_text = True
                        yield _chunk({"content": text})
        assert isinstance(item, Task)
        if notice := await _close(self._client, turn, item, caller):
            yield _chunk({"content": f"\n\n{notice}" if has_text else notice})
        yield _chunk({}, "stop")
        if with_usage:
            yield {"choices": [], "usage": _usage(item)}
        yield None


async def _close(client: AgentClient, turn: Turn, task: Task, caller: Caller) -> str | None:
    """What the task needs from a person, if it does. Raises if it has ended with no answer."""
    if not task.state.ended:
        return chat_notices.notice(task, caller)
    await turn.settle(task)
    if task.state != "completed":
        raise ChatError(f"task_{task.state}", why_no_answer(task, await what_was_done(client, task)))
    return None


def _chunk(delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _event(head: dict[str, Any], chunk: dict[str, Any] | None) -> bytes:
    return b"[DONE]" if chunk is None else encode(head | chunk)


def _usage(task: Task) -> dict[str, int]:
    read, written = (task.usage.input_tokens, task.usage.output_tokens) if task.usage else (0, 0)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _json(value: Any) -> web.Response:
    return web.Response(body=encode(value), content_type=http.JSON)


def _error(error: A2AError) -> bytes:
    code = error.name if isinstance(error, ChatError) else _CODES.get(error.reason, error.reason.name.lower())
    kind = "server_error" if error.reason.http >= 500 else "invalid_request_error"
    return encode({"error": {"message": str(error), "type": kind, "param": None, "code": code}})


def _error_event(error: A2AError) -> bytes:
    return b"data: %b\n\n" % _error(error)
