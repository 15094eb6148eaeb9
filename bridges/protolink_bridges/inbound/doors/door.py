"""What the doors have in common."""

from abc import ABC, abstractmethod
from typing import Any

from aiohttp import web

from protolink_bridges.a2a import protojson
from protolink_bridges.a2a.errors import A2AError
from protolink_bridges.inbound import views
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.bindings import http
from protolink_bridges.inbound.service import Service
from protolink_bus import AgentClient, Question, Task
from protolink_bus.data.requests import InboxRequest
from protolink_bus.data.values import as_text


class Door(ABC):
    def __init__(self, service: Service, client: AgentClient) -> None:
        self._service, self._client = service, client

    @abstractmethod
    def add_to(self, app: web.Application) -> None: ...

    async def _admit(self, request: web.Request) -> Caller:
        caller = await http.identify(self._service, request)
        self._service.limits.count_request(caller.account)
        return caller


def describe(request: InboxRequest) -> str:
    """With all of its arguments, since this text is all that an approver sees."""
    if isinstance(request, Question):
        form = f"The reply's JSON Schema: {as_text(request.output_schema)}" if request.output_schema else None
        return "\n\n".join(filter(None, [request.reason, request.prompt, form]))
    previews = [part for each in request.action.artifacts for part in each.parts if part.type != "file"]
    return "\n\n".join([views.wording(request, limit=None), *(as_text(part.content) for part in previews)])


async def what_was_done(client: AgentClient, task: Task) -> str:
    """For a task with no answer, since whoever asks again must know of its effects."""
    done = [
        each.payload["name"]
        for history in await client.mesh.journals.tree(task.id)
        for each in history.events
        if each.type == "action.started" and not each.payload["idempotent"]
        if history.steps[each.step or ""].type == "action.completed"
    ]
    return f" Before that it had run: {', '.join(dict.fromkeys(done))}. That is not undone." if done else ""


def why_no_answer(task: Task, done: str) -> str:
    why = f": {views.failure_text(task.failure)}" if task.failure else "."
    unsure = " An action of its was cut short, and may have taken effect." if task.may_have_happened else ""
    return f"Task {task.id} is {task.state}{why}{done}{unsure}"


def typed_result(text: str) -> Any:
    """An action's result as a person has typed it: JSON, or else text."""
    try:
        return protojson.decode(text.encode())
    except A2AError:
        return text
