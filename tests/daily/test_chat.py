import json

import pytest

from tests.cli.shell import finish

AGENTS = """
import asyncio
from pathlib import Path
from protolink_bus import Agent, CapabilityPolicy, MockLLM
from protolink_bus.llm import LLM, ChatMessage, Reply

till = Agent("till", policy=CapabilityPolicy(default_effect="require_approval"))

@till.tool(capabilities=["pay"])
def pay(amount: int) -> str:
    return "paid"

call = {"type": "agent_call", "agent": "till", "action": "tool_call", "tool": "pay", "args": {"amount": 5}}
payer = Agent("payer", llm=MockLLM([call, "All settled."]))
counter = Agent("counter", llm=MockLLM(lambda said: " + ".join(m.content for m in said if m.role == "user")))

class Slow(LLM):
    provider = "slow"
    async def generate(self, request, on_token):
        on_token("First half \\x1b[31m")
        while not Path("go").exists():
            await asyncio.sleep(0.01)
        on_token(" and the rest.")
        return Reply(ChatMessage("assistant", "First half and the rest."))

slow = Agent("slow", llm=Slow("any"))

async def brew() -> None:
    while not Path("go").exists():
        await asyncio.sleep(0.01)

order = lambda said: " + ".join(m.content for m in said if m.content in ("tea", "two"))
waiter = Agent("waiter", llm=MockLLM([{"type": "tool_call", "tool": "brew", "args": {}}, order]), tools=[brew])
"""


@pytest.fixture
def chatty(empty):
    (empty.folder / "agents.py").write_text(AGENTS)
    worker = empty.start("serve", "agents.py")
    assert worker.stdout.readline().startswith("Serving"), worker.stderr.read()
    return empty


def test_piped_lines_are_the_turns_of_one_conversation(chatty):
    assert chatty("chat", "counter", "--session", "s", stdin="\ufeffä\r\n\r\nb".encode()).stdout == "ä\nä + b\n"
    assert json.loads(chatty("chat", "counter", "--session", "s", "--json", stdin=b"c").stdout)["result"] == "ä + b + c"
    assert chatty("chat", "counter", stdin="d".encode("utf-16")).stdout == "d\n"
    assert "not UTF-8" in chatty("chat", "counter", stdin=b"caf\xe9", status=2).stderr
    assert "no model or handler" in chatty("chat", "till", status=2).stderr
    assert "Did you mean 'counter'" in chatty("chat", "countr", status=2).stderr


def test_a_turn_that_was_left_waiting_is_taken_up_at_a_terminal(chatty):
    said = chatty("chat", "payer", "--session", "s", stdin=b"pay\nagain\n", status=3).stderr
    assert "approvals approve" in said and "1 later line of the input went unsent" in said
    terminal = chatty.terminal("chat", "payer", "--session", "s")
    for answer in "y", "n":
        terminal.expect("till wants to run pay.*Approve\\?")
        terminal.sendline(answer)
        if answer == "y":
            terminal.expect("All settled.*> ")
            terminal.sendline("once more")
    terminal.expect("Why\\?")
    terminal.sendline("")
    terminal.expect("denied.*All settled.*> ")
    terminal.sendeof()
    assert finish(terminal)[0] == 0


def test_an_answer_streams_and_ctrl_c_cancels_only_its_turn(chatty):
    terminal = chatty.terminal("chat", "slow")
    terminal.expect("> ")
    terminal.sendline("one")
    terminal.expect_exact("First half \\u001b[31m")
    terminal.sendintr()
    terminal.expect("canceled.*> ")
    (chatty.folder / "go").touch()
    terminal.sendline("two")
    terminal.expect("First half and the rest.*> ")
    terminal.sendeof()
    assert finish(terminal)[0] == 0


def test_what_is_typed_during_a_turn_steers_it(chatty):
    terminal = chatty.terminal("chat", "waiter", "--steer", "--session", "s")
    terminal.expect("> ")
    terminal.sendline("tea")
    terminal.expect("brew")
    terminal.sendline("two")
    while len(chatty.json("task", "list")) < 2:
        pass
    assert (
        "is busy" in chatty("task", "submit", "waiter", "x", "--session", "s", "--if-busy", "reject", status=1).stderr
    )
    (chatty.folder / "go").touch()
    terminal.expect(r"tea \+ two.*> ")
    terminal.sendeof()
    status, rest = finish(terminal)
    assert (status, "tea + two" in rest) == (0, False)


def test_a_line_that_steers_is_answered_while_an_approval_waits(chatty):
    said = chatty("chat", "payer", "--steer", stdin=b"pay\nwhere is it?\n", status=3)
    assert (said.stdout, len(chatty.json("approvals", "list"))) == ("All settled.\n", 1)
