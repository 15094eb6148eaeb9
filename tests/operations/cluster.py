"""Three real servers as one JetStream cluster."""

import json
import re
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from tests.nats_server import BINARY, NatsServer, free_port

VERSION = tuple(map(int, re.findall(r"\d+", subprocess.check_output([BINARY, "-v"], text=True))[:3]))


class Cluster:
    def __init__(self, folder, config=""):
        ports = {name: (free_port(), free_port()) for name in "abc"}
        routes = ", ".join(f"nats://127.0.0.1:{route}" for route, _ in ports.values())
        self._monitors = {name: monitor for name, (_, monitor) in ports.items()}
        self.servers = {
            name: NatsServer(
                folder / name,
                f"server_name: {name}\nhttp: 127.0.0.1:{monitor}\n"
                f"cluster {{ name: mesh, listen: 127.0.0.1:{route}, routes: [{routes}] }}\n{config}",
            )
            for name, (route, monitor) in ports.items()
        }
        self.url = ",".join(server.url for server in self.servers.values())

    def report(self, name, page):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._monitors[name]}/{page}", timeout=10) as response:
            return json.load(response)

    def streams_on(self, name):
        accounts = self.report(name, "jsz?consumers=true&config=true").get("account_details", [])
        return {stream["name"]: stream for account in accounts for stream in account.get("stream_detail", [])}

    def leader(self, of):
        """The name of the server that leads the journal, the first agent's queue, or the cluster."""
        streams = self.streams_on("a")
        return {
            "journal": streams["PROTOLINK_JOURNAL"]["cluster"],
            "queue": streams["PROTOLINK_TASKS"]["consumer_detail"][0]["cluster"],
            "cluster": self.report("a", "jsz")["meta_cluster"],
        }[of]["leader"]

    def wait_until_whole(self):
        """Until the cluster has a leader, which sees both other servers up to date."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(OSError):
                for name in self.servers:
                    meta = self.report(name, "jsz").get("meta_cluster", {})
                    if sum(each["current"] for each in meta.get("replicas", [])) == 2 and meta["leader"] == name:
                        return
            time.sleep(0.05)
        raise TimeoutError("The cluster did not form.")


@contextmanager
def running(folder):
    cluster = Cluster(folder)
    with ExitStack() as stack:
        for server in cluster.servers.values():
            stack.enter_context(server)
        cluster.wait_until_whole()
        yield cluster
