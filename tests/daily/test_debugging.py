import json

import pytest

from protolink_bus.errors import UsageError
from protolink_bus.rehearsal import load_tree
from tests.cli.shell import finish

SHOP = """
from pathlib import Path
from protolink_bus import Agent, MockLLM, Task

def did(what):
    with Path("calls.log").open("a") as log:
        log.write(what + " ")
    return what

planner = Agent("planner", llm=MockLLM(lambda _: did("model")), delegates=[])
boss, clerk = Agent("boss"), Agent("clerk")

@clerk.tool
def charge() -> str:
    return did("charge")

def share(amount, people):
    return amount / (people - 2)

@clerk.handler
async def bill(task, run):
    people = await run.state.tools.get("people", 2)
    await run.tool("charge", {})
    return await run.step("share", share, 10, people, idempotent=True)

@boss.handler
async def lead(task, run):
    await run.step("open", did, "open")
    plan = await run.call("planner", task.prompt)
    return (await run.call("clerk", plan.result)).result
"""
FIXED = SHOP.replace("(people - 2)", "people")


def serve(shell, code):
    (shell.folder / "shop.py").write_text(code)
    worker = shell.start("serve", "shop.py", PYTHONDONTWRITEBYTECODE="1")
    assert worker.stdout.readline().startswith("Serving")
    return worker


def calls(shell):
    return (shell.folder / "calls.log").read_text().split()


def fail(shell, code=SHOP):
    worker = serve(shell, code)
    failed = shell.json("task", "submit", "boss", "Dinner ü", "--id", "t1", "--session", "s", status=1)
    assert "ZeroDivisionError" in failed["error"]
    worker.terminate()
    worker.wait()


def test_a_retry_after_the_fix_repeats_no_call_unless_told(empty):
    fail(empty)
    serve(empty, FIXED)
    assert empty("task", "retry", "t1").stdout == "5.0\n"
    assert calls(empty) == ["open", "model", "charge"]
    assert "Did you mean 'charge'" in empty("task", "retry", "t1", "--from", "chrage", status=2).stderr
    assert empty("task", "retry", "t1", "--from", "charge", "--yes").stdout == "5.0\n"
    assert calls(empty)[3:] == ["charge"]

    terminal = empty.terminal("task", "retry", "t1", "--from", "charge")
    terminal.expect("clerk wants to run charge.*retry.*Approve\\?")
    assert calls(empty)[4:] == []
    terminal.sendline("y")
    assert finish(terminal)[0] == 0
    assert calls(empty)[4:] == ["charge"]

    again = empty("task", "retry", "t1", "--detach").stdout.strip()
    empty("task", "wait", again)
    empty("task", "export", again, "-o", "retry.json")
    assert empty.json("task", "replay", "retry.json", "shop.py")[0]["result"] == 5.0


def test_a_tree_replays_from_its_file_with_no_bus_no_call_and_no_effect(empty, shell):
    fail(empty)
    empty("task", "export", "t1", "-o", "tree.json")
    assert (shell.folder / "tree.json").stat().st_mode & 0o077 == 0
    text = empty("task", "export", "t1").stdout
    assert json.loads(text) == json.loads((shell.folder / "tree.json").read_text())
    (shell.folder / "tree.json").write_text(text, "utf-16", newline="\r\n")  # as some shells redirect
    rows = shell.json("task", "replay", "tree.json", "shop.py", status=1)
    assert [(row["agent"], row["recorded"], row["replayed"]) for row in rows] == [
        ("boss", "failed", "failed"),
        ("planner", "completed", "completed"),
        ("clerk", "failed", "failed"),
    ]
    assert "amount / (people - 2)" in shell("task", "replay", "tree.json", "shop.py", status=1).stdout
    (shell.folder / "other.py").write_text(SHOP.replace('await run.step("open", did, "open")', ""))
    assert "'open'" in shell.json("task", "replay", "tree.json", "other.py", status=1)[0]["error"]
    assert calls(shell) == ["open", "model", "charge"]


def test_a_debugger_sees_the_handlers_variables(empty, shell):
    fail(empty, SHOP.replace('await run.step("share", share, 10, people, idempotent=True)', "share(10, people)"))
    empty("task", "export", "t1", "-o", "tree.json")
    terminal = shell.terminal("task", "replay", "tree.json", "shop.py", "--pdb")
    terminal.expect("share\\(\\).*Pdb")
    terminal.sendline("p amount * 100 + people")
    terminal.expect("1002")
    terminal.sendline("c")
    assert finish(terminal)[0] == 1

    code = (shell.folder / "shop.py").read_text()
    (shell.folder / "paused.py").write_text(code.replace("    return (await", "    breakpoint()\n    return (await"))
    terminal = shell.terminal("task", "replay", "tree.json", "paused.py")
    terminal.expect("Pdb")
    terminal.sendline("import time; time.sleep(2.5); print(plan.result.upper())")  # longer than a resume's patience
    terminal.expect("MODEL")
    terminal.sendline("c")
    assert "mismatch" not in finish(terminal)[1]


HEAD = '{"format": "protolink-bus tree", "version": '
EVENT = '{"version": "1.0", "type": "task.status", "task_id": "t", "agent_name": "a", "payload": {}, "timestamp": '


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no exported tree"),
        ("[" * 100_000, "no exported tree"),
        ('{"events": []}', '"format"'),
        (HEAD + "2}", "format version 2"),
        (HEAD + '1, "events": []}', "no events"),
        (HEAD + '1, "events": [' + EVENT + '"2027-01-01T00:00:00Z", "sequence": 2}]}', "missing"),
        (HEAD + '1, "events": [' + EVENT + '"2027-01-01T00:00:00Z", "sequence": 1}]}', "malformed"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_file_that_is_no_tree_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        load_tree(text)
