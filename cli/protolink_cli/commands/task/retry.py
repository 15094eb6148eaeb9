"""`protolink-bus task retry`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.following import add_detach_option, add_follow_options, follow_or_detach
from protolink_cli.options import add_bus_options, connect
from protolink_cli.running import Exit


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a root task that has ended")
    about = "do everything again from the first step of this name, key or event cursor (default: what went wrong)"
    parser.add_argument("--from", dest="step", metavar="STEP", help=about)
    parser.add_argument("--yes", "-y", action="store_true", help="repeat effects without asking; policies still ask")
    add_detach_option(parser)
    add_follow_options(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    async with connect(args) as client:
        task_id = await client.retry(args.id, from_step=args.step, repeat_effects=args.yes)
        return await follow_or_detach(client, task_id, args)
