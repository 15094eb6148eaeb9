"""`protolink-bus erase`."""

from argparse import ArgumentParser, Namespace

import msgspec

from protolink_bus import Erasure
from protolink_bus.errors import UsageError
from protolink_cli.options import (
    add_bus_options,
    add_json_option,
    add_yes_option,
    connect,
    describe_bus,
    seconds,
    tenant,
)
from protolink_cli.running import Exit
from protolink_cli.terminal.output import note, print_fields, print_json
from protolink_cli.terminal.prompts import is_confirmed
from protolink_cli.terminal.text import plural


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tenant", type=tenant, metavar="T", help="all that this tenant has or, with --session, whose conversation")
    add("--agent", metavar="A", help="with --session: the agent that has the conversation")
    add("--session", metavar="S", help="only this conversation")
    about = "how long to wait for unfinished tasks to end (default %(default)s s)"
    add("--timeout", type=seconds, default=30, metavar="TIME", help=about)
    add_yes_option(parser)
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    what, client = _what(args), connect(args)
    if not (args.yes or await is_confirmed(f"Cancel and erase {what}, on {describe_bus(client.settings)}?")):
        return Exit.FAILED
    async with client:
        erasure = await client.erase(
            tenant=args.tenant, agent=args.agent, session_id=args.session, timeout=args.timeout
        )
    if args.json:
        print_json(msgspec.structs.asdict(erasure) | {"is_complete": erasure.is_complete})
    else:
        _print_report(erasure)
    if not (erasure.removed or erasure.unfinished or erasure.shared):
        _note_no_task(args)
    if erasure.is_complete:
        return Exit.COMPLETED
    if erasure.unfinished or erasure.unreachable:
        note(("Something is left. ", "red"), "Run this again once those tasks have ended and those agents are up.")
    if erasure.shared:
        note(
            ("Other work has used this conversation. ", "red"), "If it may go too, use `task cancel` and `task delete`."
        )
    return Exit.FAILED


def _what(args: Namespace) -> str:
    if args.tenant is not None and args.agent is None and args.session is None:
        return f"all that the tenant {args.tenant!r} has"
    if not (args.agent and args.session):
        raise UsageError("Give --tenant alone, or --agent with --session, and --tenant if the conversation has one.")
    whose = "no tenant" if args.tenant is None else f"the tenant {args.tenant!r}"
    return f"the conversation {args.session!r} of {args.agent!r}, which belongs to {whose}"


def _note_no_task(args: Namespace) -> None:
    note(("No task was found. ", "yellow"), "The tasks have expired or were erased before, or a name is wrong.")
    if args.session:
        note("`task get ID` shows a task's agent, session and tenant. A bridge's contextId is not its session.")


def _print_report(erasure: Erasure) -> None:
    but = ", except in the storage that was not reached" if erasure.unreachable else ""
    print_fields(
        {
            "Removed": plural(len(erasure.removed), "task tree") if erasure.removed else "no task",
            "Memory": f"whatever agents remembered of it is erased{but}",
            "Not ended": "\n".join(erasure.unfinished),
            "Storage not reached": "\n".join(erasure.unreachable),
            "Shared with other work": "\n".join(erasure.shared),
        }
    )
