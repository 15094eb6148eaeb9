"""Each way to reach a server: a worker process and a client do a task, and one without the secret is turned away."""

import asyncio
import base64
import hashlib
import json
import os
import socket
import struct
import subprocess
import time

import nkeys
import pytest

from protolink_bus import Agent, AgentClient, Task
from protolink_bus.errors import BusUnavailableError, UsageError
from tests.nats_server import NatsServer, free_port
from tests.processes import Workers


def doubler():
    agent = Agent("doubler")

    @agent.tool
    def double(n: int) -> int:
        return 2 * n

    return agent


@pytest.fixture
def assert_works(tmp_path):
    async def assert_works(**settings):
        with Workers(tmp_path / "workers", **settings) as workers:
            await workers.start(doubler)
            async with AgentClient(**settings) as client:
                assert await client.ask("doubler", Task.create_tool_call("double", {"n": 21})) == 42

    return assert_works


async def refusal(**settings):
    with pytest.raises(BusUnavailableError) as caught:
        async with AgentClient(**settings):
            pass
    return str(caught.value)


async def test_a_list_of_urls_may_hold_dead_ones(server, assert_works):
    await assert_works(url=f"nats://127.0.0.1:{free_port()}, {server.url},nats://127.0.0.1:{free_port()}")


async def test_a_token(tmp_path, assert_works):
    with NatsServer(tmp_path / "nats", "authorization { token: sesame }") as server:
        await assert_works(url=server.url, token="sesame")
        await assert_works(url=server.url.replace("//", "//sesame@"))
        message = await refusal(url=server.url, token="barley")
        assert "Authorization Violation" in message and "barley" not in message


async def test_a_user_and_a_password(tmp_path, assert_works):
    with NatsServer(tmp_path / "nats", "authorization { user: ann, password: sesame }") as server:
        await assert_works(url=server.url, user="ann", password="sesame")
        await assert_works(url=server.url.replace("//", "//ann:sesame@"))
        message = await refusal(url=server.url.replace("//", "//ann:barley@"))
        assert "Authorization Violation" in message and "barley" not in message


async def test_a_servers_reason_outlives_later_resets_and_dead_neighbours():
    attempts = []

    async def turn_away(reader, writer):
        attempts.append(writer)
        writer.write(b'INFO {"auth_required":true}\r\n')
        await reader.readuntil(b"PING\r\n")
        if len(attempts) == 1:
            writer.write(b"-ERR 'Authorization Violation'\r\n")
        else:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.close()

    async with await asyncio.start_server(turn_away, "127.0.0.1", 0) as server:
        ports = server.sockets[0].getsockname()[1], free_port()
        message = await refusal(url=",".join(f"nats://127.0.0.1:{port}" for port in ports), token="barley")
    assert len(attempts) > 1
    assert "Authorization Violation" in message and "Start one" not in message


class Identity:
    """An operator, an account or a user of NATS's decentralised authentication."""

    def __init__(self, prefix):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix)
        self.keys = nkeys.from_seed(bytearray(self.seed))
        self.public = self.keys.public_key.decode()

    def issue(self, subject, **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {"iat": int(time.time()), "iss": self.public, "sub": subject.public, "nats": {"version": 2, **claims}}
        body["jti"] = hashlib.sha256(repr(body).encode()).hexdigest()
        text = b".".join(encoded(json.dumps(each).encode()) for each in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
        return (text + b"." + encoded(self.keys.sign(text))).decode()


def write_creds(path, account):
    user = Identity(nkeys.PREFIX_BYTE_USER)
    jwt = account.issue(user, type="user", subs=-1, data=-1, payload=-1)
    blocks = {"NATS USER JWT": jwt, "USER NKEY SEED": user.seed.decode()}
    path.write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items())
    )
    return str(path)


async def test_a_creds_file(tmp_path, assert_works):
    operator = Identity(nkeys.PREFIX_BYTE_OPERATOR)
    system, account, stranger = (Identity(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(3))
    limits = dict.fromkeys(
        ["subs", "data", "payload", "conn", "mem_storage", "disk_storage", "streams", "consumer"], -1
    )
    config = f"""
        operator: "{operator.issue(operator, type="operator")}"
        system_account: {system.public}
        resolver: MEMORY
        resolver_preload: {{
            {system.public}: "{operator.issue(system, type="account")}"
            {account.public}: "{operator.issue(account, type="account", limits=limits)}"
        }}
    """
    with NatsServer(tmp_path / "nats", config) as server:
        await assert_works(url=server.url, credentials=write_creds(tmp_path / "ann.creds", account))
        foreign = write_creds(tmp_path / "bob.creds", stranger)
        assert "Authorization Violation" in await refusal(url=server.url, credentials=foreign)
        with pytest.raises(UsageError, match=r"missing\.creds"):
            await refusal(url=server.url, credentials=tmp_path / "missing.creds")


async def test_tls_with_a_client_certificate(tmp_path, assert_works):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    config = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    with NatsServer(tmp_path / "nats", config) as server:
        url = server.url.replace("nats:", "tls:")
        await assert_works(url=url, tls_ca=cert, tls_cert=cert, tls_key=key)
        untrusted, anonymous = await asyncio.gather(refusal(url=url), refusal(url=url, tls_ca=cert))
        assert "certificate verify failed" in untrusted and "Cannot connect" in anonymous


async def test_asking_for_tls_never_falls_back_to_plain_text(server):
    assert "secure connection not available" in await refusal(url=server.url.replace("nats:", "tls:"), token="sesame")
