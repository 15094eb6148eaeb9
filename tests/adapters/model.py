"""A model on loopback that speaks chat completions, streamed or not, and does what its prompt says.

The prompt is a `script`. Each of its rounds is a list of tool calls. After the last, the answer quotes their results.
"""

import asyncio
import json
import uuid

from aiohttp import web

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def script(*rounds, workers=None, status=200, holds=False):
    """A round is a list of (tool, arguments). With `workers`, each call of the model is among their effects.

    The model fails with `status`. If it `holds`, it stops in the middle of its answer until it is released.
    """
    effects = workers and str(workers.folder / "effects")
    return json.dumps({"rounds": rounds, "effects": effects, "status": status, "holds": holds})


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(each.get("text", "") for each in content)


class OnLoopback:
    """Serves `_respond` at `path`."""

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post(self.path, self._respond)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()


class Model(OnLoopback):
    path = "/v1/chat/completions"

    def __init__(self):
        self.requests, self.released = [], asyncio.Event()

    async def _respond(self, request):
        self.requests.append(body := await request.json())
        messages = body["messages"]
        if problem := _unanswered_call(messages):
            return web.json_response({"error": {"message": problem}}, status=400)
        prompts = [index for index, each in enumerate(messages) if each["role"] == "user"]
        plan, since = json.loads(text_of(messages[prompts[-1]])), messages[prompts[-1] + 1 :]
        if plan["status"] != 200:
            return web.json_response({"error": {"message": "The model says no."}}, status=plan["status"])
        number = sum(each["role"] == "assistant" for each in since)
        words = [f"{_note(plan, f'model {number}')} "]
        calls = [
            {"id": uuid.uuid4().hex, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            for name, args in (plan["rounds"][number] if number < len(plan["rounds"]) else ())
        ]
        if not calls:
            words += [f"turn {len(prompts)}:", *(f" {text_of(each)}" for each in since if each["role"] == "tool")]
        if body.get("stream"):
            return await self._stream(request, words, calls, plan["holds"] and not calls)
        message = {"role": "assistant", "content": "".join(words), **({"tool_calls": calls} if calls else {})}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        return web.json_response({**_head(), "object": "chat.completion", "choices": [choice], "usage": USAGE})

    async def _stream(self, request, words, calls, holds):
        response, head = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), _head()

        async def send(delta=None, end=None, **more):
            choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": end}]
            chunk = {**head, "object": "chat.completion.chunk", "choices": choices, **more}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        await response.prepare(request)
        for word in words:
            await send({"role": "assistant", "content": word})
            if holds:
                await self.released.wait()
        for index, call in enumerate(calls):
            await send({"tool_calls": [{"index": index, **call}]})
        await send({}, "tool_calls" if calls else "stop")
        await send(usage=USAGE)
        await response.write(b"data: [DONE]\n\n")
        return response


def _head():
    return {"id": uuid.uuid4().hex, "created": 1, "model": "scripted"}


def _note(plan, name):
    mark = f"{name}#{uuid.uuid4().hex[:8]}"
    if plan["effects"]:
        with open(plan["effects"], "ab", buffering=0) as file:
            file.write(json.dumps({"name": name, "mark": mark}).encode() + b"\n")
    return mark


def _unanswered_call(messages):
    """Real servers refuse such a conversation."""
    asked = [call["id"] for each in messages for call in each.get("tool_calls") or ()]
    answered = [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    return None if sorted(asked) == sorted(answered) else "Each tool call must have one result."
