"""`protolink-bus telemetry`."""

from argparse import ArgumentParser, Namespace

from protolink_bus.errors import UsageError
from protolink_bus.telemetry import Log, feed
from protolink_cli.options import add_bus_options, connect
from protolink_cli.running import first, stop_signal
from protolink_cli.sinks import add_sink_options, chosen_log, exporters


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--name", default="telemetry", help="the consumer whose place is kept (default: telemetry)")
    parser.add_argument("--once", action="store_true", help="export what is stored now, and exit")
    parser.add_argument("--forget", action="store_true", help="remove the consumer, so that tasks can expire unread")
    add_sink_options(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    if args.forget:
        async with connect(args) as client:
            return await client.remove_consumer(args.name)
    with chosen_log(args) or Log():
        if not (wanted := exporters(args)):
            raise UsageError("Say where to: --otlp, --langfuse, --langsmith, --trace-file or --run-store.")
        async with connect(args) as client:
            feeding = feed(client, args.name, *wanted, follow=not args.once)
            await (feeding if args.once else first(feeding, stop_signal()))
    return None
