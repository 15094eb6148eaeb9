"""`protolink-bus serve`."""

import asyncio
from argparse import ArgumentParser, Namespace

from protolink_bus import ProtolinkError, Worker
from protolink_cli.loading import explain, load_agents
from protolink_cli.options import add_bus_options, add_json_option, bus_settings, describe_bus
from protolink_cli.running import run_async
from protolink_cli.terminal.output import print_json, print_text


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="FILE_OR_MODULE")
    add_json_option(parser)
    add_bus_options(parser, worker=True)


def run(args: Namespace) -> None:
    # Loaded before there is an event loop, as a script would be.
    run_async(_serve(Worker(*load_agents(args.targets), **bus_settings(args)), args.json))


async def _serve(worker: Worker, as_json: bool) -> None:
    try:
        await worker.start()
    except ProtolinkError:
        raise
    except Exception as error:  # from a lifespan
        raise ProtolinkError(f"An agent did not start. {explain(error)}") from None
    serving = asyncio.create_task(worker.serve())
    await asyncio.sleep(0)  # from here on, a signal drains
    names, bus = [agent.name for agent in worker.agents], describe_bus(worker.settings)
    if as_json:
        print_json({"agents": names, "replica": worker.id, "bus": bus})
    else:
        print_text(f"Serving {', '.join(names)} on {bus} as replica {worker.id}")
    await serving
