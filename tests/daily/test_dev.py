import json
import os
import signal
import socket
import urllib.request

import psutil
import pytest

from protolink_bus import AgentClient

AGENT = """
import os
from protolink_bus import Agent, CapabilityPolicy
from words import WORD
echo = Agent("echo")
@echo.handler
async def answer(task, run):
    if task.prompt == "die":
        os._exit(7)
    if task.prompt == "wait":
        await run.ask("Go on?")
    return WORD + "!"
"""


class Dev:
    def __init__(self, shell, *args, **variables):
        ports = "--port", 0, "--dashboard-port", 0, "--bridge-port", 0
        self.process = shell.start("dev", "echo.py", *ports, "--json", *args, **variables)
        self.places = self.next()

    def next(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait() == 0


@pytest.fixture(autouse=True)
def project(tmp_path):
    (tmp_path / "drafts").mkdir()
    (tmp_path / "echo.py").write_text(AGENT)
    (tmp_path / "words.py").write_text("WORD = 'one'")


def save(path, text, times=None):
    """In one move. On a busy machine, an empty file and the whole one could pass for two saves."""
    (draft := path.parent / "drafts" / path.name).write_text(text)
    if times:
        os.utime(draft, ns=times)
    draft.rename(path)


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


async def test_a_save_goes_live_and_a_broken_one_is_survived(shell, tmp_path):
    dev, words = Dev(shell, PROTOLINK_TLS_CA="of-another-bus.pem"), tmp_path / "words.py"
    assert dev.next() == {"status": "serving", "agents": ["echo"]}
    assert '"echo"' in fetch(f"{dev.places['bridge']}/agents")
    assert "<html" in fetch(dev.places["dashboard"])
    async with AgentClient(dev.places["url"]) as client:
        waiting = await client.send_task("echo", "wait")
        before = words.stat()
        save(words, "WORD = 'two'", (before.st_atime_ns, before.st_mtime_ns))  # the old bytecode would pass as fresh
        assert dev.next()["status"] == "serving"
        assert await client.ask("echo", "hi") == "two!"

        for text, cause in ("WORD = (", "words.py, line 1: SyntaxError"), ("from more import WORD", "'more'"):
            save(words, text)
            said = dev.next()
            assert said["status"] == "failed" and cause in said["error"]
            assert await client.ask("echo", "hi") == "two!"
        save(tmp_path / "more.py", "WORD = 'three'")
        assert dev.next()["status"] == "serving"
        await client.reply(waiting.id, "yes")
        assert (await client.wait(waiting.id)).result == "three!"

        await client.submit("echo", "die")
        assert dev.next() == {"status": "down", "error": "The worker's process ended with status 7."}
    dev.stop()


async def test_a_first_version_that_is_broken_or_hangs_is_replaced(shell, tmp_path, until):
    (tmp_path / "words.py").write_text("1 / 0")
    dev = Dev(shell)
    assert dev.next()["status"] == "down"
    save(tmp_path / "words.py", "open('hanging', 'w').close()\nimport time; time.sleep(600)")
    await until((tmp_path / "hanging").exists)
    save(tmp_path / "words.py", "WORD = 'one'")
    assert dev.next()["status"] == "serving"
    family = psutil.Process(dev.process.pid).children(recursive=True)
    dev.process.kill()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(gone, family)), timeout=60)


@pytest.mark.parametrize("store", [(), ("--store", "kept")])
async def test_tasks_outlast_a_session_only_if_asked(shell, store):
    for earlier in 0, bool(store):
        dev = Dev(shell, *store)
        assert dev.next()["status"] == "serving"
        async with AgentClient(dev.places["url"]) as client:
            assert len(await client.list_tasks()) == earlier
            await client.send_task("echo", "wait")
        dev.stop()


def test_a_wrong_file_or_a_taken_port_is_told(shell):
    assert "No file nope.py" in shell("dev", "nope.py", "--port", 0, status=2).stderr
    ports = "--port", 0, "--dashboard-port", 0, "--bridge-port", 0
    assert "no file or module 'ecko'" in shell("dev", "ecko", *ports, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in shell("dev", "echo.py", "--port", taken.getsockname()[1], status=2).stderr
