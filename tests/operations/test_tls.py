import shutil
import subprocess

import pytest

from protolink_bus import AgentClient, Worker
from protolink_bus.errors import BusUnavailableError
from tests.contract.mixed import clerk, echo
from tests.nats_server import NatsServer

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")


def certificate(folder, name):
    """A self-signed one, which is its own authority."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


async def test_both_ends_are_verified(tmp_path):
    (cert, key), (own_cert, own_key) = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    config = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{own_cert}", verify: true, timeout: 10 }}'
    with NatsServer(tmp_path, config) as server:
        settings = {"url": f"tls://127.0.0.1:{server.port}", "tls_ca": cert, "tls_cert": own_cert, "tls_key": own_key}
        async with Worker(clerk(), **settings), AgentClient(**settings) as client:
            assert await client.ask("clerk", echo("hi")) == "hi"
        with pytest.raises(BusUnavailableError, match="certificate verify failed"):
            await AgentClient(**settings | {"tls_ca": own_cert}).__aenter__()
        with pytest.raises(BusUnavailableError):
            await AgentClient(settings["url"], tls_ca=cert).__aenter__()


@pytest.mark.parametrize("scheme", ["tls", "nats"])
async def test_a_client_that_asks_for_tls_never_goes_on_without(server, tmp_path, scheme):
    options = {} if scheme == "tls" else {"tls_ca": certificate(tmp_path, "server")[0]}
    with pytest.raises(BusUnavailableError, match="secure connection not available"):
        await AgentClient(f"{scheme}://127.0.0.1:{server.port}", **options).__aenter__()
