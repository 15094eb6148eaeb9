"""The tutorial, done as its reader does it. Only the ports differ, and the `sh` block, which installs."""

import os
import re
import shutil
from contextlib import ExitStack

import pexpect
import pytest

from tests.docs.wheel import ROOT, install_wheel
from tests.nats_server import BINARY, free_port

INSTRUCTION = re.compile(
    r"as `(?P<file>\S+)`:\n\n```python\n(?P<code>.*?)^```"
    r"|change `(?P<changed>\S+)`[^`]*```diff\n-(?P<old>.*?)\n\+(?P<new>.*?)\n```"
    r"|Stop `(?P<stop>[^`]+)` with Ctrl-C"
    r"|```console\n(?P<session>.*?)^```",
    re.DOTALL | re.MULTILINE,
)


class Reader(ExitStack):
    def __init__(self, folder, scripts):
        super().__init__()
        self.folder, self.running, self.exports = folder, {}, ""
        self.env = {"PATH": f"{scripts}:{os.environ['PATH']}", "HOME": str(folder), "TERM": "dumb", "LANG": "C.UTF-8"}
        self.env["NATS_SERVER_BIN"] = os.path.abspath(shutil.which(BINARY))

    def type(self, command, *shown):
        if command.startswith("export "):
            self.exports += f"{command}\n"
            return
        stays = re.match("protolink-bus (dev|serve|server) |python app.py", command)
        options = {"cwd": self.folder, "env": self.env, "encoding": "utf-8", "timeout": 90, "dimensions": (50, 200)}
        terminal = pexpect.spawn("sh", ["-c", f"{self.exports}{'exec ' * bool(stays)}{command}"], **options)
        self.callback(terminal.close, force=True)
        for line in shown:
            terminal.expect("[^\n]*".join(map(re.escape, line.split("…"))))
        if stays:
            self.running[command] = terminal
        else:
            self.finish(terminal, 3 if "--no-input" in command else 0)

    def finish(self, terminal, status):
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == status, terminal.before

    def change(self, file, old, new):
        text = (self.folder / file).read_text()
        assert text.count(old) == 1
        (self.folder / file).write_text(text.replace(old, new))
        (dev,) = self.running.values()
        dev.expect("Serving")

    def stop(self, words):
        (command,) = (each for each in self.running if words in each)
        self.running[command].sendintr()
        self.finish(self.running.pop(command), 0)


def follow_tutorial(folder, scripts):
    text = (ROOT / "docs/tutorial.md").read_text()
    for port in "4300", "8301", "8302", "8303":
        text = re.sub(rf"\b{port}\b", str(free_port()), text)
    instructions = list(INSTRUCTION.finditer(text))
    assert sum(not each["stop"] for each in instructions) == len(re.findall("^```(?!sh)\\w", text, re.MULTILINE))
    with Reader(folder, scripts) as reader:
        for each in instructions:
            if each["file"]:
                (folder / each["file"]).write_text(each["code"])
            elif each["changed"]:
                reader.change(each["changed"], each["old"], each["new"])
            elif each["stop"]:
                reader.stop(each["stop"])
            else:
                for command in re.split(r"^\$ ", each["session"], flags=re.MULTILINE)[1:]:
                    reader.type(*command.splitlines())
        reader.type("python -c 'import protolink_bus; print(protolink_bus.__file__)'", str(scripts.parent))


@pytest.mark.timeout(300)
def test_the_tutorial_runs_word_for_word_on_the_wheel(tmp_path):
    follow_tutorial(tmp_path, install_wheel(tmp_path / ".venv", "testing"))
    assert (tmp_path / "refunds.txt").read_text() == "8: 25\n7: 40\n"
