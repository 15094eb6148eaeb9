"""Push notifications. The webhooks, and which bridge owes each its updates, are stored on the bus.

    configs/TASK/HOOK     a webhook
    owed/BRIDGE/TASK/HOOK that bridge delivers to it; the value is the caller who made it
    alive/BRIDGE          a heartbeat; once it expires, another bridge takes over what this one owed

Delivery begins, and begins again after a takeover, with the task as it stands. So nothing else need be remembered.
"""

import asyncio
import hashlib
import random
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

import aiohttp
import msgspec
from yarl import URL

from protolink_bridges.a2a import legacy
from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.protojson import encode
from protolink_bridges.inbound import updates, views
from protolink_bus import AgentClient
from protolink_bus.errors import ConflictError, DeletedError, NotFoundError, ProtolinkError
from protolink_bus.outbound import PrivateAddressError, check_host, guarded_session
from protolink_bus.telemetry import get_logger

MAX_PER_TASK = 10
POSTS_AT_ONCE = 20
"""For each caller, so that one whose webhooks never answer leaves connections for the others."""
FIRST_PAUSE, LONGEST_PAUSE, GIVE_UP_AFTER = 0.5, 300, 86400
KEPT_AFTER_END = 86400


class _Webhook(msgspec.Struct):
    config: a2a.PushConfig
    legacy: bool


class Push:
    def __init__(self, client: AgentClient, allow_private: Collection[str], max_pending: int) -> None:
        self._client, self._allow_private, self._max_pending = client, allow_private, max_pending
        self._storage = client.storage("a2a-push")
        self._id, self._lease = uuid.uuid4().hex, client.settings.lease
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._pending: Counter[str] = Counter()
        """For each caller, the webhooks that are being added or delivered to."""
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.delivered = self.failed = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with guarded_session(self._allow_private, timeout=15) as self._session:
            await self._beat()
            keeper = asyncio.create_task(self._keep())
            try:
                yield
            finally:
                for task in (tasks := [keeper, *self._deliveries.values()]):
                    task.cancel()
                await asyncio.wait(tasks)
                with suppress(ProtolinkError, TimeoutError):
                    async with asyncio.timeout(1):
                        await self._storage.delete(f"alive/{self._id}")

    # Webhooks

    @asynccontextmanager
    async def adding(
        self, task_id: str, config: a2a.PushConfig, caller: str, legacy: bool
    ) -> AsyncIterator[a2a.PushConfig]:
        """Store a webhook before the block, which may create the task, and deliver after it."""
        await self._check(config.url)
        config = msgspec.structs.replace(config, task_id=task_id, id=config.id or task_id)
        if not legacy and config.id == task_id and (old := await self.get(task_id, task_id)) and old.url != config.url:
            config.id = uuid.uuid4().hex  # in 1.0 a second webhook with no id does not replace the first
        name, others = _name(task_id, config.id), await self._storage.keys(f"configs/{task_id}/")
        if len(others) >= MAX_PER_TASK and f"configs/{name}" not in others:
            raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {MAX_PER_TASK} webhooks for each task.")
        await self._stop(name)
        if self._pending[caller] >= self._max_pending:
            raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {self._max_pending} pending webhooks for each caller.")
        self._pending[caller] += 1
        try:
            await self._storage.put(f"owed/{self._id}/{name}", caller.encode())
            await self._storage.put(f"configs/{name}", encode(_Webhook(config, legacy)))
            yield config
        finally:
            self._start(name, caller)
            self._release(caller)

    async def _check(self, text: str) -> None:
        try:
            url = URL(text)
            if url.scheme not in ("http", "https") or not url.raw_host or url.user or url.password:
                raise ValueError
            with suppress(OSError):  # a name that does not resolve now is checked at each delivery, like any other
                await check_host(url.raw_host, self._allow_private)
        except PrivateAddressError as error:
            raise A2AError(Reason.INVALID_PARAMS, f"The webhook is refused: {error}") from None
        except ValueError:
            raise A2AError(Reason.INVALID_PARAMS, "A webhook is an http(s) URL with no user or password.") from None

    async def get(self, task_id: str, id: str) -> a2a.PushConfig | None:
        webhook = await self._read(f"configs/{_name(task_id, id)}")
        return webhook.config if webhook else None

    async def all(self, task_id: str) -> list[a2a.PushConfig]:
        found = [await self._read(key) for key in await self._storage.keys(f"configs/{task_id}/")]
        return sorted((each.config for each in found if each), key=lambda config: config.id)

    async def delete(self, task_id: str, id: str) -> None:
        await self._storage.delete(f"configs/{(name := _name(task_id, id))}")
        await self._stop(name)
        await self._storage.delete(f"owed/{self._id}/{name}")

    async def _read(self, key: str) -> _Webhook | None:
        entry = await self._storage.get(key)
        return msgspec.json.decode(entry.value, type=_Webhook) if entry else None

    # Delivery

    def _start(self, name: str, caller: str) -> None:
        if name not in self._deliveries:
            self._deliveries[name] = task = asyncio.create_task(self._deliver(name, caller))
            self._pending[caller] += 1
            task.add_done_callback(lambda _: self._deliveries.pop(name))
            task.add_done_callback(lambda _: self._release(caller))

    def _release(self, caller: str) -> None:
        self._pending[caller] -= 1
        if not self._pending[caller]:
            del self._pending[caller]

    async def _stop(self, name: str) -> None:
        if task := self._deliveries.get(name):
            task.cancel()
            await asyncio.wait([task])

    async def _deliver(self, name: str, caller: str) -> None:
        share = self._shares.setdefault(caller, asyncio.Semaphore(POSTS_AT_ONCE))
        task_id, key = name.partition("/")[0], f"configs/{name}"
        stream = updates.follow(self._client, task_id, partial(self._client.get_task, task_id), tokens=False)
        try:
            try:
                async with aclosing(stream):
                    async for update in stream:
                        if not await self._post_until_taken(key, update, share):
                            break
            except DeletedError:
                await self._storage.delete(key)
            except NotFoundError:  # it has expired, or was never stored
                pass
            if entry := await self._storage.get(key):
                with suppress(ConflictError):  # it was deleted or replaced meanwhile
                    await self._storage.put(key, entry.value, expected=entry.revision, ttl=KEPT_AFTER_END)
            await self._storage.delete(f"owed/{self._id}/{name}")
        except ProtolinkError as error:  # it is still owed, so the next round starts it again
            get_logger().warning("a push is interrupted", task=task_id, cause=error.code)

    async def _post_until_taken(self, key: str, update: a2a.Update, share: asyncio.Semaphore) -> bool:
        pause, began = FIRST_PAUSE, time.monotonic()
        while True:
            async with share:
                if not (webhook := await self._read(key)):
                    return False
                problem = await self._post(webhook, update)
            if problem is None:
                self.delivered += 1
                return True
            self.failed += 1
            giving_up = time.monotonic() - began > GIVE_UP_AFTER
            get_logger().warning("a webhook failed", task=webhook.config.task_id, cause=problem, retry=not giving_up)
            if giving_up:
                return False
            await asyncio.sleep(pause * random.uniform(0.75, 1.25))
            pause = min(pause * 2, LONGEST_PAUSE)
            await self._raise_if_deleted(webhook.config.task_id)

    async def _raise_if_deleted(self, task_id: str) -> None:
        """An update must not leave once its task is erased. That of one which has only expired is still owed."""
        try:
            await self._client.get_task(task_id)
        except DeletedError:
            raise
        except NotFoundError:
            pass

    async def _post(self, webhook: _Webhook, update: a2a.Update) -> str | None:
        """What went wrong, in words that hold neither the URL nor a credential."""
        config, headers, body = webhook.config, {"Content-Type": "application/a2a+json"}, encode(update)
        if webhook.legacy:
            task = msgspec.to_builtins(update.task or views.describe(await self._client.get_task(config.task_id)))
            headers, body = {"Content-Type": "application/json"}, encode(legacy.downgrade_result("GetTask", task))
        if config.token:
            headers["X-A2A-Notification-Token"] = config.token
        if config.authentication:
            headers["Authorization"] = f"{config.authentication.scheme} {config.authentication.credentials}"
        try:
            async with self._session.post(config.url, data=body, headers=headers, allow_redirects=False) as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, TimeoutError, PrivateAddressError) as error:
            return type(error).__name__

    # Takeover

    async def _beat(self) -> None:
        await self._storage.put(f"alive/{self._id}", b"1", ttl=self._lease)

    async def _keep(self) -> None:
        idle: set[str] = set()
        while True:
            try:
                await self._beat()
                owed: dict[str, list[str]] = {}
                for key in await self._storage.keys("owed/"):
                    _, bridge, name = key.split("/", 2)
                    owed.setdefault(bridge, []).append(name)
                # One that is being added is idle too, but not for two rounds.
                before, idle = idle, set(owed.pop(self._id, ())) - self._deliveries.keys()
                for name in idle & before:
                    if debt := await self._storage.get(f"owed/{self._id}/{name}"):
                        self._start(name, debt.value.decode())
                for bridge, names in owed.items():
                    await self._take_over(bridge, names)
            except ProtolinkError as error:
                get_logger().warning("pushes cannot be looked after", cause=error.code)
            await asyncio.sleep(self._lease / 3)

    async def _take_over(self, bridge: str, names: list[str]) -> None:
        with suppress(ConflictError):  # it is alive, or a third bridge stands in for it
            await self._storage.put(f"alive/{bridge}", b"1", expected=0, ttl=self._lease)
            for name in names:
                if debt := await self._storage.get(f"owed/{bridge}/{name}"):
                    await self._storage.put(f"owed/{self._id}/{name}", debt.value)
                    await self._storage.delete(f"owed/{bridge}/{name}")
                    self._start(name, debt.value.decode())


def _name(task_id: str, config_id: str) -> str:
    return f"{task_id}/{hashlib.sha256(config_id.encode()).hexdigest()[:24]}"
