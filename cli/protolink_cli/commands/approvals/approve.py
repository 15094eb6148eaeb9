"""`protolink-bus approvals approve`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.options import add_answer_options, connect, json_object
from protolink_cli.terminal.output import confirm


def configure(parser: ArgumentParser) -> None:
    add_answer_options(parser)
    parser.add_argument(
        "--args", type=json_object, metavar="JSON", help="arguments to change; the others stay as shown"
    )
    parser.add_argument("--reason", help="why, for the record")


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        await client.approve(args.id, args=args.args, reason=args.reason, by=args.by)
    confirm("Approved with an edit" if args.args else "Approved", args.id, args.json)
