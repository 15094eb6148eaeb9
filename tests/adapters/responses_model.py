"""A model on loopback that speaks the Responses API, streamed or not, and does what its prompt says."""

import json
import uuid

from aiohttp import web

from tests.adapters.model import OnLoopback, text_of

USAGE = {
    "input_tokens": 100,
    "output_tokens": 10,
    "total_tokens": 110,
    "input_tokens_details": {"cached_tokens": 60},
    "output_tokens_details": {"reasoning_tokens": 4},
}


def plan(*rounds, says="Done.", status="completed"):
    """A round is a list of (tool, arguments), or of whole items. After the last, the model `says` its answer."""
    return json.dumps({"rounds": rounds, "says": says, "status": status})


class ResponsesModel(OnLoopback):
    path = "/v1/responses"

    def __init__(self):
        self.requests = []
        self.failures = 0
        """So many requests get a 400, and a header that asks for a retry."""

    async def _respond(self, request):
        self.requests.append(body := await request.json())
        if self.failures:
            self.failures -= 1
            return web.json_response({"error": {"message": "Busy."}}, status=400, headers={"x-should-retry": "true"})
        prompt = max(index for index, each in enumerate(body["input"]) if each.get("role") == "user")
        asked = json.loads(text_of(body["input"][prompt]))
        number = sum(each.get("type") == "reasoning" for each in body["input"][prompt:])
        output = [{"type": "reasoning", "id": _id("rs"), "summary": [], "encrypted_content": f"thought {number}"}]
        events = []
        if number < len(asked["rounds"]):
            output += map(_item, asked["rounds"][number])
        else:
            text = {"type": "output_text", "text": asked["says"], "annotations": []}
            message = {"type": "message", "id": _id("msg"), "role": "assistant", "status": "completed"}
            output.append({**message, "content": [text]})
            events = [{"type": "response.output_text.delta", "delta": each} for each in asked["says"]]
        response = {"id": _id("resp"), "object": "response", "created_at": 1, "model": body["model"], "usage": USAGE}
        response |= {"status": asked["status"], "output": output}
        if not body.get("stream"):
            return web.json_response(response)
        events.append({"type": f"response.{asked['status']}", "response": response})
        lines = (f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        return web.Response(text="".join(lines), content_type="text/event-stream")


def _item(given):
    if isinstance(given, dict):
        return given
    name, args = given
    arguments = args if isinstance(args, str) else json.dumps(args)
    return {"type": "function_call", "id": _id("fc"), "call_id": _id("call"), "name": name, "arguments": arguments}


def _id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"
