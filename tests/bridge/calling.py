"""A bare A2A client, which shares no code with the bridge."""

import json
import uuid
from contextlib import asynccontextmanager


def message(*parts, **fields):
    parts = [{"text": each} if isinstance(each, str) else each for each in parts]
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def text(artifact):
    return "".join(part["text"] for part in artifact["parts"])


class Refused(Exception):
    def __init__(self, status, error):
        super().__init__(f"{error['data'][0]['reason']}: {error['message']}")
        self.status = status


class Screen:
    """What a client shows after the updates that it has had."""

    def __init__(self):
        self.artifacts, self.states = {}, []

    def show(self, update):
        if task := update.get("task"):
            self.id = task["id"]
            self.artifacts |= {each["artifactId"]: text(each) for each in task.get("artifacts", [])}
        if chunk := update.get("artifactUpdate"):
            id = chunk["artifact"]["artifactId"]
            self.artifacts[id] = (self.artifacts[id] if chunk.get("append") else "") + text(chunk["artifact"])
        else:
            self.states.append(state(task or update["statusUpdate"]))

    async def follow(self, updates, until=lambda screen: False):
        while not until(self) and (update := await anext(updates, None)):
            self.show(update)
        return self

    @property
    def result(self):
        return self.artifacts.get("result")


class Caller:
    def __init__(self, http, url, **headers):
        self.http, self.url, self.headers = http, url, {"A2A-Version": "1.0", **headers}

    def post(self, method, params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.http.post(self.url, json=body, headers=self.headers)

    async def __call__(self, method, **params):
        async with self.post(method, params) as response:
            body = await response.json()
        if "error" in body:
            raise Refused(response.status, body["error"])
        return body["result"]

    async def send(self, *parts, configuration=None, **fields):
        return (await self("SendMessage", message=message(*parts, **fields), configuration=configuration))["task"]

    async def start(self, *parts, **fields):
        return await self.send(*parts, configuration={"returnImmediately": True}, **fields)

    @asynccontextmanager
    async def stream(self, method, **params):
        async def updates():
            pending = bytearray()
            async for chunk in response.content.iter_any():
                pending += chunk
                while b"\n" in chunk and (end := pending.find(b"\n\n")) >= 0:
                    event = bytes(pending[:end])
                    del pending[: end + 2]
                    if event.startswith(b"data:"):
                        yield json.loads(event[5:])["result"]

        async with self.post(method, params) as response:
            if response.content_type != "text/event-stream":
                raise Refused(response.status, (await response.json())["error"])
            yield updates()
