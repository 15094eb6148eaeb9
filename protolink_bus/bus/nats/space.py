"""How much more the store can take.

A client is told its account's limit, but not the server's `max_file_store`. A server does refuse a stream that reserves
more than it has. So we ask for such streams, in a way that it must refuse in any case, and look at the reason.
"""

import math

from protolink_bus.bus.nats.api import NO_PEERS, NO_SPACE, Api, decode
from protolink_bus.bus.nats.streams import Streams
from protolink_bus.data.values import encode
from protolink_bus.errors import PermissionDeniedError

_MOST_REPLICAS = 5


class Space:
    def __init__(self, api: Api, streams: Streams) -> None:
        self._api, self._streams = api, streams
        self._may_ask = self._may_probe = True

    async def spare(self, enough: int, margin: float) -> float:
        """The bytes left before the margin. Any number from `enough` up is as good as another."""
        if not self._may_ask:
            return math.inf
        try:
            whole = await self._api.call("INFO")
        except PermissionDeniedError:
            self._may_ask = False
            return math.inf
        copies = self._streams.replicas
        account = whole.tiers.get(f"R{copies}", whole)
        used = account.storage // copies
        if (limit := account.limits.get("max_storage", -1)) > 0:
            limit /= 1 if whole.tiers else copies  # a tier's limit is for each copy
        else:
            limit = await self._server_limit(used, int((used + enough) / (1 - margin)))
        return float(limit * (1 - margin) - used)

    async def _server_limit(self, used: int, enough: int) -> float:
        try:
            if not self._may_probe or await self._holds(enough, used):
                return math.inf
            # If other streams have reserved it all, the server's answers say nothing of what is free.
            if not await self._holds(low := used + 1, used):
                return used if self._api.is_replicated else math.inf
            high = enough
            while high > low * 1.01 + 1:
                middle = math.isqrt(low * high) + 1
                low, high = (middle, high) if await self._holds(middle, used) else (low, middle)
            return low
        except PermissionDeniedError:
            self._may_probe = False
            return math.inf

    async def _holds(self, total: int, used: int) -> bool:
        """A lone server checks the size before it finds that the subjects are taken. A cluster checks it on each
        server before it finds that there are too few, and leaves out what is in use."""
        connection, name = self._api.connection, f"{self._streams.last.name}_PROBE"
        config = {"name": name, "max_bytes": total, "subjects": self._streams.last.subjects}
        if self._api.is_replicated:
            config = {"name": name, "max_bytes": total - used, "num_replicas": _MOST_REPLICAS}
        reply = await connection.request(f"{connection.api}.STREAM.CREATE.{name}", encode(config))
        error = decode(reply.data).error if reply else None
        if not error:  # a cluster that large has made it, or a server that has just lost the other
            await connection.request(f"{connection.api}.STREAM.DELETE.{name}", b"")
        is_short = error and error.err_code == NO_PEERS and "insufficient storage" in error.description
        return not (is_short or (error and error.err_code == NO_SPACE))
