import asyncio
import sys

import psutil
import pytest

from protolink_bus.errors import ConflictError
from protolink_studio.server import ProjectProcess
from tests.studio.conftest import until

# Prints its own pid and its child's.
FAMILY = """
import os, signal, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
print(os.getpid(), child.pid)
signal.pause()
"""


@pytest.fixture
async def process():
    process = ProjectProcess(grace=1)
    yield process
    await process.stop()


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def finish(process, source, **options):
    await process.start(source, "script.py", **options)
    await process.wait()
    return process.status()


async def test_output_and_exit_status(process):
    assert process.status()["state"] == "idle"
    first = await finish(process, "import os; print(__name__, os.environ['A'], end='')", environment={"A": "é"})
    assert (first["state"], first["exit_code"], first["logs"]) == ("finished", 0, ["__main__ é"])
    second = await finish(process, "print('one'); input()")
    assert (second["state"], second["exit_code"], second["logs"][0]) == ("failed", 1, "one")
    assert second["logs"][-1].startswith("EOFError")
    assert process.status(first["cursor"])["logs"] == second["logs"]
    assert process.status(second["cursor"] - 1)["logs"] == second["logs"][-1:]
    assert process.status(second["cursor"])["logs"] == []


async def test_logs_are_bounded_and_hide_secrets(process):
    source = "for i in range(20_000): print(i)\nprint('x' * 1995 + 'hush-hush' + 'y' * 5_000_000)\nprint('a hush-hush')"
    status = await finish(process, source, secrets=["hush-hush"])
    assert (len(status["logs"]), status["cursor"]) == (2000, 20_002)
    assert status["logs"][-3:] == ["19999", "x" * 1995 + "*****…", "a *********"]


async def test_one_at_a_time_and_stop_ends_its_children(process):
    starts = await asyncio.gather(*(process.start(FAMILY, "a.py") for _ in range(2)), return_exceptions=True)
    assert isinstance(starts[1], ConflictError)
    await until(lambda: process.status()["logs"])
    with pytest.raises(ConflictError):
        await process.stop("an older run")
    assert process.state == "running"
    await process.stop(starts[0])
    assert process.state == "stopped"
    await until(lambda: all(map(gone, process.status()["logs"][0].split())))


async def test_a_script_that_ignores_the_request_is_killed(process):
    await process.start("import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint(1)\ntime.sleep(100)", "a.py")
    await until(lambda: process.status()["logs"])
    await process.stop()
    assert (process.state, process.status()["exit_code"]) == ("stopped", -9)


async def test_it_ends_even_when_the_server_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = f"""
import asyncio
from protolink_studio.server import ProjectProcess
async def main():
    process = ProjectProcess()
    await process.start({FAMILY!r}, "a.py")
    while not process.status()["logs"]:
        await asyncio.sleep(0.02)
    print(process.status()["logs"][0], flush=True)
    await process.wait()
asyncio.run(main())
"""
    server = await asyncio.create_subprocess_exec(sys.executable, "-c", source, stdout=asyncio.subprocess.PIPE)
    pids = (await server.stdout.readline()).split()
    assert [gone(pid) for pid in pids] == [False, False]
    server.kill()
    await server.wait()
    await until(lambda: all(map(gone, pids)))
