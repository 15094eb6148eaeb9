"""Checks of the options that users give, so that a mistake shows where it is made."""

import math
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

from protolink_bus.errors import UsageError, suggest

Seconds = float | timedelta
Schema = Mapping[str, Any]
"""JSON Schema."""

_BY_NAME = (
    "Leave it out: agents find each other on the bus, by name. Worker(url=), AgentClient(url) or $NATS_URL says which"
    " bus, and memory://NAME is one inside this process."
)
_INSTEAD = {
    "card": "Give the card's fields themselves, without its url: Agent('name', 'description', role=..., tags=[...]).",
    **dict.fromkeys(["registry", "registry_url", "registry_heartbeat_interval", "discovery_ttl", "client"], _BY_NAME),
    **dict.fromkeys(["transport", "url"], f"{_BY_NAME} For HTTP, WebSocket or gRPC, run `protolink-bus bridge`."),
    **dict.fromkeys(["a2a", "authenticator"], "`protolink-bus bridge` speaks A2A, and checks its callers."),
    "credentials": "The bus's go to Worker(credentials=), and an outside agent's to RemoteAgent(token_env=).",
    **dict.fromkeys(["instructions", "instruction"], "Write system_prompt=."),
    "model": "Write llm='provider:model'.",
    "state": "Leave it out: a task with a session_id continues its conversation, and run.state keeps other values.",
    "telemetry": "Write Worker(agent, sinks=[OTLP()]), or another sink of protolink_bus.telemetry.",
    **dict.fromkeys(["logger", "verbosity"], "Write Worker(agent, sinks=[Log(level='info')])."),
    "run_store": "Write Worker(agent, sinks=[RunStore('runs.db')]).",
    "durability": "Leave it out: every task is journaled on the bus.",
    "subagents": "Write delegates=[...], and give those agents to a Worker too.",
}
"""What to write for the options of Protolink, and the commonest of other frameworks."""


def check_known(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Names every unknown option at once, since a program that is moved here has several."""
    advice: dict[str, list[str]] = {}
    for option in given:
        if option not in known:
            advice.setdefault(_INSTEAD.get(option) or suggest(option, known).strip(), []).append(repr(option))
    if advice:
        raise UsageError("\n".join(f"{owner} has no option {' or '.join(names)}. {to}" for to, names in advice.items()))


def check_count(option: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise UsageError(f"{option} must be a whole number from {least} up, not {value!r}.")
    return value


def check_seconds(option: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
        raise UsageError(f"{option} must be seconds from 0 up, not {value!r}.")
    return seconds


def as_timedelta(duration: float | timedelta) -> timedelta:
    try:
        return duration if isinstance(duration, timedelta) else timedelta(seconds=duration)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"A length of time is seconds or a timedelta, not {duration!r}.") from None
