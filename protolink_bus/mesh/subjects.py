"""The names of the streams and subjects. `subjects/` in the repository is the contract that they follow."""

import re
from functools import lru_cache
from typing import NamedTuple

from protolink_bus.bus import Stream
from protolink_bus.data.ids import short_hash, tenant_mark

NONE = "-"
ROOT = "root"
SIGNALS = "~signals"
"""After an agent's token, which has no `~`: the queue that wakes tasks which have begun, and keeps delayed ones."""
PLAIN, HIGH, NORMAL, LOW = LANES = ("", "~high", "~normal", "~low")
"""Likewise the queues of new tasks. A tenant's go to `NORMAL`, where no worker that knows no tenants finds them."""


def token(text: str) -> str:
    """Any text as one token: a byte that is no letter, digit, `_` or `-` becomes `=` and two hex digits."""
    return text if text.isalnum() and text.isascii() else _escaped(text)


@lru_cache(4096)
def _escaped(text: str) -> str:
    return re.sub(rb"[^\w-]", lambda byte: b"=%02X" % byte[0][0], text.encode(errors="replace")).decode() or "="


def untoken(text: str) -> str:
    if "=" not in text:
        return text
    if text == "=":
        return ""
    return re.sub(rb"=([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), text.encode()).decode(errors="replace")


def place(task_id: str) -> str:
    """A task as two tokens: its tree, and its place there."""
    root, mark, child = task_id.partition("~")
    return f"{token(root)}.{token(child) if mark else ROOT}"


def task_at(root: str, child: str) -> str:
    return untoken(root) if child == ROOT else f"{untoken(root)}~{untoken(child)}"


def agent_and_lane(text: str) -> tuple[str, str]:
    """Of the token that names a queue."""
    agent, mark, lane = text.partition("~")
    return untoken(agent), mark + lane


def topic(text: str | None) -> str:
    """A token for text of any length that need not be read back."""
    return NONE if text is None else short_hash(text.encode(errors="replace"))


class Session(NamedTuple):
    """A conversation of an agent."""

    id: str
    tenant: str | None = None

    @property
    def topic(self) -> str:
        return topic(self.id) if self.tenant is None else f"{tenant_mark(self.tenant)}-{topic(self.id)}"


class Subjects:
    def __init__(self, namespace: str | None) -> None:
        self.prefix = prefix = f"protolink.v1.ns.{namespace}" if namespace else "protolink.v1"
        stem = f"PROTOLINK_{namespace}" if namespace else "PROTOLINK"
        self.tasks_stream = f"{stem}_TASKS"
        self.journal_stream = f"{stem}_JOURNAL"
        self.records_stream = f"{stem}_RECORDS"
        self.objects_bucket = f"{stem}_OBJECTS"
        self.objects_stream = f"OBJ_{self.objects_bucket}"
        self.storage_stream = f"KV_{stem}_STORAGE"
        self.storage = f"$KV.{stem}_STORAGE"
        self.registry_stream = f"KV_{stem}_REGISTRY"
        self.registry = f"$KV.{stem}_REGISTRY"
        self.registry_notices = f"{prefix}.stored.registry.>"
        self.cancel_notices = f"{prefix}.stored.cancel"
        records = tuple(f"{prefix}.{family}.>" for family in ("ids", "cancel", "inbox", "ledger", "turns"))
        cancels = (f"{prefix}.cancel.>", f"{self.cancel_notices}.>")
        self.streams = (
            Stream(self.tasks_stream, (f"{prefix}.tasks.>",), work_queue=True, share=0.1),
            Stream(self.journal_stream, (f"{prefix}.journal.>",), share=0.55),
            Stream(self.records_stream, records, republish=cancels, share=0.05),
            Stream(self.objects_stream, (f"$O.{self.objects_bucket}.C.>", f"$O.{self.objects_bucket}.M.>"), share=0.18),
            Stream(self.storage_stream, (f"{self.storage}.>",), last_only=True, share=0.1),
            Stream(
                self.registry_stream,
                (f"{self.registry}.>",),
                last_only=True,
                republish=(f"{self.registry}.>", self.registry_notices),
                share=0.02,
            ),
        )

    def queue(self, agent: str, kind: str, about: Session | str | None, task_id: str, lane: str = "") -> str:
        about = about.topic if isinstance(about, Session) else topic(about)
        return f"{self.prefix}.tasks.{token(agent)}{lane}.{kind}.{about}.{place(task_id)}"

    def lane(self, agent: str, lane: str) -> str:
        return f"{self.prefix}.tasks.{token(agent)}{lane}.>"

    def journal(self, task_id: str, agent: str | None) -> str:
        return f"{self.prefix}.journal.{place(task_id)}.{'*' if agent is None else token(agent)}"

    def events(self, agent: str, task_id: str) -> str:
        """An event's subject, up to its type."""
        return f"{self.prefix}.events.{token(agent)}.{place(task_id)}."

    def tree(self, family: str, task_id: str) -> str:
        """The start of a family's subjects for the task's whole tree."""
        return f"{self.prefix}.{family}.{token(task_id.partition('~')[0])}"

    def results(self, caller: str) -> str:
        return f"{self.prefix}.results.{caller}"

    def replica(self, replica: str) -> str:
        return f"{self.prefix}.replicas.{token(replica)}"
