"""`protolink-bus serve`."""

import asyncio
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from protolink_bus import ProtolinkError, Worker
from protolink_bus.telemetry import Log
from protolink_cli.loading import explain, load_agents, load_listed
from protolink_cli.options import add_bus_options, add_json_option, bus_settings, describe_bus
from protolink_cli.running import run_async
from protolink_cli.sinks import add_sink_options, chosen_log, exporters
from protolink_cli.terminal.output import note, print_json, print_text


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="FILE_OR_MODULE")
    add_json_option(parser)
    add_sink_options(parser)
    add_bus_options(parser, worker=True)


def run(args: Namespace) -> None:
    # Loaded before there is an event loop, as a script would be.
    agents, settings = load_agents(args.targets), bus_settings(args)
    sinks = [*load_listed(args.targets, "sinks"), *filter(None, [chosen_log(args)])]
    bridges = [make(**settings) for make in load_listed(args.targets, "bridges")]
    with nullcontext() if any(isinstance(each, Log) for each in sinks) else Log():
        run_async(_serve(Worker(*agents, sinks=sinks + exporters(args, sinks), **settings), bridges, args.json))


async def _serve(worker: Worker, bridges: Sequence[Any], as_json: bool) -> None:
    async with AsyncExitStack() as stack:
        await _start(worker)
        stack.push_async_callback(worker.stop)
        for bridge in bridges:
            note(f"A2A at {(await stack.enter_async_context(bridge)).address}")
        await _announce_and_serve(worker, as_json)


async def _start(worker: Worker) -> None:
    try:
        await worker.start()
    except ProtolinkError:
        raise
    except Exception as error:  # from a lifespan
        raise ProtolinkError(f"An agent did not start. {explain(error)}") from None


async def _announce_and_serve(worker: Worker, as_json: bool) -> None:
    serving = asyncio.create_task(worker.serve())
    await asyncio.sleep(0)  # from here on, a signal drains
    names, bus = [agent.name for agent in worker.agents], describe_bus(worker.settings)
    if as_json:
        print_json({"agents": names, "replica": worker.id, "bus": bus})
    else:
        print_text(f"Serving {', '.join(names)} on {bus} as replica {worker.id}")
    await serving
