import uuid
from pathlib import Path

import pytest

from tests.cli.shell import Shell


@pytest.fixture
def shell(tmp_path):
    """The command, with no bus but those that a test starts."""
    with Shell(tmp_path, NATS_URL="nats://127.0.0.1:1") as shell:
        yield shell


@pytest.fixture
def empty(tmp_path, nats):
    """The command, on an empty mesh."""
    with Shell(tmp_path, NATS_URL=nats["url"], PROTOLINK_NAMESPACE=nats["namespace"]) as shell:
        yield shell


@pytest.fixture(scope="module")
def office(tmp_path_factory, shared_server):
    """The command, on a mesh where the agents of office.py are served."""
    folder, namespace = tmp_path_factory.mktemp("office"), uuid.uuid4().hex
    with Shell(folder, NATS_URL=shared_server.url, PROTOLINK_NAMESPACE=namespace) as shell:
        shell.ready = shell.start("serve", Path(__file__).with_name("office.py")).stdout.readline()
        assert shell.ready.startswith("Serving")
        yield shell
