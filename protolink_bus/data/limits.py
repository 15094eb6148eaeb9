"""How many of an agent's tasks may work, or begin, over all its replicas."""

import math
from datetime import timedelta
from typing import Literal

from msgspec import Struct, structs

from protolink_bus.errors import UsageError
from protolink_bus.options import check_count


class Limit(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    """At most `concurrency` tasks at work at once, or at most `rate` begun in any `period` of seconds, or both.

    It counts the whole agent's tasks or, with `per="tenant"`, each tenant's apart. A task over the limit waits.
    """

    concurrency: int | None = None
    rate: int | None = None
    period: float | timedelta | None = None
    per: Literal["agent", "tenant"] = "agent"

    def __post_init__(self) -> None:
        if self.concurrency is None and self.rate is None:
            raise UsageError("A limit needs concurrency=, or rate= with period=.")
        if (self.rate is None) != (self.period is None):
            raise UsageError("A limit's rate and period go together, as in Limit(rate=60, period=60).")
        if self.per not in ("agent", "tenant"):
            raise UsageError(f"A limit is per 'agent' or per 'tenant', not {self.per!r}.")
        for name in "concurrency", "rate":
            if (count := getattr(self, name)) is not None:
                check_count(f"A limit's {name}", count)
        if isinstance(self.period, timedelta):
            structs.force_setattr(self, "period", self.period.total_seconds())
        if self.period is not None and not (type(self.period) in (int, float) and 0 < self.seconds < math.inf):
            raise UsageError(f"A limit's period must be seconds above 0, not {self.period!r}.")

    @property
    def seconds(self) -> float:
        return self.period if isinstance(self.period, int | float) else 0
