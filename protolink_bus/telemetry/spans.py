"""An ended task's journal as spans, under OpenTelemetry's GenAI conventions.

Every id is derived from task ids and step keys, so processes that never meet write one connected trace.
"""

import re
from datetime import datetime
from hashlib import blake2b
from typing import Any, Literal

from msgspec import Struct

from protolink_bus.data.context import RunContext
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import without_details
from protolink_bus.data.ids import MAX_NAME, child_id, root_of
from protolink_bus.data.values import as_text
from protolink_bus.mesh.history import ANSWERS, REQUESTS, RESULTS, History

MAX_PAYLOAD_CHARS = 32_000
MAX_NOTES = 128

Attributes = dict[str, str | int]

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}")
_PROVIDERS = {"gemini": "gcp.gemini", "grok": "x_ai", "mistral": "mistral_ai"}
_USAGE = [("input_tokens",) * 2, ("output_tokens",) * 2, ("cached_tokens", "cache_read.input_tokens")]
_WAITS = {type: kind for kind, type in REQUESTS.items()} | {"timer.started": "sleep"}
_STARTS = {"action.requested", "llm.call.started", *_WAITS}
_ENDS = {*RESULTS, *ANSWERS.values(), "action.canceled", "request.withdrawn"}
_ROUTINE = {"task.status", "task.artifact", "step.started", "step.recorded", "replay.noted", "workflow.progress"}


class Note(Struct, omit_defaults=True):
    """What OpenTelemetry calls a span's event."""

    name: str
    time: datetime
    attributes: Attributes = {}


class Span(Struct, omit_defaults=True):
    """One timed operation in a trace, such as a task, a model call or a tool call."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    kind: Literal["internal", "client"]
    start: datetime
    end: datetime
    attributes: Attributes
    events: list[Note] = []
    error: str | None = None


def spans_of(history: History, payloads: bool) -> list[Span]:
    """The task's span, then its steps'. Without `payloads` they hold only names, ids, times and counts."""
    return _Trace(history, payloads).build()


class _Trace:
    def __init__(self, history: History, payloads: bool) -> None:
        self._history, self._payloads = history, payloads
        context = history.submission.task.context or RunContext()
        self._trace_id, caller = _trace(context.trace_id or root_of(history.task_id))
        self._parent_id = _digest(8, "call", history.task_id) if history.submission.parent else caller
        self._common: Attributes = {"protolink.task.id": history.task_id, "gen_ai.agent.name": history.agent}
        if context.tenant:
            self._common["protolink.tenant"] = context.tenant
        if context.session_id:  # a back end groups by this alone, and two tenants' equal ids are two conversations
            session = f"{context.tenant}/{context.session_id}" if context.tenant else context.session_id
            self._common |= dict.fromkeys(["gen_ai.conversation.id", "session.id"], session)
        self._steps: dict[str, Span] = {}
        self._unmetered: set[str] = set()
        self._task = self._task_span()

    def build(self) -> list[Span]:
        for event in self._history.events:
            key = event.step or ""
            if event.type in _STARTS and key not in self._steps:
                self._steps[key] = self._begin(event, key)
            elif event.type in _ENDS:
                if key in self._steps:
                    self._end(self._steps[key], event)
            elif event.type in ("action.started", "llm.call.started") and key in self._steps:
                attributes = self._steps[key].attributes
                attributes["protolink.attempts"] = int(attributes.get("protolink.attempts", 0)) + 1
            elif event.type not in _ROUTINE and len(notes := self._around(key).events) < MAX_NOTES:
                notes.append(self._note(event))
        return [self._task, *self._steps.values()]

    def _task_span(self) -> Span:
        history, task = self._history, self._history.task()
        attributes: Attributes = {"gen_ai.operation.name": "invoke_agent", "protolink.task.state": task.state.value}
        if self._payloads:
            attributes["gen_ai.input.messages"] = _message("user", [_text(history.submission.task.prompt)])
            if task.result is not None:
                attributes["gen_ai.output.messages"] = _message("assistant", [_text(task.result)], "stop")
        span = Span(
            self._trace_id,
            _digest(8, "task", history.task_id),
            self._parent_id,
            f"invoke_agent {history.agent}",
            "internal",
            history.started_at,
            history.updated_at,
            self._common | attributes,
        )
        if task.failure:
            self._fail(span, task.failure.code, task.failure.message)
        return span

    def _begin(self, event: RunEvent, key: str) -> Span:
        payload, span_id = event.payload, _digest(8, "step", event.task_id, key)
        kind: Literal["internal", "client"] = "internal"
        attributes: Attributes = {}
        if event.type == "llm.call.started":
            name, kind = f"chat {payload['model']}".strip(), "client"
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": _PROVIDERS.get(payload["provider"], payload["provider"]),
                "gen_ai.request.model": payload["model"],
                "protolink.attempts": 1,
            }
            if payload.get("metrics") is False:
                self._unmetered.add(span_id)
        elif event.type in _WAITS:
            name = _WAITS[event.type]
        elif payload["kind"] == "tool.call":
            name = f"execute_tool {payload['name']}"
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": payload["name"]}
            if self._payloads:
                attributes["gen_ai.tool.call.arguments"] = _cut(payload["payload"])
        elif payload["kind"] == "agent.call":
            name, kind = f"invoke_agent {payload['name']}", "client"
            span_id = _digest(8, "call", child_id(event.task_id, key))  # which the child can work out too
            attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": payload["name"]}
        else:
            name = f"step {payload['name']}"
        parent_id, end, name = self._around(key).span_id, self._task.end, name[:MAX_NAME]
        return Span(self._trace_id, span_id, parent_id, name, kind, event.timestamp, end, self._common | attributes)

    def _end(self, span: Span, event: RunEvent) -> None:
        span.end, payload = event.timestamp, event.payload
        if (used := payload.get("usage")) and span.span_id not in self._unmetered:
            span.attributes |= {f"gen_ai.usage.{name}": used[key] for key, name in _USAGE if key in used}
        if failure := payload.get("failure"):
            self._fail(span, failure["code"], failure["message"])
        elif event.type == "action.canceled":
            self._fail(span, "canceled", "")
        elif event.type == "llm.call.completed":
            span.attributes |= self._reply(payload["result"], span.span_id not in self._unmetered)
        elif event.type in ANSWERS.values():
            span.attributes["protolink.verdict"] = payload["answer"]["verdict"]
        elif self._payloads and "gen_ai.tool.name" in span.attributes:
            span.attributes["gen_ai.tool.call.result"] = _cut(payload["result"])

    def _reply(self, reply: dict[str, Any], metered: bool) -> Attributes:
        attributes: Attributes = {
            f"gen_ai.usage.{name}": reply[key] for key, name in _USAGE if metered and key in reply
        }
        if self._payloads:
            content, calls = reply["message"].get("content"), reply["message"].get("tool_calls", ())
            parts = [_text(content)] if content else []
            parts += [
                {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": _cut(call["args"])}
                for call in calls
            ]
            attributes["gen_ai.output.messages"] = _message("assistant", parts, "tool_call" if calls else "stop")
        return attributes

    def _fail(self, span: Span, code: str, message: str) -> None:
        span.attributes["error.type"] = code
        span.error = (self._payloads and message) or code  # a message may quote a prompt or an argument

    def _note(self, event: RunEvent) -> Note:
        note = Note(event.type, event.timestamp)
        if event.type == "task.resumed":
            note.attributes = {f"protolink.{name}": event.payload[name] for name in ("reason", "replica")}
        elif self._payloads:
            note.attributes = {"protolink.payload": _cut(without_details(event.payload))}
        return note

    def _around(self, key: str) -> Span:
        while key and key not in self._steps:
            key = key.rpartition("/")[0]
        return self._steps.get(key, self._task)


def _trace(given: str) -> tuple[str, str | None]:
    """A trace's id and the caller's span. A `traceparent`, a trace id or a UUID is kept, and other text is hashed."""
    if parent := _TRACEPARENT.fullmatch(given.lower()):
        return parent[1], parent[2]
    plain = given.lower().replace("-", "")
    return plain if re.fullmatch(r"(?!0{32})[0-9a-f]{32}", plain) else _digest(16, given), None


def _digest(size: int, *parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=size).hexdigest()


def _cut(value: Any) -> str:
    text = as_text(value)
    return text if len(text) <= MAX_PAYLOAD_CHARS else f"{text[:MAX_PAYLOAD_CHARS]}…"


def _text(value: Any) -> dict[str, str]:
    return {"type": "text", "content": _cut(value)}


def _message(role: str, parts: list[dict[str, str]], finish_reason: str | None = None) -> str:
    return as_text([{"role": role, "parts": parts, **({"finish_reason": finish_reason} if finish_reason else {})}])
