import re

import psutil

from tests.cli.shell import finish


def test_without_a_terminal_it_crashes_resumes_approves_and_ends_with_the_diff(shell, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    said = shell("demo", TMPDIR=str(scratch), LLM_PROVIDER="openai", PROTOLINK_TLS_CA="/no/such").stdout
    story = "scripted", "kill -9", "resumed after a crash", "approved by the demo itself", "1 takeover", "+++ b/"
    assert re.search(".*".join(map(re.escape, story)), said, re.DOTALL)
    assert "7 model calls, 4 tool calls" in said
    assert '+    """Return the total value."""' in said
    assert "\x1b" not in said
    pids = set(map(int, re.findall(r"pid (\d+)", said)))
    assert len(pids) == 5
    assert not any(map(psutil.pid_exists, pids))
    assert not list(scratch.iterdir())


def test_with_no_server_it_says_how_to_get_one_and_a_denial_changes_nothing(shell):
    terminal = shell.terminal("demo", NATS_SERVER_BIN="/no/such")
    terminal.expect("brew install.*running in one process.*Approve")
    assert "kill -9" not in terminal.after
    terminal.sendline("n")
    terminal.expect_exact("Why?")
    terminal.sendline("")
    status, shown = finish(terminal)
    assert status == 0
    assert "inventory.py is unchanged" in shown
