"""`protolink-bus task delete`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.options import add_bus_options, add_json_option, add_yes_option, connect
from protolink_cli.running import Exit
from protolink_cli.terminal.output import confirm
from protolink_cli.terminal.prompts import is_confirmed


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a root task whose whole tree has ended")
    add_yes_option(parser)
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    if not (args.yes or await is_confirmed(f"Delete the task {args.id!r} and its descendants?")):
        return Exit.FAILED
    async with connect(args) as client:
        await client.delete_task(args.id)
    confirm("Deleted", args.id, args.json)
    return Exit.COMPLETED
