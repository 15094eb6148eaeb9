import asyncio
import json
import logging

import pytest

from protolink_bus import Agent, Task
from protolink_bus.errors import UsageError
from protolink_bus.telemetry import Log, get_logger
from tests.telemetry.crew import crew


def lines(log):
    return [json.loads(line) for line in log.path.read_text().splitlines()]


def talker(name):
    def talk(word: str) -> None:
        logging.getLogger("shop").info("said %s", word)
        get_logger().info("counted", letters=len(word))

    return Agent(name, tools=[talk])


async def test_a_tools_lines_carry_its_tasks_id(serve, client, tmp_path):
    log = Log(tmp_path / "a.log", format="json", agents=["a"])
    worker = await serve(talker("a"), talker("b"), sinks=[log])
    calls = [("a", "one"), ("a", "three"), ("b", "other")]
    one, three, _ = await asyncio.gather(
        *(client.send_task(agent, Task.create_tool_call("talk", {"word": word})) for agent, word in calls)
    )
    await worker.stop()
    written = lines(log)
    assert {line["event"]: line["task"] for line in written if line.get("logger") == "shop"} == {
        "said one": one.id,
        "said three": three.id,
    }
    assert {line["letters"]: line["task"] for line in written if "letters" in line} == {3: one.id, 5: three.id}
    assert [line["state"] for line in written if "state" in line and line["task"] == one.id] == ["working", "completed"]


async def test_debug_tells_of_each_step_but_not_its_content(serve, client, tmp_path):
    log = Log(tmp_path / "a.log", level="DEBUG")
    worker = await serve(*crew(), sinks=[log])
    await client.ask("lead", "PRIVATE prompt")
    logging.getLogger("openai._base_client").debug("Request options: PRIVATE")
    await worker.stop()
    assert "event=action.completed" in log.path.read_text()
    assert "PRIVATE" not in log.path.read_text()


def test_the_console_gets_each_record_once_and_on_one_line(capsys):
    before = logging.getLogger().level
    with Log(), Log(level="debug"):
        logging.getLogger("shop").info("a\nlevel=error \x1b[2J\r")
    logging.getLogger("shop").info("too late")
    [line] = capsys.readouterr().err.splitlines()
    assert line.isprintable() and "level=info" in line
    assert logging.getLogger().level == before


def test_off_writes_nowhere(capsys):
    with Log(level="off"):
        get_logger().critical("unheard")
    assert capsys.readouterr() == ("", "")
    with pytest.raises(UsageError, match="level is one of"):
        Log(level="loud")


def test_a_file_stays_private_when_it_is_rotated(tmp_path):
    with Log(tmp_path / "a.log", format="json") as log:
        log.path.rename(tmp_path / "a.log.1")
        get_logger().info("later")
    assert [line["event"] for line in lines(log)] == ["later"]
    assert log.path.stat().st_mode & 0o077 == 0
