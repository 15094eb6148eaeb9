"""The daily loop: from a save to its answer under `dev`, and one test on the in-memory fixture.

usage: python -m benchmarks.daily [--rounds N]

A save is live when a task first gets the new code's answer. Beside it stands a restart of `serve` by hand, in the same
run. A test's time is pytest's own figure for its set-up, call and tear-down.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from benchmarks import harness
from protolink_bus import AgentClient

AGENT = """
from protolink_bus import Agent, MockLLM

desk = Agent("desk", llm=MockLLM([{{"type": "tool_call", "tool": "add", "args": {{"a": 1, "b": 2}}}}, "edit {}"]))

@desk.tool
def add(a: int, b: int) -> int:
    return a + b
"""
TEST = """
import pytest
from desk import desk

@pytest.mark.parametrize("round", range(200))
async def test_desk(mesh, round):
    await mesh.serve(desk)
    assert (await mesh.client.ask("desk", "Add them.")).startswith("edit")
"""


async def saves(file, rounds):
    ports = "--port", "0", "--dashboard-port", "0", "--bridge-port", "0"
    command = [sys.executable, "-m", "protolink_cli", "dev", file, *ports, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment, times = os.environ | {"NATS_SERVER_BIN": harness.BINARY}, []
    with subprocess.Popen(command, env=environment, **pipes) as dev:
        try:
            url = json.loads(dev.stdout.readline())["url"]
            dev.stdout.readline()
            async with AgentClient(url) as client:
                for edit in range(1, rounds + 1):
                    await asyncio.sleep(2)  # a quick typist
                    began = time.perf_counter()
                    file.write_text(AGENT.format(edit))
                    while await client.ask("desk", "Add them.") != f"edit {edit}":
                        await asyncio.sleep(0.01)
                    times.append(time.perf_counter() - began)
        finally:
            dev.terminate()
    return times


def restarts(file, rounds):
    times = []
    with harness.server() as server:
        for _ in range(rounds):
            began = time.perf_counter()
            with harness.process("-m", "protolink_cli", "serve", str(file), NATS_URL=server.url):
                times.append(time.perf_counter() - began)
    return times


def tests(folder):
    (folder / "test_desk.py").write_text(TEST)
    subprocess.run(
        [sys.executable, "-m", "pytest", "--junitxml=times.xml"], cwd=folder, check=True, capture_output=True
    )
    return [float(each.get("time")) for each in ElementTree.parse(folder / "times.xml").iter("testcase")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "desk.py")).write_text(AGENT.format(0))
        rows = {
            "From a save to its answer, under `dev`": asyncio.run(saves(file, rounds)),
            "Starting `serve` anew": restarts(file, rounds),
            "A test with two model calls and a tool, on `mesh`": tests(file.parent),
        }
    print("| What | Median | Slowest |\n|---|---|---|")
    for name, times in rows.items():
        print(f"| {name} | {median(times) * 1000:.0f} ms | {max(times) * 1000:.0f} ms |")


if __name__ == "__main__":
    main()
