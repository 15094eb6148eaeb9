"""A real nats-server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections import deque
from pathlib import Path

BINARY = (
    os.environ.get("NATS_SERVER_BIN")
    or shutil.which("nats-server")
    or str(Path(__file__).parents[1] / ".tools/nats-newest/nats-server")
)


_given = deque(maxlen=100)


def free_port():
    """The system may give the same port twice in a row, if nobody listens on it yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _given:
            _given.append(port)
            return port


class NatsServer:
    def __init__(self, folder, config="", jetstream=True):
        self.folder, self.port = Path(folder), free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "nats.conf").write_text(config or "\n")
        self._command = [BINARY, "-a", "127.0.0.1", "-p", str(self.port), "-c", str(self.folder / "nats.conf")]
        self._command += ["-js", "-sd", str(self.folder)] if jetstream else []

    def start(self):
        with open(self.folder / "nats.log", "a") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise RuntimeError(f"nats-server did not start: {(self.folder / 'nats.log').read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reload(self, config):
        """Returns once the server has taken the configuration in."""
        log = self.folder / "nats.log"
        reloads = log.read_text().count("Reloaded server configuration")
        (self.folder / "nats.conf").write_text(config)
        self.process.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 30
        while log.read_text().count("Reloaded server configuration") == reloads:
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)

    def restart(self):
        self.kill()
        self.start()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
