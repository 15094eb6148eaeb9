"""`protolink-bus task wait`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.following import add_follow_options, follow_and_report
from protolink_cli.options import add_bus_options, connect
from protolink_cli.running import Exit


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    add_follow_options(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    async with connect(args) as client:
        return await follow_and_report(client, args.id, args, cancel=False)
