"""`protolink-bus approvals approve`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.options import add_answer_options, connect
from protolink_cli.terminal.output import confirm


def configure(parser: ArgumentParser) -> None:
    add_answer_options(parser)
    parser.add_argument("--reason", help="why, for the record")


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        await client.approve(args.id, reason=args.reason, by=args.by)
    confirm("Approved", args.id, args.json)
