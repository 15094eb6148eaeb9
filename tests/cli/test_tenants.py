"""Tenants, priorities and delays."""


def test_a_tenant_has_its_own_ids_lists_and_inbox(office):
    def ask(tenant, *flags):
        return office.json("task", "submit", "curious", "Why?", "--id", "1", "--tenant", tenant, *flags, status=3)["id"]

    ours, theirs = ask("[b]acme", "--priority", "high"), ask("globex")
    assert [row["id"] for row in office.json("task", "list", "--tenant", "[b]acme")] == [ours]
    assert [each["task_id"] for each in office.json("approvals", "list", "--tenant", "globex")] == [theirs]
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
