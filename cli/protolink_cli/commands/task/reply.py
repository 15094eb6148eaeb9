"""`protolink-bus task reply`."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from protolink_bus.errors import UsageError
from protolink_cli.options import add_answer_options, connect, json_value, text_or_stdin
from protolink_cli.terminal.output import confirm


def configure(parser: ArgumentParser) -> None:
    add_answer_options(parser)
    parser.add_argument("answer", nargs="?", type=text_or_stdin, metavar="ANSWER", help="text; - reads it from stdin")
    parser.add_argument("--value", type=json_value, default=SUPPRESS, metavar="JSON", help="an answer that is no text")


async def run(args: Namespace) -> None:
    if (args.answer is None) != ("value" in args):
        raise UsageError("Give either an answer (- for stdin) or --value JSON.")
    async with connect(args) as client:
        await client.reply(args.id, getattr(args, "value", args.answer), by=args.by)
    confirm("Answered", args.id, args.json)
