"""`protolink-bus task settle`."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from protolink_cli.options import add_answer_options, connect, json_value
from protolink_cli.terminal.output import confirm


def configure(parser: ArgumentParser) -> None:
    add_answer_options(parser)
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--retry", action="store_true", help="it did not happen: run it again")
    how.add_argument("--result", type=json_value, default=SUPPRESS, metavar="JSON", help="it happened, and gave this")
    how.add_argument("--fail", action="store_true", help="let the action fail")
    parser.add_argument("--reason", help="the error that --fail gives")


async def run(args: Namespace) -> None:
    result = {"result": args.result} if "result" in args else {}
    async with connect(args) as client:
        await client.settle(args.id, retry=args.retry, fail=args.fail and (args.reason or True), by=args.by, **result)
    confirm("Settled", args.id, args.json)
