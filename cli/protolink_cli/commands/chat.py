"""`protolink-bus chat`."""

import sys
import uuid
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from functools import partial

from protolink_bus import AgentClient, RunContext, Task, TaskSummary
from protolink_bus.data.ids import under_tenant
from protolink_bus.errors import UsageError
from protolink_cli.following import follow, report
from protolink_cli.options import add_bus_options, add_json_option, connect, hint, tenant, text_or_stdin
from protolink_cli.running import Exit, first, run_async
from protolink_cli.terminal.chat import ChatView
from protolink_cli.terminal.output import note
from protolink_cli.terminal.prompts import ask_person, at_terminal, read_line
from protolink_cli.terminal.steering import Steering
from protolink_cli.terminal.text import plural


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("--session", metavar="S", help="go on with this conversation (default: a new one)")
    parser.add_argument("--tenant", type=tenant, metavar="T", help="the customer whose conversation it is")
    parser.add_argument("--steer", action="store_true", help="what you type while a turn runs or waits reaches it")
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
    context = RunContext(session_id=session, tenant=args.tenant)
    async with connect(args) as client:
        card = await client.get_agent_card(args.agent)
        if not card.capabilities.get("supports_inference", True):
            raise UsageError(f"{card.name!r} has no model or handler. Call its tools with `task submit --tool`.")
        note((card.name, "bold"), f"  {card.description}".rstrip())
        again = hint(args, "chat", card.name, "--session", session, *(["--tenant", args.tenant] if args.tenant else []))
        note((f"{'' if piped else 'Ctrl-D leaves. '}To come back: {again}", "dim"))
        # A new turn would wait behind those that are unfinished, unless it steers.
        earlier = await _turns(client, card.name, context) if args.session else []
        unfinished = [each.id for each in earlier if not (each.state.ended or (args.steer and piped))]
        while status is not Exit.WAITING or args.steer:
            is_sent_meanwhile = bool(unfinished) and args.steer
            if unfinished:
                task = await follow(client, unfinished.pop(), answer=ask_person if at_terminal() else None)
            elif (line := next(piped, None) if piped else await read_line("> ")) is None:
                break
            elif prompt := line.strip():
                task, sent = await _turn(client, card.name, context, prompt, args.steer)
                unfinished += reversed(sent)
            else:
                continue
            if not (is_sent_meanwhile and "steered" in task.metadata):  # that answer has been shown
                status = max(status, report(task, args))
    if unsent := sum(bool(line.strip()) for line in piped or ()):
        note((f"{plural(unsent, 'later line')} of the input went unsent.", "yellow"))
    return Exit.COMPLETED if status is Exit.FAILED and not piped else status


async def _turns(client: AgentClient, agent: str, context: RunContext) -> list[TaskSummary]:
    found = await client.list_tasks(agent=agent, session_id=context.session_id, tenant=context.tenant)
    return [each for each in found if each.context.tenant == context.tenant]  # with none, the list has every tenant's


async def _turn(
    client: AgentClient, agent: str, context: RunContext, prompt: str, steers: bool
) -> tuple[Task, list[str]]:
    """The task, and the ids of the messages that were sent to steer it."""
    submit = partial(client.submit, agent, context=context, if_busy="steer" if steers else "queue")
    task, steering = Task.create_infer(prompt), Steering(submit)
    task_id = under_tenant(context.tenant, task.id)
    async with client.watch(task_id) as events:
        await submit(task)
        answer = steering.ask_person if at_terminal() else None
        following = follow(client, task_id, answer=answer, events=events, view=ChatView(task_id))
        task = await (first(following, steering.listen()) if steers and at_terminal() else following)
    return task, steering.sent
