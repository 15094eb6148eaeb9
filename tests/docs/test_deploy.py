"""What the container example runs, as plain processes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from protolink_bus import Settings
from tests.cli.shell import Shell
from tests.nats_server import BINARY, NatsServer, free_port

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_configuration_the_command_and_the_health_check_work(tmp_path):
    if b"v2.9." in subprocess.check_output([BINARY, "--version"]):
        pytest.skip("The example needs nats-server 2.10.")
    monitor = str(free_port())
    config = (DEPLOY / "nats.conf").read_text().replace("8222", monitor).replace('store_dir: "/data",', "")
    image = (DEPLOY / "Dockerfile").read_text().replace("8081", str(free_port())).replace("0.0.0.0", "127.0.0.1")
    check, command = (json.loads(each)[1:] for each in re.findall(r"CMD (\[.*)", image))
    with NatsServer(tmp_path, config) as server, Shell(DEPLOY, NATS_URL=server.url) as shell:
        assert subprocess.run([sys.executable, *check], capture_output=True).returncode == 1
        assert shell.start(*command).stdout.readline().startswith("Serving greeter")
        subprocess.run([sys.executable, *check], check=True)
        assert shell("task", "submit", "greeter", "Ada").stdout == "Hello, Ada.\n"
        findings = shell.json("doctor", "--monitor-url", f"http://127.0.0.1:{monitor}")
    assert {each["status"] for each in findings} == {"ok"}
    agents = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["agents"]
    assert float(agents["stop_grace_period"].removesuffix("s")) > Settings().drain_timeout + 2
