"""`protolink-bus events`."""

from argparse import ArgumentParser, Namespace
from contextlib import aclosing

from protolink_bus import AgentClient
from protolink_cli.options import add_bus_options, add_json_option, connect, describe_bus
from protolink_cli.running import first, stop_signal
from protolink_cli.terminal.output import note, print_event


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="A", help="only this agent's")
    parser.add_argument("--type", metavar="T", help="only this type, such as task.status or 'action.*'")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        note((f"Listening on {describe_bus(client.settings)}. Ctrl-C ends.", "dim"))
        await first(stop_signal(), _print(client, args))


async def _print(client: AgentClient, args: Namespace) -> None:
    async with aclosing(client.live_events(agent=args.agent, type=args.type)) as events:
        async for event in events:
            print_event(event, args.json)
