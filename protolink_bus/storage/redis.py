"""Storage in Redis.

Each entry is a hash that Redis expires itself. Beside them, a namespace has a sorted set of its keys for listing,
one of their deadlines for tidying the first, and a hash with the format and the last revision.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from protolink_bus.errors import UsageError
from protolink_bus.storage.base import FORMAT, Entry, check_format
from protolink_bus.storage.connected import COMMAND_SECONDS, CONNECT_SECONDS, SWEEP_BATCH, prefix_range
from protolink_bus.storage.server import ServerStorage

if TYPE_CHECKING:
    from redis.asyncio import Redis

_PRELUDE = """
local meta, index, deadlines, entries = unpack(KEYS)
local clock = redis.call('TIME')
local microseconds = clock[1] * 1000000 + clock[2]
local now = math.floor(microseconds / 1000)
local function digits(number) return string.format('%.0f', number) end
local function remove(key)
  redis.call('DEL', entries .. key)
  redis.call('ZREM', index, key)
  redis.call('ZREM', deadlines, key)
end
"""
_GET_FORMAT = "return redis.call('HGET', meta, 'format')"
_GET = "return redis.call('HMGET', entries .. ARGV[1], 'value', 'revision')"
_PUT = """
local key, value, expected, ttl, format = unpack(ARGV)
local entry = entries .. key
if expected ~= '' and expected ~= (redis.call('HGET', entry, 'revision') or '0') then return false end
-- Never behind the clock, so that revisions do not repeat even if Redis loses its last writes.
local revision = digits(math.max((redis.call('HGET', meta, 'revision') or 0) + 1, microseconds))
redis.call('HSET', meta, 'revision', revision)
redis.call('HSETNX', meta, 'format', format)
remove(key)
redis.call('HSET', entry, 'value', value, 'revision', revision)
redis.call('ZADD', index, 0, key)
if ttl ~= '' then
  redis.call('PEXPIREAT', entry, digits(now + ttl))
  redis.call('ZADD', deadlines, digits(now + ttl), key)
end
return revision
"""
_DELETE = "remove(ARGV[1])"
_KEYS = """
local live = {}
for _, key in ipairs(redis.call('ZRANGEBYLEX', index, '[' .. ARGV[1], '(' .. ARGV[2])) do
  if redis.call('EXISTS', entries .. key) == 1 then live[#live + 1] = key end
end
return live
"""
_SWEEP = """
local due = redis.call('ZRANGEBYSCORE', deadlines, '-inf', '(' .. digits(now), 'LIMIT', 0, ARGV[1])
for _, key in ipairs(due) do remove(key) end
return #due
"""


class RedisStorage(ServerStorage["Redis"]):
    """Keeps data in Redis, under `protolink:{NAMESPACE}:`. Needs the `redis` extra."""

    def __init__(self, url: str, *, namespace: str = "default", ttl: float | None = None) -> None:
        super().__init__("Redis", url, ("redis://", "rediss://", "unix://"), namespace=namespace, ttl=ttl)
        parts = urlsplit(self._url)
        database = parts.path.strip("/")
        if parts.scheme != "unix" and database and not database.isdecimal():  # the driver would quietly use 0
            raise UsageError(f"A Redis database is a number, not {database!r}.")
        root = f"protolink:{{{quote(namespace, safe='')}}}:"
        self._names = [root + name for name in ("meta", "keys", "deadlines", "entry:")]

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["Redis"]:
        await self._load_driver("redis.asyncio", "redis")
        from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection

        class TLSConnection(SSLConnection):
            async def connect(self) -> None:
                if not self.is_connected:  # the driver would load the system's certificates on the event loop
                    await asyncio.to_thread(self.ssl_context.get)
                await super().connect()  # type: ignore[no-untyped-call]

        # A pool made this way never sends a command again, which would make a put conflict with itself.
        pool = BlockingConnectionPool.from_url(
            self._url,
            protocol=2,
            max_connections=16,
            timeout=COMMAND_SECONDS,
            socket_timeout=COMMAND_SECONDS,
            socket_connect_timeout=CONNECT_SECONDS,
        )
        pool.connection_kwargs["decode_responses"] = False  # whatever a URL shared with other code says
        if pool.connection_class is SSLConnection:
            pool.connection_class = TLSConnection
        async with Redis.from_pool(pool) as client:
            check_format(int(await self._run(client, _GET_FORMAT) or FORMAT), self._place)
            yield client

    async def _get(self, key: str) -> Entry | None:
        async with self._use() as client:
            value, revision = await self._run(client, _GET, key)
            return None if revision is None else Entry(value, int(revision))

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        milliseconds = "" if ttl is None else math.ceil(ttl * 1000)
        async with self._use() as client:
            revision = await self._run(
                client, _PUT, key, value, "" if expected is None else expected, milliseconds, FORMAT
            )
            return None if revision is None else int(revision)

    async def _delete(self, key: str) -> None:
        async with self._use() as client:
            await self._run(client, _DELETE, key)

    async def _keys(self, prefix: str) -> list[str]:
        async with self._use() as client:
            return [key.decode() for key in await self._run(client, _KEYS, *prefix_range(prefix))]

    async def _sweep(self, handle: "Redis") -> int:
        return int(await self._run(handle, _SWEEP, SWEEP_BATCH))

    async def _run(self, client: "Redis", script: str, *arguments: str | bytes | int) -> Any:
        return await client.register_script(_PRELUDE + script)(self._names, arguments)
