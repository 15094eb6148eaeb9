"""A real Redis, Postgres and PgBouncer on loopback, each with a password."""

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


def unprivileged(folder, programs):
    """Postgres and PgBouncer refuse root, and another user may not be able to enter the checkout."""
    options = {"env": {**os.environ, "LC_ALL": "C"}}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        programs = shutil.copytree(programs, folder / "programs", symlinks=True)
        for path in [folder, *folder.rglob("*")]:
            os.lchown(path, nobody.pw_uid, nobody.pw_gid)
    return programs, options


def postgres_url(port):
    return f"postgresql://tester:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"


class Postgres(Server):
    """It offers TLS, under `certificate`."""

    def __init__(self, folder):
        self.port, self.certificate = free_port(), folder / "cert"
        self.url = postgres_url(self.port)
        (folder / "password").write_text(PASSWORD)
        request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=127.0.0.1"
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
        programs, options = unprivileged(folder, fetch("postgres", "postgres"))
        initdb = "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        subprocess.run([programs / "initdb", *initdb.split()], check=True, cwd=folder, **options)
        settings = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off -c jit=off"
        tls = "-c ssl=on -c ssl_cert_file=../cert -c ssl_key_file=../key"
        command = [programs / "postgres", *settings.split(), *tls.split()]
        super().__init__(folder, command, "ready to accept connections", signal.SIGINT, **options)


class PgBouncer(Server):
    """At its least forgiving: each transaction gets another of three sessions, from which all state is wiped."""

    def __init__(self, folder, postgres):
        self.url = postgres_url(port := free_port())
        (folder / "users").write_text(f'"tester" "{PASSWORD}"\n')
        (folder / "settings").write_text(f"""
[databases]
postgres = host=127.0.0.1 port={postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_reset_query_always = 1
server_login_retry = 1
""")
        programs, options = unprivileged(folder, fetch("pgbouncer", "pgbouncer"))
        super().__init__(folder, [programs / "pgbouncer", "settings"], "process up", signal.SIGKILL, **options)
