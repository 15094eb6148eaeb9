"""`protolink-bus task wait`."""

import asyncio
from argparse import ArgumentParser, Namespace

from protolink_cli.following import add_follow_options, follow_and_report
from protolink_cli.options import add_bus_options, connect
from protolink_cli.running import Exit
from protolink_cli.terminal.output import note


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    add_follow_options(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    async with connect(args) as client:
        try:
            return await follow_and_report(client, args.id, args, cancel=False)
        except asyncio.CancelledError:
            note("No longer waiting. The task goes on.")
            raise
