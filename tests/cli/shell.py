"""Running the command as a user does: in a process of its own, with pipes or with a terminal."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pexpect

from tests.nats_server import BINARY

_NOT_INHERITED = ("PROTOLINK_", "NATS_", "LLM_PROVIDER", "PLANNER_LLM", "ORCHESTRATOR_LLM", "FORCE_COLOR", "NO_COLOR")


class Shell(ExitStack):
    def __init__(self, folder, program=("-m", "protolink_cli"), **variables):
        super().__init__()
        self.folder, self.command = folder, [sys.executable, *map(str, program)]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env |= {"NATS_SERVER_BIN": BINARY, "TERM": "xterm", "XDG_DATA_HOME": str(folder), **variables}

    def start(self, *args, stdin=subprocess.DEVNULL, **variables):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command, env = [*self.command, *map(str, args)], self.env | variables
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, env=env, text=True, **pipes))
        self.callback(process.kill)
        return process

    def __call__(self, *args, status=0, stdin=b"", **variables):
        command, env = [*self.command, *map(str, args)], self.env | variables
        done = subprocess.run(command, cwd=self.folder, env=env, input=stdin, capture_output=True, timeout=90)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def terminal(self, *args, **variables):
        program, *rest = *self.command, *map(str, args)
        options = {"cwd": self.folder, "env": self.env | variables, "dimensions": (50, 160), "timeout": 60}
        terminal = pexpect.spawn(program, rest, encoding="utf-8", **options)
        self.callback(terminal.close, force=True)
        return terminal


def finish(terminal):
    """The exit status, and what was shown since the last match."""
    terminal.expect(pexpect.EOF)
    terminal.wait()
    return terminal.exitstatus, terminal.before
