"""`protolink-bus chat`."""

import sys
import uuid
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from protolink_bus import AgentClient, Task
from protolink_bus.errors import UsageError
from protolink_cli.following import follow, report
from protolink_cli.options import add_bus_options, add_json_option, connect, hint, text_or_stdin
from protolink_cli.running import Exit, run_async
from protolink_cli.terminal.chat import ChatView
from protolink_cli.terminal.output import note
from protolink_cli.terminal.prompts import ask_person, at_terminal, read_line
from protolink_cli.terminal.text import plural


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("--session", metavar="S", help="go on with this conversation (default: a new one)")
    add_json_option(parser)
    add_bus_options(parser)


def run(args: Namespace) -> Exit:
    try:
        piped = None if sys.stdin and sys.stdin.isatty() else iter(text_or_stdin("-").split("\n"))
    except ArgumentTypeError as error:
        raise UsageError(str(error)) from None
    return run_async(_chat(args, piped))


async def _chat(args: Namespace, piped: Iterator[str] | None) -> Exit:
    session, status = args.session or f"chat-{uuid.uuid4().hex[:12]}", Exit.COMPLETED
    async with connect(args) as client:
        card = await client.get_agent_card(args.agent)
        if not card.capabilities.get("supports_inference", True):
            raise UsageError(f"{card.name!r} has no model or handler. Call its tools with `task submit --tool`.")
        note((card.name, "bold"), f"  {card.description}".rstrip())
        again = hint(args, "chat", card.name, "--session", session)
        note((f"{'' if piped else 'Ctrl-D leaves. '}To come back: {again}", "dim"))
        earlier = await client.list_tasks(agent=card.name, session_id=session) if args.session else []
        unfinished = [each.id for each in earlier if not each.state.ended]  # a new turn would wait behind them
        while status is not Exit.WAITING:
            if unfinished:
                task = await follow(client, unfinished.pop(), answer=ask_person if at_terminal() else None)
            elif (line := next(piped, None) if piped else await read_line("> ")) is None:
                break
            elif prompt := line.strip():
                task = await _turn(client, card.name, Task.create_infer(prompt, session_id=session))
            else:
                continue
            status = max(status, report(task, args))
    if unsent := sum(bool(line.strip()) for line in piped or ()):
        note((f"{plural(unsent, 'later line')} of the input went unsent.", "yellow"))
    return Exit.COMPLETED if status is Exit.FAILED and not piped else status


async def _turn(client: AgentClient, agent: str, task: Task) -> Task:
    async with client.watch(task.id) as events:
        await client.submit(agent, task)
        answer = ask_person if at_terminal() else None
        return await follow(client, task.id, answer=answer, events=events, view=ChatView(task.id))
