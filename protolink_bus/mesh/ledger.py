"""What a tree has spent: one fenced log, so that racing workers cannot pass a budget between them."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec

from protolink_bus.bus import Bus
from protolink_bus.data.context import Constraint, Usage
from protolink_bus.data.ids import now
from protolink_bus.data.values import encode
from protolink_bus.data.wire import Charge
from protolink_bus.errors import ConflictError
from protolink_bus.mesh.subjects import Subjects

WARN_AT = 0.8
_COUNTS = ("steps", "llm_calls", "tool_calls")
_TOKENS = ("input_tokens", "output_tokens")


class Reading(NamedTuple):
    limit: str
    """The name of the budget's field."""
    maximum: float
    used: float
    task_id: str
    exceeded: bool


class _Account:
    """This process's copy of one ledger. It may lag, and the fence tells when it does."""

    def __init__(self, *identity: object) -> None:
        self.lock = asyncio.Lock()
        self.forget()

    def forget(self) -> None:
        self.seq = 0
        self.keys: set[str] = set()
        self.spent: dict[str, Usage] = defaultdict(Usage)

    def add(self, charge: Charge) -> None:
        self.keys.add(charge.key)
        for scope in charge.scopes:
            self.spent[scope] += charge.usage


class Ledger:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus, self._subjects = bus, subjects
        self._account = lru_cache(1024)(_Account)

    async def charge(self, limits: Sequence[Constraint], key: str, usage: Usage) -> list[Reading]:
        """Charge once for each key. Gives the limits newly near their end, or the one that refuses the charge.

        Tokens are charged after the call that spent them, and so are never refused.
        """
        limits = [limit for limit in limits if limit.budget is not None]
        if not limits or not (
            usage.steps or any(_maximum(each, name) is not None for each in limits for name in _TOKENS)
        ):
            return []
        stream, subject = self._subjects.records_stream, self._subjects.tree("ledger", limits[0].task_id)
        account = self._account(subject, limits[0].since)  # an id may be used again once its tree has expired
        charge = Charge(key, sorted({limit.task_id for limit in limits}), usage)
        async with account.lock:
            current = False
            while key not in account.keys:
                readings = [each for limit in limits for each in _read(limit, account.spent[limit.task_id], usage)]
                refusals = [reading for reading in readings if reading.exceeded]
                if refusals and current:  # until then, the key may be among what we have not read
                    return refusals[:1]
                if not refusals:
                    with suppress(ConflictError):
                        account.seq = await self._bus.append(stream, subject, encode(charge), account.seq)
                        account.add(charge)
                        return readings
                seen = account.seq
                async for message in self._bus.scan(stream, subject, account.seq):
                    account.seq = message.seq
                    with suppress(msgspec.DecodeError, ValueError):
                        account.add(msgspec.json.decode(message.data, type=Charge))
                if account.seq == seen and not refusals:  # the server has lost what we had read
                    account.forget()
                current = True
        return []


def _maximum(limit: Constraint, name: str) -> float | None:
    maximum: float | None = getattr(limit.budget, f"max_{name}")
    return maximum


def _read(limit: Constraint, spent: Usage, more: Usage) -> list[Reading]:
    readings = []
    for name in _COUNTS + _TOKENS:
        if (maximum := _maximum(limit, name)) is not None:
            before, added = getattr(spent, name), getattr(more, name)
            if (added and before + added > maximum) if name in _COUNTS else (more.steps and before >= maximum):
                readings.append(Reading(f"max_{name}", maximum, before, limit.task_id, True))
            elif before < maximum * WARN_AT <= before + added:
                readings.append(Reading(f"max_{name}", maximum, before + added, limit.task_id, False))
    return readings


def read_clock(limits: Sequence[Constraint]) -> list[Reading]:
    """The time limits that are near their end, or past it."""
    readings = []
    for limit in limits:
        if limit.budget and (maximum := limit.budget.max_runtime_seconds) is not None:
            used = (now() - limit.since).total_seconds()
            if used >= maximum * WARN_AT:
                readings.append(Reading("max_runtime_seconds", maximum, round(used, 3), limit.task_id, used >= maximum))
    return readings
