"""A pytest plugin: the `local_model` fixture, for tests marked `real_model`."""

import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pytest_collection_modifyitems(items):
    for item in items:
        if "local_model" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))  # The first one waits for the downloads.


@pytest.fixture(scope="session")
def local_model(tmp_path_factory):
    """The URL of a server with the model "smollm2". It speaks the Ollama, OpenAI and Anthropic APIs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("local-llm") / "log"
    command = [ROOT / "scripts/local-llm", ROOT / ".tools/local-llm", str(port)]
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as server:
        try:
            ready = next((line for line in server.stdout if line.startswith("ready ")), None)
            if ready is None:
                pytest.fail(f"The local model did not start:\n{log.read_text()[-2000:]}", pytrace=False)
            yield ready.split()[1]
        finally:
            server.terminate()
