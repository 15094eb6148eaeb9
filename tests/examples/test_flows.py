import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from protolink_bus import Agent, MockLLM, Task

EXAMPLES = Path(__file__).parents[2] / "examples"
WITH_MODELS = "review_committee/committee", "writer_checker/writing", "support_router/support", "vacation/vacation"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in "NATS_URL", "LLM_PROVIDER", "ORCHESTRATOR_LLM", "PLANNER_LLM":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def settings(nats):
    return nats


def run(example, *arguments, typed="", **environment):
    command = [sys.executable, EXAMPLES / f"{example}.py", *arguments]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def agents_of(example):
    found = runpy.run_path(str(EXAMPLES / f"{example}.py")).values()
    servable = [each for each in found if hasattr(each, "served_agents") and not isinstance(each, type)]
    return {agent.name: agent for each in servable for agent in each.served_agents()}


def test_the_summarizer_reads_both_inspectors():
    assert [line.partition(":")[0] for line in run("review_committee/committee")] == ["security", "format"]


def test_the_writer_revises_once_and_the_second_draft_is_delivered():
    steps, texts = zip(*(line.split(": ") for line in run("writer_checker/writing")), strict=True)
    assert steps == ("write", "check", "write", "check", "deliver") and texts[0] != texts[2] == texts[4]


@pytest.mark.parametrize("message, desk", [("A refund, please", "billing"), ("Hello [ROUTE: billing]", "general")])
def test_a_desk_gets_the_customers_words(message, desk):
    assert run("support_router/support", message) == [f"The {desk} desk has your message: {message}"]


@pytest.mark.parametrize("typed, outcome", [("y\n", "Booked 3 nights"), ("", "denied")])
def test_a_hotel_is_booked_only_if_approved(typed, outcome):
    question, *answer = run("vacation/vacation", typed=typed)
    assert "360 euros" in question and outcome in " ".join(answer)


async def test_usage_is_counted_once_across_runs(serve, client, settings, tmp_path):
    assert [line.split()[:2] for line in run("usage_totals/usage")] == [
        ["critic", "llm_calls=2"],
        ["poet", "llm_calls=1"],
    ]
    await serve(Agent("poet", llm=MockLLM(["Rain."])))
    mesh, tokens = {"NATS_URL": settings["url"], "PROTOLINK_NAMESPACE": settings["namespace"]}, 0
    for calls in 1, 2:
        tokens += (await client.send_task("poet", "go")).usage.input_tokens
        (line,) = run("usage_totals/usage", tmp_path / "totals.json", **mesh)
        assert line.startswith(f"poet llm_calls={calls} input_tokens={tokens} ")


async def test_usage_leaves_out_what_a_retry_reuses(serve, client):
    poet = Agent("poet", llm=MockLLM(["Rain."]))

    @poet.handler
    async def spoil(task, run):
        await run.infer("go")
        await run.step("spoil", lambda: 1 / 0, idempotent=True)

    await serve(poet)
    await client.wait(await client.retry((await client.send_task("poet", "go")).id))
    update = runpy.run_path(str(EXAMPLES / "usage_totals" / "usage.py"))["update"]
    book = await update(client, {"cursor": None, "totals": {}})
    assert book["totals"]["poet"]["llm_calls"] == len(poet.llm.calls) == 1


@pytest.mark.parametrize("example", WITH_MODELS)
def test_a_real_model_can_take_every_scripted_ones_place(example, monkeypatch):
    monkeypatch.setenv("LLM_PROVIDER", "ollama:gemma3")
    assert {each.llm.provider for each in agents_of(example).values() if each.llm} == {"ollama"}


async def test_agents_join_the_running_code_assistant(serve, client, tmp_path, monkeypatch, until):
    monkeypatch.setenv("CODE_WORKSPACE", str(tmp_path))
    assistant = [runpy.run_module(f"protolink_assistant.{name}")[name] for name in ("orchestrator", "planner", "coder")]
    await serve(*assistant)

    async def cards_in_prompt():
        await client.send_task("orchestrator", "What is here?")
        return [each for each in colleagues.values() if each.card.description in assistant[0].llm.calls[-1][0].content]

    async def all_there():
        return len(await cards_in_prompt()) == 4

    colleagues = agents_of("joining/colleagues")
    assert not await cards_in_prompt()
    await serve(*colleagues.values())
    await until(all_there)


async def test_the_joining_agents_test_and_commit_once_approved(serve, client, tmp_path, monkeypatch):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    async def approved(agent, tool, **args):
        waiting = await client.send_task(agent, Task.create_tool_call(tool, args))
        await client.approve(waiting.requests[0].id)
        return (await client.wait(waiting.id)).raise_for_state().result

    monkeypatch.setenv("CODE_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (tmp_path / "test_it.py").write_text("def test_it():\n    assert 1 == 2\n")
    for command in "init", "config user.name Test", "config user.email test@example.com", "add .", "commit -m first":
        git(*command.split())
    await serve(*agents_of("joining/colleagues").values())
    (tmp_path / "test_it.py").write_text("def test_it():\n    assert 2 == 2\n")
    assert (await approved("test-runner", "run_tests"))["passed"]
    assert "+    assert 2 == 2" in await client.ask("git", Task.create_tool_call("diff"))
    await approved("git", "commit", message="--amend")
    assert git("log", "--format=%s").split() == ["--amend", "first"]
