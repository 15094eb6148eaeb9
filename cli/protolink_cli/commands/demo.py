"""`protolink-bus demo`: the code assistant of `examples/`, on a temporary workspace, with a crash half-way."""

import difflib
import tempfile
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import aclosing
from pathlib import Path

from protolink_assistant.models import SCRIPTED
from protolink_assistant.sample import FILE, REQUEST, SOURCE
from protolink_assistant.team import Team, assemble
from protolink_bus import AgentClient, RunEvent, Task
from protolink_cli.following import follow, report
from protolink_cli.local_server import why_no_server
from protolink_cli.running import Exit, first
from protolink_cli.terminal.output import preview_lines, stdout, styled
from protolink_cli.terminal.prompts import Request, ask_person, at_terminal
from protolink_cli.terminal.text import plural

SETTINGS = {
    "ORCHESTRATOR_LLM": SCRIPTED,
    "PLANNER_LLM": SCRIPTED,
    "PROTOLINK_LEASE": "2",
    "PROTOLINK_LINGER": "60",  # the task is to be in the process that is killed, not safely parked
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="approve the edit without asking")


async def run(args: Namespace) -> Exit:
    _say(("protolink-bus demo", "bold"))
    with tempfile.TemporaryDirectory(prefix="protolink-demo-") as folder:
        file = Path(folder, FILE)
        file.write_text(SOURCE)
        async with assemble(file.parent, **SETTINGS, SCRIPTED_PAUSE="0.4" if stdout.is_terminal else "0.05") as team:
            _introduce(team)
            task: Task = await first(_perform(team, args.yes), team.watch())
            if task.requests:  # the bus ends with the demo, so there is no later
                task = await team.client.cancel_task(task.id, "The edit was left unapproved.")
            _say()
            status = report(task, bus_lasts=False)
            await _account(team.client, task.id)
        _say()
        diff = difflib.unified_diff(
            SOURCE.splitlines(True), file.read_text().splitlines(True), f"a/{FILE}", f"b/{FILE}"
        )
        for line in preview_lines("".join(diff) or f"{FILE} is unchanged."):
            stdout.print(line)
    return status


def _say(*pieces: str | tuple[str, str]) -> None:
    stdout.print(styled(*pieces), soft_wrap=not stdout.is_terminal)


def _introduce(team: Team) -> None:
    if not team.server:
        _say("Three agents edit a file. The model is scripted; the edits are real.\n")
        _say((why_no_server(), "yellow"))
        _say(("Meanwhile the demo is running in one process, on a bus in memory, so nothing is killed.\n", "yellow"))
        return
    _say("Three agents edit a file, and one of them is killed on the way.")
    _say("The model is scripted. The bus, the processes and the edits are real.\n")
    jobs = {
        "orchestrator": "has a model, and delegates",
        "planner": "has a model, and no way to a file",
        "coder": "has the file tools; a write needs approval",
    }
    rows = [("nats-server", team.server.process.pid, f"{team.server.version}, at {team.server.url}")]
    for name, pid, job in rows + [(name, process.pid, jobs[name]) for name, process in team.processes.items()]:
        _say(("  ● ", "green"), (f"{name:14}", "bold"), (f"pid {pid:<9}", "dim"), job)
    _say()


async def _perform(team: Team, approve: bool) -> Task:
    async def crash_half_way(event: RunEvent) -> None:
        if team.server and event.agent_name == "planner" and event.sequence == 1:
            victim = team.processes["orchestrator"].pid
            team.kill("orchestrator")
            await team.start("orchestrator")
            _say(
                "│\n", ("✗ kill -9 ", "bold red"), (f"{victim}: the orchestrator dies with its task half done.", "red")
            )
            successor = team.processes["orchestrator"].pid
            _say((f"│ A new one (pid {successor}) takes over when the 2 s lease ends.\n│", "dim"))

    async def answer(client: AgentClient, request: Request) -> bool:
        if at_terminal() and not approve:
            return await ask_person(client, request)
        why = "--yes was given" if approve else "there is no terminal"
        await client.approve(request.id, by="the demo itself", reason=why)
        return True

    task_id = await team.client.submit("orchestrator", REQUEST)
    return await follow(team.client, task_id, answer=answer, on_event=crash_half_way, console=stdout)


async def _account(client: AgentClient, task_id: str) -> None:
    """Count in the journal what was done, and what was done twice."""
    async with aclosing(client.events(task_id, follow=False)) as stream:
        events = [event async for event in stream]
    starts = [each for each in events if each.type in ("llm.call.started", "action.started")]
    kinds = Counter(each.payload.get("kind", "model") for each in starts)
    repeated = len(starts) - len({(each.task_id, each.step) for each in starts})
    crashes = sum(each.type == "task.resumed" and each.payload["reason"] == "crash" for each in events)
    calls = f"{plural(kinds['model'], 'model call')}, {plural(kinds['tool.call'], 'tool call')}"
    _say(
        ("The journal shows ", "dim"),
        f"{calls}, {plural(crashes, 'takeover')} and {plural(repeated, 'repeated call')}.",
    )
