"""Editing an approval, groups, and typed replies, from the command line."""

import pytest

from tests.cli.shell import finish

AGENTS = """
from protolink_bus import Agent, CapabilityPolicy, RequireApproval

in_turn = RequireApproval("support", timeout=3600, then=RequireApproval("finance"))
bank = Agent("bank", policy=CapabilityPolicy({"money": in_turn}))

@bank.tool(capabilities=["money"])
def refund(order: str, amount: int) -> str:
    return f"{amount} for {order}"

@bank.handler
async def double(task, run):
    return 2 * await run.ask("How many?", output=int)
"""
REFUND = ("task", "submit", "bank", "--tool", "refund", "--args", '{"order": "A-17", "amount": 500}')


@pytest.fixture
def bank(empty):
    (empty.folder / "bank.py").write_text(AGENTS)
    assert empty.start("serve", "bank.py").stdout.readline().startswith("Serving")
    return empty


def test_a_group_lists_its_requests_and_edits_one(bank):
    terminal = bank.terminal(*REFUND, "--id", "r1")
    for shown in "support", "goes to finance at", "Approve?":
        terminal.expect_exact(shown)
    table = bank("approvals", "list", "--group", "support").stdout
    assert "GROUP" in table and "support" in table
    assert bank.json("approvals", "list", "--group", "finance") == []
    assert "not of type 'integer'" in bank("approvals", "approve", "r1", "--args", '{"amount": "x"}', status=2).stderr
    bank("approvals", "approve", "r1", "--args", '{"amount": 200}', "--by", "ann")
    status, shown = finish(terminal)
    assert status == 0
    assert "edited by ann" in shown and 'the call is now refund(order="A-17", amount=200)' in shown
    assert "200 for A-17" in shown


def test_a_terminal_asks_again_after_a_wrong_edit_or_reply(bank):
    terminal = bank.terminal(*REFUND)
    for edit, shown in ("[", "not JSON"), ('{"amuont": 1}', "still open"), ('{"amount": 200}', "200 for A-17"):
        terminal.expect_exact("Approve?")
        terminal.sendline("e")
        terminal.expect_exact("as JSON")
        terminal.sendline(edit)
        terminal.expect_exact(shown)
    assert finish(terminal)[0] == 0

    terminal = bank.terminal("task", "submit", "bank", "Go.")
    for reply, shown in ("many", "still open"), ("2100", "4200"):
        terminal.expect_exact("Your answer")
        terminal.sendline(reply)
        terminal.expect_exact(shown)
    assert finish(terminal)[0] == 0
