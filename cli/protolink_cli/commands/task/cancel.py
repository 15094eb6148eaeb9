"""`protolink-bus task cancel`."""

import asyncio
from argparse import ArgumentParser, Namespace

from protolink_bus import AgentClient, TaskSummary
from protolink_bus.errors import ConflictError, NotFoundError, UsageError
from protolink_cli.commands.task.filters import add_filters, filters, matching, print_tasks
from protolink_cli.following import describe
from protolink_cli.options import add_bus_options, add_json_option, connect
from protolink_cli.terminal.output import note, print_json, print_text
from protolink_cli.terminal.text import plural

AT_ONCE = 25


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="without it, every unfinished task that fits the filters")
    parser.add_argument("--reason", help="why, for the record")
    parser.add_argument("--dry-run", action="store_true", help="list what the filters would cancel, and leave it")
    add_filters(parser)
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    if (args.id is not None) == bool(filters(args)):
        raise UsageError(
            "Give either a task's id, or filters: --agent, --state, --session, --tenant, --since, --until."
        )
    if args.id is not None and args.dry_run:
        raise UsageError("--dry-run goes with filters. To look at one task, use `task get`.")
    async with connect(args) as client:
        await (_cancel_matching if args.id is None else _cancel_one)(client, args)


async def _cancel_one(client: AgentClient, args: Namespace) -> None:
    task = await client.cancel_task(args.id, args.reason)
    if args.json:
        print_json(describe(task))
    else:
        print_text(f"Canceled {task.id}" if task.state.ended else f"{task.id} will stop once its worker responds.")


async def _cancel_matching(client: AgentClient, args: Namespace) -> None:
    room = asyncio.Semaphore(AT_ONCE)

    async def cancel(row: TaskSummary) -> bool:
        async with room:
            try:
                row.state = (await client.cancel_task(row.id, args.reason)).state
            except (ConflictError, NotFoundError):  # it ended first
                return False
            return True

    rows = [row for row in await matching(client, args, limit=None) if not row.state.ended]
    if not args.dry_run:
        rows = [row for row, done in zip(rows, await asyncio.gather(*map(cancel, rows)), strict=True) if done]
    if args.json:
        print_json(rows)
    elif rows:
        print_tasks(rows)
    note(f"{'Would cancel' if args.dry_run else 'Canceled'} {plural(len(rows), 'task')}.")
