"""A task tree as it runs: a line for each thing that happened and, in a terminal, what is under way below them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from protolink_bus import Part, RunEvent
from protolink_cli.terminal.batches import Batch, Batches
from protolink_cli.terminal.output import STATE_STYLES, stderr, styled
from protolink_cli.terminal.text import asked, brief, call, duration, headline, plural

_COLOURS = ("cyan", "magenta", "blue", "green", "yellow")
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MAX_BUSY_LINES, _MAX_BARS = 6, 4
_VERDICTS = {
    "approve": "approved",
    "edit": "edited",
    "deny": "denied",
    "reply": "answered",
    "expire": "expired",
    "retry": "settled: run it again",
    "result": "settled: it happened",
    "fail": "settled: it failed",
}


@dataclass
class _Node:
    agent: str
    depth: int
    began: datetime | None = None
    is_tool_call: bool = False
    """Then the task's own lines tell all that there is to tell of its one tool."""
    result: Any = None
    recorded: int = 0
    model_calls: int = 0
    actions: dict[str | None, str] = field(default_factory=dict)
    steps: set[str | None] = field(default_factory=set)
    children: set[str | None] = field(default_factory=set)


class TreeView:
    """Use it with `with`, and give `show` the events of `client.events`, in their order."""

    def __init__(self, console: Console = stderr) -> None:
        self._console = console
        self._nodes: dict[str, _Node] = {}
        self._colours: dict[str, str] = {}
        self._busy: dict[tuple[str, str | None], tuple[str, str]] = {}
        """By task and step: the agent, and what it does or has streamed."""
        self._maps = Batches()
        self._batches: dict[object, Batch] = {}
        """The maps that are under way."""
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live = Live(
                console=self._console,
                get_renderable=self._under_way,
                transient=True,
                refresh_per_second=12,
                redirect_stdout=False,
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a prompt."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @property
    def agents(self) -> set[str]:
        """Those with a task in the tree that has not ended."""
        return {node.agent for node in self._nodes.values()}

    def show(self, event: RunEvent) -> None:
        node = self._nodes.setdefault(event.task_id, _Node(event.agent_name, 0))
        node.steps.add(event.step)
        family = event.type.partition(".")[0]
        if event.type == "task.status":
            self._status(node, event)
        elif family == "llm":
            self._model(node, event)
        elif family == "action" and event.type != "action.retrying":
            self._action(node, event)
        elif event.type == "task.artifact":
            artifact = msgspec.to_builtins(event.payload["artifact"])
            if artifact.get("kind", "result") == "result" and artifact["parts"]:
                node.result = artifact["parts"][-1].get("content")
        elif event.type == "workflow.progress":
            self._progress(node, self._maps.read(event))
        elif event.type in ("workflow.node.failed", "workflow.node.canceled"):
            self._batches.pop((event.task_id, tuple(event.payload["path"])), None)
        elif said := _remark(event, node):
            self._line(node.depth + 1, said[0], node.agent, said[1], said[2])

    def _status(self, node: _Node, event: RunEvent) -> None:
        state = event.payload["state"]
        if state == "submitted":
            messages = msgspec.json.decode(msgspec.json.encode(event.payload["submission"]))["task"].get("messages")
            parts = msgspec.convert(messages[-1]["parts"], list[Part]) if messages else []
            node.began, node.is_tool_call = event.timestamp, [part.type for part in parts] == ["tool_call"]
            self._line(node.depth, "▸", node.agent, asked(parts), "")
        elif event.final:
            del self._nodes[event.task_id]
            for step in node.steps:
                self._busy.pop((event.task_id, step), None)
            self._batches.pop((event.task_id, ()), None)
            took = duration((event.timestamp - (node.began or event.timestamp)).total_seconds())
            if state == "completed":
                result = headline(node.result) if node.depth and node.result is not None else ""
                self._line(node.depth, "✓", node.agent, f"{took}, gave {result}" if result else took, "dim", "green")
            else:
                self._line(node.depth, "✗", node.agent, f"{state}: {_why(event)}", STATE_STYLES[state])

    def _progress(self, node: _Node, batch: Batch) -> None:
        self._batches[batch.key] = batch
        if batch.is_finished:
            del self._batches[batch.key]
        # Where there is no bar, as in a log, lines stand in for it.
        if batch.is_finished or (batch.has_reached_a_tenth and not self._console.is_interactive):
            self._line(node.depth + 1, "·", node.agent, str(batch), "yellow" if batch.failed else "")

    def _model(self, node: _Node, event: RunEvent) -> None:
        key, payload = (event.task_id, event.step), event.payload
        if event.type == "llm.call.started":
            self._busy[key] = (node.agent, "")
            if payload.get("backup"):
                backup = f"{payload['provider']}:{payload['model']}"
                self._line(node.depth + 1, "↻", node.agent, f"falls back to {backup}", "yellow")
        elif event.type == "llm.stream":
            if key in self._busy:
                self._busy[key] = (node.agent, (self._busy[key][1] + payload["text"])[-500:])
        elif event.type == "llm.call.completed":
            self._busy.pop(key, None)
            node.model_calls, node.recorded = node.model_calls + 1, node.recorded + 1
            tokens = payload["result"].get("input_tokens", 0) + payload["result"].get("output_tokens", 0)
            self._line(node.depth + 1, "·", node.agent, f"model call {node.model_calls}, {plural(tokens, 'token')}")
        elif event.type == "llm.call.failed":
            self._busy.pop(key, None)
            self._line(node.depth + 1, "✗", node.agent, f"model call: {_why(event)}", "red")

    def _action(self, node: _Node, event: RunEvent) -> None:
        key, payload, depth = (event.task_id, event.step), event.payload, node.depth + 1
        self._busy.pop(key, None)
        if event.type == "action.requested":
            is_delegation = payload["kind"] == "agent.call"
            node.actions[event.step] = (
                f"→ {payload['name']}" if is_delegation else call(payload["name"], payload["payload"])
            )
            return
        if event.type == "action.edited":
            step = (event.step or "").removesuffix("/edit")
            node.actions[step] = call(node.actions.get(step, "").partition("(")[0], payload["payload"])
            self._line(depth, "!", node.agent, f"the call is now {node.actions[step]}", "yellow")
            return
        what = node.actions.get(event.step, payload.get("name", ""))
        if child := payload.get("child_id"):
            self._nodes.setdefault(child, _Node(payload["name"], depth))
            node.children.add(event.step)
            return
        if event.type == "action.started":
            self._busy[key] = (node.agent, what)
        node.recorded += event.type == "action.completed"
        if event.step in node.children or (node.is_tool_call and "/" not in (event.step or "")):
            return
        if event.type == "action.started":
            self._line(depth, "•", node.agent, what, "")
        elif event.type == "action.completed":
            self._line(depth, "✓", node.agent, f"{payload['name']} gave {headline(payload['result'])}", "dim", "green")
        elif event.type in ("action.failed", "action.denied"):
            self._line(depth, "✗", node.agent, f"{what}: {_why(event)}", "red")

    def _line(self, depth: int, mark: str, agent: str, text: str, style: str = "dim", mark_style: str = "") -> None:
        line = styled(("│ " * depth, "dim"), (f"{mark} ", mark_style or style), self._name(agent), "  ")
        line += styled((brief(text, 500), style))
        if self._console.is_terminal and style in ("", "dim"):  # warnings and errors are shown whole
            line.truncate(self._console.width, overflow="ellipsis")
        self._console.print(line)

    def _name(self, agent: str) -> tuple[str, str]:
        return agent, self._colours.setdefault(agent, _COLOURS[len(self._colours) % len(_COLOURS)])

    def _under_way(self) -> Group:
        spinner = (f"{_SPINNER[int(time.monotonic() * 12) % len(_SPINNER)]} ", "cyan")
        busy, lines = list(self._busy.values()), list[Text]()
        for agent, doing in busy[:_MAX_BUSY_LINES]:
            room = max(self._console.width - len(agent) - 5, 10)
            lines.append(
                styled(spinner, self._name(agent), "  ", (" ".join(doing.split())[-room:] or "thinking", "dim"))
            )
        if len(busy) > _MAX_BUSY_LINES:
            lines.append(styled((f"  and {len(busy) - _MAX_BUSY_LINES} more", "dim")))
        for batch in list(self._batches.values())[:_MAX_BARS]:
            lines.append(styled("  ", self._name(batch.agent), "  ") + batch.bar() + styled(" ", brief(str(batch))))
        for line in lines:
            line.truncate(self._console.width - 1, overflow="ellipsis")
        return Group(*lines or [styled(spinner)])


def _why(event: RunEvent) -> str:
    failure = msgspec.to_builtins(event.payload.get("failure")) or {}
    code, message = failure.get("code", "error"), failure.get("message", "")
    return brief(message if code.islower() else f"{code}: {message}", 300)


def _remark(event: RunEvent, node: _Node) -> tuple[str, str, str] | None:
    """The mark, text and style of an event that needs no memory of others."""
    payload = event.payload
    if event.type == "task.resumed" and payload["reason"] == "crash":
        kept = f": {plural(node.recorded, 'step')} kept, not redone" if node.recorded else ""
        return "↻", f"resumed after a crash{kept}", "bold yellow"
    if event.type == "approval.required":
        group = f" from {group}" if (group := payload["request"].get("group")) else ""
        return "?", f"needs approval{group} for {payload['request']['action']['name']}", "yellow"
    if event.type == "approval.escalated":
        return "?", f"nobody has answered, so it goes to {payload['group']}", "yellow"
    if event.type == "question.asked":
        return "?", f"asks: {payload['request']['prompt']}", "yellow"
    if event.type == "outcome.unknown":
        return "?", f"outcome unknown: {payload['request']['action']['name']} was cut short", "yellow"
    if event.type in ("approval.decided", "question.answered", "outcome.settled"):
        answer = payload["answer"]
        by = f" by {answer['decided_by']}" if answer.get("decided_by") else ""
        return "!", f"{_VERDICTS[answer['verdict']]}{by}{f': {why}' if (why := answer.get('reason')) else ''}", "yellow"
    if event.type == "action.retrying":
        return "!", f"attempt {payload['attempt']} of {payload['name']} failed: {_why(event)}", "yellow"
    if event.type == "middleware.applied":
        did, style = ("stopped", "yellow") if payload.get("raised") else ("changed", "dim")
        return "·", f"{', '.join(payload['by'])} {did} {payload['name']} in {payload['hook']}", style
    if event.type == "task.admitted":
        return "·", "is let in", "dim"
    if event.type in ("task.blocked", "task.held"):
        return "!", payload["reason"], "yellow"
    if event.type in ("budget.warning", "budget.exceeded"):
        return "!", f"budget: {payload['used']:g} of {payload['limit']}={payload['maximum']:g} used", "yellow"
    if event.type == "task.progress":
        return "·", payload["message"], "dim"
    if event.type == "timer.started":
        return "·", f"waits until {datetime.fromisoformat(payload['due']).astimezone():%Y-%m-%d %H:%M:%S}", "dim"
    if event.type == "workflow.node.started":
        return "·", f"step {' / '.join(map(str, payload['path']))}", "dim"
    if event.type == "workflow.node.retrying":
        return "!", f"attempt {payload['attempt']} of {payload['name']} failed: {payload['error']}", "yellow"
    if event.type == "conversation.handed_off":
        return "·", f"{payload['by']} hands the conversation to {payload['to']}", "dim"
    if event.type == "conversation.steered":
        return "·", f"takes in the message {payload['task_id']}", "dim"
    if event.type == "workflow.routed":
        return "·", f"takes the route {payload['route_key']}", "dim"
    return None
