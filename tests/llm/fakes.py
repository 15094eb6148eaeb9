"""A loopback server that speaks the four wire APIs, and refuses what the real ones are documented to refuse."""

import asyncio
import json
import re
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from protolink_bus.llm import ChatMessage, Request, ToolSpec

ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}})
WIRE_APIS = ["openai", "openai-compatible", "anthropic", "ollama"]


def asking(prompt="Hello", *tools, schema=None):
    return Request([ChatMessage("system", "Be exact."), ChatMessage("user", prompt)], tools, schema)


def answered(request, reply):
    """The next request, with the reply as another replica would read it from the journal."""
    message = msgspec.json.decode(msgspec.json.encode(reply.message, order="sorted"), type=ChatMessage)
    results = [ChatMessage("tool", "42", call_id=call.id, name=call.name) for call in message.tool_calls]
    messages = [*request.messages, message, *(results or [ChatMessage("user", "Go on.")])]
    return Request(messages, request.tools, request.output_schema)


@dataclass
class Say:
    """A reply in whichever API was asked. `end` is stop, length, refusal, or one of the ways for a stream to break."""

    text: str = ""
    calls: list = field(default_factory=list)
    end: str = "stop"
    before: list = field(default_factory=list)
    """Raw events to send first."""


def error(status, message, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def chat_events(say):
    yield from (chunk(content=piece) for piece in pieces(say.text))
    for index, (name, arguments) in enumerate(say.calls):
        yield chunk(tool_calls=[{"index": index, "id": f"id_{index}", "function": {"name": name, "arguments": ""}}])
        yield from (chunk(tool_calls=[{"index": index, "function": {"arguments": p}}]) for p in pieces(arguments))
    if say.end == "error":
        yield {"error": {"message": "Overloaded", "code": 503}}
    elif say.end in ("stop", "length", "refusal"):
        yield chunk("content_filter" if say.end == "refusal" else say.end)
        usage = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 5}}
        yield {"choices": [], "usage": usage}


def responses_events(say):
    yield from ({"type": "response.output_text.delta", "delta": piece} for piece in pieces(say.text))
    for index, (name, arguments) in enumerate(say.calls):
        item = {"type": "function_call", "id": f"fc_{index}", "call_id": f"id_{index}", "name": name}
        yield {"type": "response.output_item.done", "item": item | {"arguments": arguments}}
    usage = {"input_tokens": 11, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 5}}
    if say.end == "error":
        yield {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "Overloaded"}}}
    elif say.end == "stop":
        yield {"type": "response.completed", "response": {"status": "completed", "usage": usage}}
    elif say.end in ("length", "refusal"):
        details = {"reason": "max_output_tokens" if say.end == "length" else "content_filter"}
        response = {"status": "incomplete", "incomplete_details": details, "usage": usage}
        yield {"type": "response.incomplete", "response": response}


def block_events(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def messages_events(say):
    usage = {"input_tokens": 4, "cache_read_input_tokens": 5, "cache_creation_input_tokens": 2, "output_tokens": 1}
    yield {"type": "message_start", "message": {"usage": usage}}
    texts = ({"type": "text_delta", "text": piece} for piece in pieces(say.text))
    yield from block_events(10, {"type": "text", "text": ""}, *texts)
    for index, (name, arguments) in enumerate(say.calls):
        deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces(arguments))
        yield from block_events(
            11 + index, {"type": "tool_use", "id": f"id_{index}", "name": name, "input": {}}, *deltas
        )
    if say.end == "error":
        yield {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    elif say.end not in ("early", "drop", "hang"):
        reason = {"stop": "end_turn", "length": "max_tokens"}.get(say.end, say.end)
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 7}}
        yield {"type": "message_stop"}


def ollama_events(say):
    yield from ({"message": {"content": piece}, "done": False} for piece in pieces(say.text))
    for name, arguments in say.calls:
        yield {"message": {"tool_calls": [{"function": {"name": name, "arguments": json.loads(arguments)}}]}}
    if say.end == "error":
        yield {"error": "Overloaded"}
    elif say.end in ("stop", "length"):
        yield {"message": {}, "done": True, "done_reason": say.end, "prompt_eval_count": 11, "eval_count": 7}


def check_calls(names, steps):
    """`steps` are ("call", id), ("result", id) and ("other", None), in the order sent."""
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names), f"bad tool name in {names}"
    seen, waiting = set(), set()
    for kind, call_id in steps:
        if kind == "call":
            assert call_id and call_id not in seen, "call ids must be unique"
            seen.add(call_id)
            waiting.add(call_id)
        elif kind == "result":
            assert call_id in waiting, "a result without a call"
            waiting.remove(call_id)
        else:
            assert not waiting, "a call without a result"
    assert not waiting, "a call without a result"


def check_schemas(body):
    for tool in body.get("tools", ()):
        if tool.get("type", "").startswith("web_search"):
            continue
        schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
        assert schema.get("type") == "object" and "properties" in schema, "object schema missing properties"
        assert not schema.keys() & {"oneOf", "allOf", "anyOf"}, "no oneOf, allOf, or anyOf at the top level"


def check_chat(body, provider):
    names, steps = [tool["function"]["name"] for tool in body.get("tools", ())], []
    extra = {"deepseek": "reasoning_content", "openrouter": "reasoning_details"}.get(provider)
    roles = " ".join(message["role"] for message in body["messages"])
    assert provider != "mistral" or "tool user" not in roles, "Unexpected role 'user' after role 'tool'"
    for message in body["messages"]:
        unknown = message.keys() - {"role", "content", "tool_calls", "tool_call_id", extra}
        assert provider == "openai-compatible" or not unknown, f"unknown message field {unknown}"
        calls = message.get("tool_calls", ())
        steps += [("result", message["tool_call_id"]) if message["role"] == "tool" else ("other", None)]
        steps += [("call", call["id"]) for call in calls]
        names += [call["function"]["name"] for call in calls]
        if provider == "deepseek" and message["role"] == "assistant" and "tools" in body:
            assert "reasoning_content" in message, "reasoning_content must be passed back"
        if provider == "gemini" and calls:
            assert calls[0].get("extra_content"), "missing thought_signature"
        assert provider in ("gemini", "openai-compatible") or "extra_content" not in str(calls), "unknown call field"
        assert provider != "mistral" or all(re.fullmatch("[A-Za-z0-9]{9}", call["id"]) for call in calls), "bad id"
    assert provider != "mistral" or not {"max_completion_tokens", "stream_options"} & body.keys(), "extra inputs"
    assert provider != "deepseek" or "response_format" not in body, "unavailable"
    check_calls(names, steps)


def check_responses(body, provider):
    assert body["store"] is False and "max_tokens" not in body
    assert all(tool["strict"] is False for tool in body.get("tools", ()) if "parameters" in tool), "not a strict schema"
    assert all(item.get("encrypted_content") for item in body["input"] if item.get("type") == "reasoning"), "not stored"
    kinds = {"function_call": "call", "function_call_output": "result"}
    names = [item["name"] for item in body.get("tools", []) + body["input"] if "name" in item]
    check_calls(names, [(kinds.get(item.get("type"), "other"), item.get("call_id")) for item in body["input"]])


def check_messages(body, provider):
    assert body["max_tokens"] > 0
    roles = [message["role"] for message in body["messages"]]
    assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles must alternate"
    blocks = [block for message in body["messages"] for block in message["content"]]
    assert all(message["content"] for message in body["messages"]), "empty message"
    assert all(block["text"].strip() for block in blocks if block["type"] == "text"), "empty text block"
    kinds = {"tool_use": "call", "tool_result": "result"}
    steps = [(kinds.get(block["type"], "other"), block.get("id") or block.get("tool_use_id")) for block in blocks]
    check_calls([item["name"] for item in body.get("tools", []) + blocks if "name" in item], steps)


def check_ollama(body, provider):
    assert body["truncate"] is False and body["options"]["num_ctx"] and "max_tokens" not in body["options"]


APIS = {
    "/v1/chat/completions": (check_chat, chat_events),
    "/v1/responses": (check_responses, responses_events),
    "/v1/messages": (check_messages, messages_events),
    "/api/chat": (check_ollama, ollama_events),
}


class Fake:
    """Answers with the entries of `script` in turn: a `Say`, a list of raw events, or a response."""

    def __init__(self):
        self.provider = self.url = None
        self.script, self.bodies, self.headers = [], [], []
        self.hung_up = asyncio.Event()

    async def handle(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        check, events = APIS[request.path]
        try:
            check(body, self.provider)
            check_schemas(body)
        except AssertionError as refusal:
            return error(400, f"The fake refuses this: {refusal}")
        entry = self.script.pop(0) if self.script else Say("Hi there.")
        if isinstance(entry, web.Response):
            return entry
        lines = request.path == "/api/chat"
        response = web.StreamResponse(
            headers={"Content-Type": "application/x-ndjson" if lines else "text/event-stream"}
        )
        await response.prepare(request)
        for event in entry if isinstance(entry, list) else [*entry.before, *events(entry)]:
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(
                (f"{json.dumps(event)}\n" if lines else f"{name}data: {json.dumps(event)}\n\n").encode()
            )
        end = getattr(entry, "end", None)
        if end == "drop":
            request.transport.close()
        if end == "hang":
            try:
                await asyncio.Future()
            finally:
                self.hung_up.set()
        return response
