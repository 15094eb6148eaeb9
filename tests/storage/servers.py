"""A real Redis and a real Postgres on loopback, each with a password."""

import os
import pwd
import shutil
import signal
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

from tests.nats_server import free_port

ROOT = Path(__file__).parents[2]
PASSWORD = "s3cret/p@ss"


def fetch(script, name):
    folder = ROOT / ".tools" / name
    subprocess.run([ROOT / "scripts" / script, folder], check=True)
    return folder


class Server:
    def __init__(self, folder, command, ready, stop_signal, **options):
        self.log = folder / "log"
        self.command, self.ready, self.stop_signal = command, ready, stop_signal
        self.options = {"cwd": folder, **options}

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)
        deadline = time.monotonic() + 60
        while self.ready not in self.log.read_text().lower():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{self.command[0]} did not start:\n{self.log.read_text()}")
            time.sleep(0.02)

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()


class Redis(Server):
    def __init__(self, folder):
        port = free_port()
        self.url = f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/1"
        settings = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
        program = fetch("redis-server", "redis") / "redis-server"
        super().__init__(folder, [program, *settings], "ready to accept connections", signal.SIGKILL)


class Postgres(Server):
    def __init__(self, folder):
        port = free_port()
        self.url = f"postgresql://tester:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
        programs = fetch("postgres", "postgres")
        options = {"env": {**os.environ, "LC_ALL": "C"}}
        if os.geteuid() == 0:  # Postgres refuses root, and another user may not be able to enter the checkout
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            programs = shutil.copytree(programs, folder / "programs", symlinks=True)
        (folder / "password").write_text(PASSWORD)
        if "user" in options:
            for path in [folder, *folder.rglob("*")]:
                os.lchown(path, options["user"], options["group"])
        initdb = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        subprocess.run([programs / "initdb", *initdb.split()], check=True, cwd=folder, **options)
        settings = f"-D data -h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off -c jit=off"
        command = [programs / "postgres", *settings.split()]
        super().__init__(folder, command, "ready to accept connections", signal.SIGINT, **options)
