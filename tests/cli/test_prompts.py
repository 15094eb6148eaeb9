"""The questions of `task submit`, on a real terminal."""

import json

from tests.cli.shell import finish


def append(office, file, *more, text="hello"):
    args = json.dumps({"path": str(file), "text": text})
    return office.terminal("task", "submit", "clerk", "--tool", "append", "--args", args, *more)


def test_only_an_answer_typed_after_the_preview_approves(office, tmp_path):
    terminal = append(office, tmp_path / "notes", text="\x1b[2Jhello")
    terminal.sendline("y")  # typed ahead
    terminal.expect_exact("Approve?")
    assert "+\\u001b[2Jhello" in terminal.before
    assert "\x1b[2J" not in terminal.before
    terminal.sendline("")
    terminal.expect_exact("Approve?")
    assert not (tmp_path / "notes").exists()
    terminal.sendline(" Yes ")
    assert finish(terminal)[0] == 0
    assert (tmp_path / "notes").read_text() == "\x1b[2Jhello"


def test_parallel_requests_each_get_their_own_answer(office, tmp_path):
    terminal = office.terminal("task", "submit", "director", f"both {tmp_path / 'notes'}")
    for _ in range(2):
        terminal.expect_exact("Approve?")
        if "+b" in terminal.before:
            terminal.sendline("y")
        else:
            terminal.sendline("n")
            terminal.expect_exact("Why?")
            terminal.sendline("not that one")
    assert finish(terminal)[0] == 0
    assert (tmp_path / "notes").read_text() == "b"


def test_an_answer_from_elsewhere_ends_the_prompt(office, tmp_path):
    terminal = append(office, tmp_path / "notes", "--id", "elsewhere")
    terminal.expect_exact("Approve?")
    office("approvals", "deny", "elsewhere", "--by", "ada")
    status, shown = finish(terminal)
    assert status == 1
    assert "denied by ada" in shown


def test_ctrl_d_leaves_the_request_and_ctrl_c_cancels_it(office, tmp_path):
    terminal = append(office, tmp_path / "notes", "--id", "later")
    terminal.expect_exact("Approve?")
    terminal.sendeof()
    assert finish(terminal)[0] == 3

    terminal = append(office, tmp_path / "notes", "--id", "later")
    terminal.expect_exact("Approve?")
    terminal.sendintr()
    status, shown = finish(terminal)
    assert status == 1
    assert "The task is canceled" in shown
    assert not (tmp_path / "notes").exists()


def test_a_question_and_an_unknown_outcome_are_asked_too(office, tmp_path):
    terminal = office.terminal("task", "submit", "curious", "Which city?")
    terminal.expect_exact("Your answer")
    terminal.sendline("Köln")
    assert '"heard": "Köln"' in finish(terminal)[1]

    args = json.dumps({"path": str(tmp_path / "mark")})
    terminal = office.terminal("task", "submit", "clerk", "--tool", "post", "--args", args)
    for prompt, typed in ("Settle it", "i"), ("as JSON", "oops"), ("Settle it", "i"), ("as JSON", "[41, 42]"):
        terminal.expect_exact(prompt)
        terminal.sendline(typed)
    status, shown = finish(terminal)
    assert status == 0
    assert shown.split()[-3:] == ["41,", "42", "]"]
