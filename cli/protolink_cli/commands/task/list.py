"""`protolink-bus task list`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.commands.task.filters import add_filters, matching, print_tasks
from protolink_cli.options import add_bus_options, add_json_option, connect, count
from protolink_cli.terminal.output import note, print_json


def configure(parser: ArgumentParser) -> None:
    add_filters(parser)
    parser.add_argument("--limit", type=count, default=50, metavar="N", help="0 for all (default %(default)s)")
    parser.add_argument("--before", metavar="CURSOR", help="go on where an earlier list ended")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        found = await matching(client, args, limit=args.limit + 1 if args.limit else None, before=args.before)
    page = found[: args.limit or None]
    if args.json:
        print_json(page)
    elif page:
        print_tasks(page)
    else:
        note("No tasks found.")
    if len(page) < len(found):
        note((f"There are more. Add --before {page[-1].cursor} for the next page, or --limit 0 for all.", "dim"))
