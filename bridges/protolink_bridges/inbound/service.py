"""What every request passes through, whatever its binding: identity, limits, validation and counting."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from protolink_bridges.a2a import protojson
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import Authenticator, Caller
from protolink_bridges.inbound.cards import Directory
from protolink_bridges.inbound.limits import Limits
from protolink_bridges.inbound.operations import METHODS, Call, Operations, Stream
from protolink_bus.errors import BusError, NotFoundError, StoreFullError, TooLargeError, UsageError, suggest
from protolink_bus.storage import StorageError
from protolink_bus.telemetry import get_logger


@dataclass
class Service:
    operations: Operations
    directory: Directory
    auth: Authenticator
    limits: Limits
    legacy: bool
    max_body: int
    requests: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)

    async def identify(self, authorization: str | None, api_key: str | None, peer: str) -> Caller:
        try:
            return await self.auth.identify(authorization, api_key)
        except A2AError:
            self.limits.count_request(peer)
            raise

    def is_legacy(self, version: str | None, offered: bool = False) -> bool:
        """Whether a request speaks 0.3, on a binding where that is `offered`. One that names no version does."""
        wanted = ".".join((version or "0.3").strip().split(".")[:2])
        if wanted == "1.0" or (wanted == "0.3" and offered and self.legacy):
            return wanted == "0.3"
        asked = f"A2A {wanted[:20]}" if version else "A request without A2A-Version means 0.3, which"
        raise A2AError(Reason.VERSION_NOT_SUPPORTED, f"{asked} is not served here. Send A2A-Version: 1.0.")

    async def perform(self, method: str, params: Any, agent: str | None, caller: Caller, legacy: bool = False) -> Any:
        self.limits.count_request(caller.account)
        if caller.expires and caller.expires < time.time():  # a socket can outlive its token
            raise A2AError(Reason.UNAUTHENTICATED, "The token has expired.")
        if method not in METHODS:
            raise A2AError(
                Reason.METHOD_NOT_FOUND, f"There is no method {method[:80]!r}.{suggest(method[:80], METHODS)}"
            )
        kind, operation = METHODS[method]
        self.requests[method] += 1
        call = Call(await self.directory.find(agent), caller, legacy)
        return await operation(self.operations, call, protojson.read(params, kind))

    @asynccontextmanager
    async def stream(
        self, method: str, params: Any, agent: str | None, caller: Caller, legacy: bool = False
    ) -> AsyncIterator[Stream]:
        """`perform` for the two streaming methods. Errors may still come until the first item has."""
        with self.limits.stream(caller.account):
            async with aclosing(await self.perform(method, params, agent, caller, legacy)) as updates:
                yield updates

    def refusal(self, error: Exception) -> A2AError:
        """Any error as one that a caller may see."""
        if isinstance(error, A2AError):
            refusal = error
        elif isinstance(error, NotFoundError):
            refusal = A2AError(Reason.TASK_NOT_FOUND, "The task or its agent is gone.")
        elif isinstance(error, UsageError):
            refusal = A2AError(
                Reason.TOO_LARGE if isinstance(error, TooLargeError) else Reason.INVALID_PARAMS, str(error)
            )
        elif isinstance(error, BusError | StorageError | TimeoutError):
            get_logger().warning("the bus failed a request", cause=str(error))
            trouble = "has no room for new work" if isinstance(error, StoreFullError) else "is not available"
            refusal = A2AError(Reason.UNAVAILABLE, f"The bus behind this bridge {trouble}.")
        else:
            get_logger().error("a request failed", exc_info=error)
            refusal = A2AError(Reason.INTERNAL_ERROR, "The bridge failed. Its log has the cause.")
        self.errors[refusal.reason.name] += 1
        return refusal
