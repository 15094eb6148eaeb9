"""`mypy --strict` on a user's programs, against the installed wheel and nothing of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from protolink_bus import AgentClient
from tests.docs.wheel import install_wheel


def every_method():
    """A program that uses each of `AgentClient`'s public names on a `BlockingClient`."""
    names = [name for name in dir(AgentClient()) if not name.startswith("_")]
    lines = ["from protolink_bus import BlockingClient", "client = BlockingClient()"]
    return "\n".join([*lines, *(f"client.{name}  # it has a line in client/blocking_types.py" for name in names)])


@pytest.mark.timeout(600)
def test_mypy_refuses_the_mistakes_and_accepts_what_runs(tmp_path):
    python = install_wheel(tmp_path / "venv", "testing") / "python"
    programs = [shutil.copy(Path(__file__).with_name(name), tmp_path) for name in ("mistakes.py", "accepted.py")]
    (tmp_path / "blocking.py").write_text(every_method())
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, *programs, "blocking.py"]
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert (errors, done.returncode) == ([], 0), "\n".join([*errors, done.stderr])
