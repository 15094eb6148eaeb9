"""`protolink-bus task export`."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import aclosing
from functools import partial

from protolink_bus.rehearsal import dump_tree
from protolink_cli.options import add_bus_options, connect
from protolink_cli.terminal.output import note, print_text


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("--output", "-o", metavar="FILE", help="write to this file, not to stdout")
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with connect(args) as client, aclosing(client.events(args.id, follow=False)) as events:
        text = dump_tree([event async for event in events])
    if args.output is None:
        print_text(text)
        return
    with open(args.output, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
        file.write(text)
    note(f"Wrote {args.output}. It holds the tree's prompts, arguments and results: share it with care.")
