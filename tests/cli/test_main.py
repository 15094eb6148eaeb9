import json
import subprocess
import sys
from argparse import ArgumentTypeError
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus import Settings
from protolink_cli.commands import COMMANDS
from protolink_cli.main import main
from protolink_cli.options import describe_bus, moment
from protolink_cli.terminal.text import as_json, brief, safe


def test_help_imports_nothing_heavy():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import protolink_cli.__main__"
    said = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert "exit status" in said
    assert not {"protolink_bus", "asyncio", "rich", "msgspec", "pydantic"} & set(said.splitlines()[-1].split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"usage: protolink-bus {command}" in capsys.readouterr().out


def test_every_setting_is_a_flag_and_help_shows_no_secret(capsys, monkeypatch):
    monkeypatch.setenv("PROTOLINK_TOKEN", "hunter2")
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    said = capsys.readouterr().out
    assert "hunter2" not in said
    for setting in fields(Settings):
        assert f"--{setting.name.replace('_', '-')} " in said
        assert Settings.variable(setting.name) in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("task list --pasword hunter2", "no option --pasword"),
        ("task list --pasword=hunter2", "no option --pasword"),
        ("agents --pasword hunter2", "no option --pasword"),
        ("task --token hunter2 lst", "invalid choice: 'lst'"),
        ("task submit a two words", "quotes"),
        ("task submit a --tool t --args {a:1}", "not JSON"),
        ("task submit a --tool t --args NaN", "not JSON"),
        ("task submit a --tool t --args 1e999", "not JSON"),
        ("task submit a p --max-steps -1", "whole number"),
        ("task list --since yesterday", "a time is like"),
        ("task settle x", "--retry"),
        ("server --port 70000", "65535"),
        ("sevre", "invalid choice"),
    ],
)
def test_wrong_usage_names_its_cause_and_no_secret(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    said = capsys.readouterr().err
    assert cause in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("task submit a", "either a prompt"),
        ("task submit a p --tool t", "either a prompt"),
        ("task submit a --tool t --args [1]", "JSON object"),
        ("task submit a p --workspace /no/such", "not a folder"),
        ("task cancel", "either a task's id"),
        ("task cancel x --agent a", "either a task's id"),
        ("task reply x", "either an answer"),
        ("agents show", "NAME"),
        ("agents --outage-timeout soon", "must be a number"),
    ],
)
def test_mistakes_are_refused_before_the_bus_is_asked(words, cause, capsys):
    assert main([*words.split(), "--url", "nats://127.0.0.1:1"]) == 2
    assert cause in capsys.readouterr().err


def test_a_dead_bus_is_status_4_without_the_password(shell):
    said = shell("--url", "nats://me:hunter2@127.0.0.1:1", "task", "list", status=4).stderr
    assert "127.0.0.1:1" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("nats://me:p@ss@a:1,tls://token@b:2", "nats://a:1,tls://b:2"),
        ("me:secret@a:1", "a:1"),
        ("nats://a:1, nats://me:x@b:2", "nats://a:1, nats://b:2"),
    ],
)
def test_the_bus_is_named_without_credentials(url, shown):
    assert describe_bus(Settings(url=url)) == shown


def test_times_are_so_long_ago_or_iso():
    assert abs(datetime.now(UTC) - timedelta(hours=2) - moment("2h")) < timedelta(minutes=1)
    assert moment("2027-01-31T09:00+01:00") == datetime(2027, 1, 31, 8, tzinfo=UTC)
    with pytest.raises(ArgumentTypeError):
        moment("01/02/2027")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from('\x1b\x07\x08\x9b\x7f\r\n\t\u202e\\"a[ é') | st.characters(codec="utf-8")))
def test_no_text_can_command_a_terminal_and_json_stays_exact(text):
    for shown in safe(text), brief(text), as_json(text):
        assert not set(shown.replace("\r\n", "")) & set("\x1b\x07\x08\x9b\x7f\r\u202e")
    assert json.loads(as_json({"text": text})) == {"text": text}
