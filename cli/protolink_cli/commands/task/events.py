"""`protolink-bus task events`."""

from argparse import ArgumentParser, Namespace
from contextlib import aclosing

from protolink_cli.options import add_bus_options, add_json_option, connect
from protolink_cli.terminal.output import print_event


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--follow", "-f", action="store_true", help="go on until the tree has ended")
    parser.add_argument("--after", metavar="CURSOR", help="start after the event with this cursor")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with (
        connect(args) as client,
        aclosing(client.events(args.id, after=args.after, follow=args.follow)) as events,
    ):
        async for event in events:
            print_event(event, args.json)
