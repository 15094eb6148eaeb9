import json
import signal

import pytest

from protolink_bus import Agent, AgentClient, Task, Worker

ESCAPES = "\x1b]0;title\x07 \x1b[2J \x9b31m [red]x[/red]"


def test_the_answer_is_on_stdout_and_the_tree_on_stderr(office):
    done = office("task", "submit", "thinker", "--id", "sum", "What is 6 / 3?")
    assert done.stdout == "So: 2.0\n"
    assert "│ ▸ clerk  divide(a=6, b=3)" in done.stderr
    task = office.json("task", "get", "sum")
    assert (task["usage"]["tool_calls"], task["tree_usage"]["tool_calls"], task["usage"]["llm_calls"]) == (0, 1, 2)

    events = [json.loads(line) for line in office("task", "events", "sum", "--json").stdout.splitlines()]
    assert {each["agent_name"] for each in events} == {"thinker", "clerk"}
    assert len(office("task", "events", "sum", "--after", events[-3]["cursor"]).stdout.splitlines()) == 2
    assert "another agent or content" in office("task", "submit", "thinker", "--id", "sum", "Other", status=1).stderr


def test_the_tree_tells_of_flows_steps_timers_and_budgets(office):
    shown = office("task", "submit", "chorus", "Go", "--max-llm-calls", 3).stderr
    for line in "step parallel / sleeper", "yawning", "waits until", "count gave 7", "3 of max_llm_calls=3 used":
        assert line in shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_comes_from_stdin_as_editors_save_it(office, encoding):
    done = office("task", "submit", "parrot", "-", "-q", stdin="Grüße\r\naus Köln\r\n".encode(encoding))
    assert (done.stdout, done.stderr) == ("Grüße\naus Köln\n", "")


def test_mistaken_names_are_wrong_usage(office):
    assert "Did you mean 'parrot'" in office("task", "submit", "parot", "hi", status=2).stderr
    assert "Did you mean 'parrot'" in office("task", "list", "--agent", "parot", status=2).stderr
    assert "no task 'nope'" in office("task", "wait", "nope", status=2).stderr


def test_budget_and_workspace_flags_reach_the_task(office):
    task = office.json("task", "submit", "thinker", "Go", "--max-llm-calls", 1, "--workspace", ".", status=1)
    assert (task["state"], task["failure"]["code"], task["result"]) == ("failed", "budget_exceeded", None)
    assert task["context"]["workspace_uri"] == office.folder.resolve().as_uri()


def test_get_leads_to_the_descendant_that_failed(office):
    assert "task get broken" in office("task", "submit", "director", "divide", "--id", "broken", status=1).stderr
    cause, handled = office.json("task", "get", "broken")["failures"]
    assert cause["path"] == ["director", "manager", "clerk"]
    assert cause["version"] == "2.7.1"
    assert cause["replica"] == office.ready.split()[-1]
    assert "return a / b" in cause["traceback"]
    assert "no_such_tool" in handled["error"]
    shown = office("task", "get", "broken").stdout
    for fact in "director → manager → clerk", cause["task_id"], cause["replica"], "2.7.1", "return a / b":
        assert fact in shown


def test_an_approval_without_a_terminal_is_status_3_and_waits_in_the_inbox(office, tmp_path):
    args = json.dumps({"path": str(file := tmp_path / "notes"), "text": "hello"})
    done = office("task", "submit", "clerk", "--tool", "append", "--args", args, "--id", "note", status=3)
    assert done.stdout == ""
    assert "+hello" in done.stderr
    [request] = office.json("approvals", "list", "--task", "note")
    assert f"approvals approve {request['id']}" in done.stderr
    assert not file.exists()
    office("approvals", "approve", request["id"], "--by", "ada", "--reason", "fine")
    done = office("task", "wait", "note")
    assert (done.stdout, file.read_text()) == ("appended\n", "hello")
    assert "approved by ada: fine" in done.stderr
    assert "already" in office("approvals", "deny", request["id"], status=1).stderr


def test_a_question_is_answered_with_reply(office):
    office("task", "submit", "curious", "How many?", "--id", "question", status=3)
    office("task", "reply", "question", "--value", "null")
    assert office.json("task", "wait", "question")["result"] == {"heard": None}


@pytest.mark.parametrize(
    ("how", "status", "said"),
    [
        (["--retry"], 0, "posted again"),
        (["--result", '"sent"'], 0, "sent"),
        (["--fail", "--reason", "lost"], 1, "lost"),
    ],
)
def test_an_unknown_outcome_is_settled(office, tmp_path, how, status, said):
    args = json.dumps({"path": str(tmp_path / "mark")})
    id = office.json("task", "submit", "clerk", "--tool", "post", "--args", args, status=3)["id"]
    office("task", "settle", id, *how)
    task = office.json("task", "wait", id, status=status)
    assert (task["result"] or task["failure"]["message"]) == said


def test_ctrl_c_cancels_the_tree_and_says_so(office):
    process = office.start("task", "submit", "director", "dawdle", "--id", "slow")
    while "dawdle()" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1
    assert "Ctrl-C: canceling" in process.stderr.read()
    office("task", "events", "slow", "--follow")
    task = office.json("task", "get", "slow")
    assert [task["state"], *(each["state"] for each in task["descendants"])] == ["canceled"] * 3


def test_a_timeout_leaves_the_task_running(office):
    done = office("task", "submit", "clerk", "--tool", "dawdle", "--id", "patient", "--timeout", "0.2", status=1)
    assert "It goes on" in done.stderr
    assert office.json("task", "cancel", "patient", "--reason", "enough")["failure"]["message"] == "enough"


async def test_list_and_cancel_take_the_same_filters(empty, nats):
    async with Worker(Agent("a"), Agent("b"), **nats):
        pass
    async with AgentClient(**nats) as client:
        for id, agent, session in ("a1", "a", "x"), ("a2", "a", "y"), ("b1", "b", "x"), ("a3", "a", "x"):
            await client.submit(agent, Task.create("hi", id=id, session_id=session))

    def ids(*args):
        return [row["id"] for row in empty.json("task", *args)]

    page = empty("task", "list", "--limit", 3, "--since", "1h")
    assert [line.split()[0] for line in page.stdout.splitlines()] == ["TASK", "a3", "b1", "a2"]
    assert ids("list", "--before", page.stderr.split("--before ")[1].split()[0]) == ["a1"]
    assert ids("cancel", "--until", "1h") == []
    assert ids("cancel", "--agent", "b", "--dry-run") == ["b1"]
    assert ids("cancel", "--agent", "a", "--session", "x") == ["a3", "a1"]
    assert ids("list", "--state", "submitted") == ["b1", "a2"]

    assert empty("agents").stdout.splitlines()[1].split()[:2] == ["a", "down"]
    empty("agents", "remove", "a")
    assert [card["name"] for card in empty.json("agents")] == ["b"]


def test_an_agent_that_is_up_is_shown_and_not_removed(office):
    shown = office("agents", "show", "clerk").stdout
    assert "divide: Divide two numbers." in shown
    assert office.ready.split()[-1] in shown
    assert "is up" in office("agents", "remove", "clerk", status=1).stderr


def test_live_events_are_filtered(office):
    process = office.start("events", "--agent", "clerk", "--type", "action.*", "--json")
    assert "Listening" in process.stderr.readline()
    office("task", "submit", "thinker", "Go")
    heard = [json.loads(process.stdout.readline()) for _ in range(3)]
    assert [each["type"] for each in heard] == ["action.requested", "action.started", "action.completed"]
    assert {each["agent_name"] for each in heard} == {"clerk"}
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0


def test_text_cannot_send_terminal_escapes(office):
    args = json.dumps({"path": ESCAPES, "text": ESCAPES})
    for status, *command in [
        (0, "task", "submit", "parrot", ESCAPES, "--id", "escapes"),
        (3, "task", "submit", "clerk", "--tool", "append", "--args", args),
        (0, "task", "get", "escapes"),
        (0, "task", "events", "escapes"),
        (0, "task", "list"),
        (0, "approvals", "list"),
    ]:
        done = office(*command, status=status)
        assert not set("\x1b\x07\x9b") & set(done.stdout + done.stderr)
        assert "\\u001b[2J \\u009b31m [red]x[/red]" in done.stdout + done.stderr
    assert office.json("task", "get", "escapes")["result"] == ESCAPES


def test_hints_name_the_bus_that_flags_named_without_its_secrets(office):
    url, namespace = office.env["NATS_URL"], office.env["PROTOLINK_NAMESPACE"]
    flags = "--url", url.replace("://", "://ann:s3cret@"), "--namespace", namespace, "--token", "s3cret"
    elsewhere = {"NATS_URL": "nats://127.0.0.1:1", "PROTOLINK_NAMESPACE": "other"}
    shown = office("task", "submit", "director", "divide", *flags, status=1, **elsewhere).stderr
    assert "s3cret" not in shown
    assert "Failed in" in office(*shown.split("Details: protolink-bus ")[1].split(), **elsewhere).stdout


def test_a_home_that_does_not_exist_is_no_workspace(office):
    assert "not a folder" in office("task", "submit", "parrot", "hi", "--workspace", "~no-such-user", status=2).stderr
