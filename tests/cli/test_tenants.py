"""Tenants, priorities and delays."""

from datetime import UTC, datetime, timedelta

import pytest


def test_a_tenant_has_its_own_ids_lists_and_inbox(office):
    def ask(tenant, *flags):
        return office.json("task", "submit", "curious", "Why?", "--id", "1", "--tenant", tenant, *flags, status=3)["id"]

    ours, theirs = ask("[b]acme", "--priority", "high"), ask("globex")
    assert [row["id"] for row in office.json("task", "list", "--tenant", "[b]acme")] == [ours]
    assert [each["task_id"] for each in office.json("approvals", "list", "--tenant", "globex")] == [theirs]
    assert [each["tenant"] for each in office.json("approvals", "list", "--task", ours)] == ["[b]acme"]
    heading, row = office("approvals", "list", "--task", ours).stdout.splitlines()
    assert dict(zip(heading.split(), row.split(), strict=False))["TENANT"] == "[b]acme"
    assert "tenant: [b]acme" in office("approvals", "list", "--task", ours, "--full").stdout
    assert '"tenant"' not in office("task", "events", ours, "--json").stdout.partition("question.asked")[2]
    assert "Nothing of the tenant 'initech' waits" in office("approvals", "list", "--tenant", "initech").stderr
    assert f"{ours}  [b]acme  curious" in office("task", "list").stdout
    shown = [line.split() for line in office("task", "get", ours).stdout.splitlines()]
    assert ["Tenant", "[b]acme"] in shown and ["Priority", "high"] in shown
    assert [row["id"] for row in office.json("task", "cancel", "--tenant", "globex")] == [theirs]


def test_a_chat_does_not_take_up_another_tenants_turn_of_the_same_session(office):
    office("task", "submit", "curious", "Ours?", "--session", "desk", "--tenant", "umbrella", status=3)
    for flags in [], ["--tenant", "wayne"]:
        shown = office("chat", "curious", "--session", "desk", *flags, stdin=b"Mine?", status=3).stderr
        assert "Mine?" in shown and "Ours?" not in shown
    assert "--session desk --tenant wayne" in shown
    assert "Ours?" in office("chat", "curious", "--session", "desk", "--tenant", "umbrella", status=3).stderr


def test_an_empty_tenant_does_not_pass_for_every_tenant(shell):
    assert "A tenant must be printable text" in shell("task", "cancel", "--tenant", "", status=2).stderr


@pytest.mark.parametrize(("flags", "status"), [(["--detach"], 0), (["--timeout", "0.9"], 1), (["--timeout", "2"], 1)])
def test_a_delay_is_told_at_once_and_only_once(office, flags, status):
    shown = office("task", "submit", "parrot", "Later", "--delay", "1h", *flags, status=status, TZ="UTC").stderr
    [told] = [line for line in shown.splitlines() if "delayed until" in line]
    due = datetime.strptime(told, "The task is delayed until %Y-%m-%d %H:%M:%S UTC.").replace(tzinfo=UTC)
    assert timedelta(minutes=58) < due - datetime.now(UTC) <= timedelta(hours=1)


async def test_a_list_tells_held_and_delayed_tasks_from_others(office, until):
    def submit(id, *args):
        office("task", "submit", "narrow", *args, "--id", id, "--detach")

    def rows():
        return {row["id"]: row for row in office.json("task", "list", "--agent", "narrow")}

    def states():
        return {id: (row["state"], row.get("waiting")) for id, row in rows().items()}

    office("task", "submit", "narrow", "ask", "--id", "begun", status=3)
    submit("first", "work")
    await until(lambda: states()["first"] == ("working", None))
    office("task", "reply", "begun", "yes")
    submit("new", "work")
    submit("turn", "work", "--session", "alone")
    submit("later", "work", "--delay", "1h")
    submit("never", "work", "--delay", "1h")
    office("task", "cancel", "never")
    expected = {
        "begun": ("working", "held"),
        "first": ("working", None),
        "new": ("submitted", "held"),
        "turn": ("submitted", "held"),
        "later": ("submitted", "delayed"),
        "never": ("canceled", None),
    }
    await until(lambda: states() == expected)
    assert [id for id, row in rows().items() if "due" in row] == ["later"]
    shown = office("task", "list", "--agent", "narrow").stdout
    assert all(words in shown for words in ("working (held)", "submitted (held)", "submitted (delayed)"))
