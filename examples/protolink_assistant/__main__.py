"""`python -m protolink_assistant [FOLDER [REQUEST]]`."""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from protolink_assistant import sample
from protolink_assistant.models import SCRIPTED, chosen_for
from protolink_assistant.team import assemble
from protolink_bus import AgentClient, RunContext
from protolink_bus.errors import UsageError
from protolink_cli.following import follow, report
from protolink_cli.local_server import why_no_server
from protolink_cli.options import text_or_stdin
from protolink_cli.running import Exit, first, run_command
from protolink_cli.terminal.output import note
from protolink_cli.terminal.prompts import Request, ask_person, at_terminal, read_line, show_request


def main() -> int:
    parser = ArgumentParser(prog="python -m protolink_assistant", description="Three agents that edit a folder's code.")
    parser.add_argument("folder", nargs="?", type=Path, help="the workspace, which they cannot leave (a new sample)")
    parser.add_argument("request", nargs="?", type=text_or_stdin, help="- reads stdin; with none, you get a prompt")
    parser.add_argument("--llm", metavar="PROVIDER[:MODEL]", help="for both models ($LLM_PROVIDER, default scripted)")
    parser.add_argument("--orchestrator-llm", metavar="PROVIDER[:MODEL]", help="($ORCHESTRATOR_LLM)")
    parser.add_argument("--planner-llm", metavar="PROVIDER[:MODEL]", help="($PLANNER_LLM)")
    parser.add_argument("--yes", "-y", action="store_true", help="approve every write")
    return run_command(_run, parser.parse_intermixed_args())


async def _run(args: Namespace) -> Exit:
    if args.folder is None:
        args.folder = Path(tempfile.mkdtemp(prefix="protolink-sample-"))
        sample.fill(args.folder)
        note("Made a sample workspace, which stays when you leave. ", (f"Try: {sample.REQUEST}", "bold"))
    if not os.path.isdir(workspace := args.folder.expanduser().resolve()):
        raise UsageError(f"{args.folder} is not a folder. Name one before the request, or neither for a sample.")
    models = {"ORCHESTRATOR_LLM": args.orchestrator_llm or args.llm, "PLANNER_LLM": args.planner_llm or args.llm}
    async with assemble(workspace, **models) as team:
        if not team.server:
            note((f"{why_no_server()} Meanwhile, the agents run in one process.", "yellow"))
        orchestrator, planner = chosen_for("orchestrator"), chosen_for("planner")
        note((f"Working in {workspace}. Models: orchestrator {orchestrator}, planner {planner}.", "dim"))
        if SCRIPTED in (orchestrator, planner):
            note(("The scripted model only adds missing docstrings. Pick a real one with --llm.", "dim"))
        await _list_agents(team.client)
        status: Exit = await first(_converse(team.client, args), team.watch())
        return status


async def _list_agents(client: AgentClient) -> None:
    cards = await client.discover()
    note(f"Found {len(cards)} agents:")
    for card in cards:
        tools = ", ".join(skill.id for skill in card.skills)
        note(("  ● ", "green"), (f"{card.name:14}", "bold"), card.description, (f" ({tools})" if tools else "", "dim"))


async def _converse(client: AgentClient, args: Namespace) -> Exit:
    if args.request is not None:
        return await _carry_out(client, args.request, args.yes)
    if at_terminal():
        while (request := await read_line("\nWhat shall I do? (Ctrl-D ends) ")) is not None:
            if request:
                await _carry_out(client, request, args.yes)
        return Exit.COMPLETED
    status = None
    while not status and (request := await read_line("")) is not None:  # a later line may count on an earlier one
        if request:
            status = await _carry_out(client, request, args.yes)
    if status is None:
        raise UsageError("There is no terminal for a prompt. Give a request, or pipe in one on each line.")
    return status


async def _carry_out(client: AgentClient, request: str, approve_all: bool) -> Exit:
    async def answer(client: AgentClient, asked: Request) -> bool:
        if approve_all and asked.kind == "approval":
            show_request(asked)
            await client.approve(asked.id, by="--yes")
            return True
        if at_terminal():
            return await ask_person(client, asked)
        show_request(asked)
        return False

    task_id = await client.submit("orchestrator", request, context=RunContext(session_id="terminal"))
    task = await follow(client, task_id, answer=answer)
    if not task.requests:
        return report(task, bus_lasts=False)
    # The bus ends with this process, so there is no later.
    await client.cancel_task(task_id, "Nobody answered.")
    note(("That was not answered, so it was not done. --yes approves every write.", "yellow"))
    return Exit.WAITING


if __name__ == "__main__":
    sys.exit(main())
