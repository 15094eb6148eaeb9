"""Semantic context injection: a step is told who reads its output, so that no agent need know the flow."""

from collections.abc import Callable, Iterable, Mapping
from textwrap import indent

from protolink_bus.data.card import AgentCard
from protolink_bus.flows.visit import Visit

Cards = Mapping[str, AgentCard]

MAX_LISTED = 20
MAX_DESCRIPTION = 1000


async def look_ahead(visit: Visit, write: Callable[[Cards], str]) -> str | None:
    """An instruction written from the registry's cards. It is recorded, so a resume sees the same text."""
    if visit.guidance is None:
        return None

    async def work() -> str:
        return write(await visit.run._cards())

    text: str = await visit.run._record("look ahead", work)
    return text


def for_reader(reader: str) -> str:
    return f"You are one step of a flow. Write your output for what reads it next, which is {reader}"


def listing(entries: Iterable[str], limit: int | None = MAX_LISTED) -> str:
    distinct = list(dict.fromkeys(entries))
    shown = distinct[:limit]
    shown += [f"and {len(distinct) - len(shown)} more"] if len(shown) < len(distinct) else []
    return "".join(f"\n- {indent(each, '  ').lstrip()}" for each in shown)


def profile(kind: str, name: str, description: str | None) -> str:
    about = " ".join((description or "").split())[:MAX_DESCRIPTION]
    return f'the {kind} "{name}": {about}' if about else f'the {kind} "{name}".'
