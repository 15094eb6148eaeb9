"""`protolink-bus approvals deny`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.options import add_answer_options, connect
from protolink_cli.terminal.output import confirm


def configure(parser: ArgumentParser) -> None:
    add_answer_options(parser)
    parser.add_argument("--reason", help="why, for the record and for the model")


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        await client.deny(args.id, reason=args.reason, by=args.by)
    confirm("Denied", args.id, args.json)
