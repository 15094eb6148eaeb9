"""Three servers, some workers and bridges, each behind a proxy of its own; and what can be done to them."""

import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import nats

from protolink_bus import AgentClient
from protolink_bus.mesh.room import MARGIN
from tests.chaos import agents
from tests.chaos.proxy import Proxy
from tests.nats_server import free_port
from tests.operations.cluster import Cluster
from tests.processes import Workers

LEASE = 2
WORKERS, BRIDGES, CLIENTS = 3, 2, 2
FAULTS = (
    *("kill_worker", "freeze_worker", "stop_worker", "kill_bridge", "kill_server", "cut", "silence"),
    *("delete_consumers", "reload_credentials", "fill_store"),
)
PLENTY, LITTLE = 2000 * 2**20, 60 * 2**20
"""The account's free bytes, for all three copies."""


@dataclass
class Party:
    name: str
    proxy: Proxy | None = None
    process: Any = None
    port: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by a fault, until it is mended."""
    thawed: asyncio.Event | None = None
    password: str = "the-right-one"
    """What the servers expect."""

    @property
    def url(self):
        return self.proxy.url.replace("//", f"//{self.name}:the-right-one@")


class Stage(AsyncExitStack):
    def __init__(self, folder, prepare):
        super().__init__()
        self.folder, self.prepare = folder, prepare
        self.problems = []
        self.flood = None
        """Submits until it is refused, and waits for all that was accepted."""
        self._unmanned_until, self._limit = 0, PLENTY
        self._configuring = asyncio.Lock()

    def may_be_unmanned(self):
        """Whether a fault has hit every worker at once, now or so lately that a reader may have seen none up."""
        if all(each.lock.locked() for each in self.workers):
            self._unmanned_until = time.monotonic() + LEASE
        return time.monotonic() < self._unmanned_until

    async def open(self):
        self.cluster, self.servers, self.store = Cluster(self.folder), Party("servers"), Party("store")
        self.workers = [await self._party(f"worker{n}") for n in range(WORKERS)]
        self.bridges = [await self._party(f"bridge{n}") for n in range(BRIDGES)]
        self.callers = [await self._party(f"client{n}") for n in range(CLIENTS)]
        self._configs = {}
        for server in self.cluster.servers.values():
            config = server.folder / "nats.conf"  # clients must not learn the way round their proxies
            self._configs[server] = config.read_text().replace("cluster {", "cluster { no_advertise: true,")
            config.write_text(self._config(server))
            self.enter_context(server)
        await asyncio.to_thread(self.cluster.wait_until_whole)
        self.pool = self.enter_context(Workers(self.folder / "workers", lease=LEASE, linger=0.5))
        self.clients = [await self.enter_async_context(AgentClient(each.url)) for each in self.callers]
        for party in self.workers:
            await self._start_worker(party)
        for party in self.bridges:
            party.port = free_port()
            self.push_async_callback(self._end_bridge, party)
        await asyncio.gather(*map(self._start_bridge, self.bridges))

    async def _party(self, name):
        return Party(name, await self.enter_async_context(Proxy([each.port for each in self.cluster.servers.values()])))

    def _config(self, server):
        parties = [*self.workers, *self.bridges, *self.callers, Party("admin")]
        users = [{"user": each.name, "password": each.password} for each in parties]
        account = {"users": users, "jetstream": {"max_file": self._limit}}
        return f"{self._configs[server]}\nno_auth_user: admin\naccounts {json.dumps({'mesh': account})}"

    async def _reload(self):
        async with self._configuring:
            for server in self.cluster.servers.values():
                if server.process.poll() is None:
                    await asyncio.to_thread(server.reload, self._config(server))
                else:
                    (server.folder / "nats.conf").write_text(self._config(server))

    async def _as_admin(self, work):
        async with asyncio.timeout(120):
            while True:
                with suppress(nats.errors.Error, OSError):  # during an election
                    async with await nats.connect(self.cluster.url.split(","), error_cb=_ignore) as link:
                        return await work(link.jetstream())
                await asyncio.sleep(0.2)

    async def _start_worker(self, party):
        party.process = await self.pool.start(agents.build, self.prepare, url=party.url)

    async def _start_bridge(self, party):
        command = ["-m", "protolink_cli", "bridge", "--port", str(party.port), "--url", party.url]
        with open(self.folder / "bridges.log", "a") as log:
            party.process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=-1, stderr=log)
        assert await party.process.stdout.readline(), "the bridge did not start"

    async def _end_bridge(self, party):
        if party.process:
            with suppress(ProcessLookupError):
                party.process.kill()
            await party.process.wait()

    def notice_deaths(self, *parties):
        for party in parties:
            if (code := party.process.exit_code if party in self.workers else party.process.returncode) is not None:
                self.problems.append(f"{party.name} ended by itself, with status {code}")

    async def thaws(self):
        """Until the workers that are frozen now have thawed, and have made the calls that they had begun."""
        await asyncio.gather(*(each.thawed.wait() for each in self.workers if each.thawed))

    def target(self, fault, random):
        if fault == "kill_server":
            return self.servers
        if fault in ("delete_consumers", "fill_store"):
            return self.store
        everybody = [*self.workers, *self.workers, *self.bridges, *self.callers]
        return random.choice({"worker": self.workers, "bridge": self.bridges}.get(fault.split("_")[-1], everybody))

    # Each fault returns once it is mended.

    async def kill_worker(self, party, random):
        self.notice_deaths(party)
        party.process.kill()
        await asyncio.sleep(random.uniform(0, LEASE))
        await self._start_worker(party)

    async def freeze_worker(self, party, random):
        party.thawed = asyncio.Event()
        party.process.freeze()
        await asyncio.sleep(random.uniform(LEASE, 4 * LEASE))
        party.process.thaw()
        await asyncio.sleep(1)
        party.thawed.set()

    async def stop_worker(self, party, random):
        self.notice_deaths(party)
        party.process.terminate()
        try:
            if code := await asyncio.wait_for(party.process.exited(), 60):
                self.problems.append(f"{party.name} took SIGTERM with status {code}")
        except TimeoutError:
            self.problems.append(f"{party.name} did not stop on SIGTERM")
            party.process.kill()
        await self._start_worker(party)

    async def kill_bridge(self, party, random):
        self.notice_deaths(party)
        await self._end_bridge(party)
        await self._start_bridge(party)

    async def kill_server(self, party, random):
        name = await _patiently(self.cluster.leader, random.choice(["journal", "queue", "cluster"]))
        server = self.cluster.servers[name]
        async with self._configuring:
            server.kill()
        await asyncio.sleep(random.uniform(0, 6))
        async with self._configuring:
            await asyncio.to_thread(server.start)
        await _patiently(self._caught_up, name)

    async def cut(self, party, random):
        party.proxy.cut()

    async def silence(self, party, random):
        """Losing only what comes down leaves a writer unsure of what was stored."""
        party.proxy.losing = random.choice([("down",), ("up",), ("up", "down")])
        await asyncio.sleep(random.uniform(0.2, 3 * LEASE))
        party.proxy.cut()

    async def delete_consumers(self, party, random):
        async def delete(jetstream):
            consumers = await jetstream.consumers_info("PROTOLINK_TASKS")
            for each in random.sample(consumers, random.randint(0, len(consumers))) or consumers:
                await jetstream.delete_consumer("PROTOLINK_TASKS", each.name)

        await self._as_admin(delete)

    async def reload_credentials(self, party, random):
        right, party.password = party.password, "another-one"
        await self._reload()
        await asyncio.sleep(random.uniform(0.2, 3 * LEASE))
        party.password = right
        await self._reload()

    async def fill_store(self, party, random):
        """The room comes back only after all that the flood got in has finished."""
        used = (await self._as_admin(lambda jetstream: jetstream.account_info())).storage
        self._limit = int((used + LITTLE) / (1 - MARGIN))
        await self._reload()
        try:
            await self.flood(random)
        finally:
            self._limit += PLENTY
            await self._reload()

    def _caught_up(self, name):
        """The promises cover the loss of one server, so the last must be back before the next goes."""
        self.cluster.report(name, "healthz")  # answers 503 until each of its streams and consumers is current
        return self.cluster.wait_until_whole()


async def _patiently(ask, *arguments):
    """Ask the servers' monitors until they have an answer, which they lack during an election."""
    async with asyncio.timeout(120):
        while True:
            with suppress(OSError, LookupError):
                return await asyncio.to_thread(ask, *arguments)
            await asyncio.sleep(0.2)


async def _ignore(error):
    pass
