"""Ids, digests and the time."""

import os
import random
import time
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Annotated

from msgspec import Meta

from protolink_bus.errors import UsageError

MAX_NAME = 200
Name = Annotated[str, Meta(max_length=2 * MAX_NAME)]
"""On the wire: a name or an id that goes into subjects. A child's id is longer than its root's."""

_random = random.Random()  # not the shared one, which a program may seed
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)

_now = datetime.now
skipped: timedelta | None = None
"""How far a test has moved the clock on."""


def now() -> datetime:
    return _now(UTC) if skipped is None else _now(UTC) + skipped


def new_id() -> str:
    """24 hex digits, which sort by time."""
    return f"{time.time_ns() // 1_000_000 << 52 | _random.getrandbits(52):024x}"


def retry_id(task_id: str, created_at: datetime) -> str:
    """Like a new id, but the same for all who retry that task, so that it has only one successor."""
    bits = int(short_hash(f"retry {task_id} {created_at.isoformat()}".encode())[:13], 16)
    return f"{max(int(created_at.timestamp() * 1000), 0) << 52 | bits:024x}"


def short_hash(data: bytes) -> str:
    return sha256(data).hexdigest()[:20]


def tenant_mark(tenant: str) -> str:
    """Stands for a tenant in ids, subjects and keys."""
    return short_hash(f"tenant {tenant}".encode())[:16]


def under_tenant(tenant: str | None, task_id: str) -> str:
    """The id that a root task has under this tenant. Given such an id, it gives the same."""
    if tenant is None:
        return task_id
    prefix = f"{tenant_mark(tenant)}-"
    return prefix + task_id.removeprefix(prefix)


def child_id(parent_id: str, step: str) -> str:
    """The same on every resume, and it names its tree."""
    return f"{root_of(parent_id)}~{short_hash(f'{parent_id} {step}'.encode())}"


def root_of(task_id: str) -> str:
    return task_id.partition("~")[0]


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name.encode()) > MAX_NAME:
        raise UsageError(f"{kind} must be printable text of 1 to {MAX_NAME} bytes, not {repr(name)[:80]}.")
