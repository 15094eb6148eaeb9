"""`protolink-bus serve`."""

import asyncio
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from protolink_bus import AgentClient, Worker
from protolink_bus.rehearsal import check_waiting_tasks
from protolink_bus.telemetry import Log
from protolink_cli.loading import load_agents, load_bridges, load_sinks, starting_agents
from protolink_cli.options import add_bus_options, add_json_option, bus_settings, describe_bus, port_number
from protolink_cli.running import Exit, run_async
from protolink_cli.sinks import add_sink_options, chosen_log, exporters
from protolink_cli.terminal.output import note, print_json, print_table, print_text
from protolink_cli.terminal.text import brief, plural


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="FILE_OR_MODULE")
    parser.add_argument("--check", action="store_true", help="serve nothing: list the tasks that this code would break")
    about = "serve /healthz, /readyz and /metrics on this port; 0 for any"
    parser.add_argument("--health-port", type=port_number, metavar="PORT", help=about)
    parser.add_argument("--health-host", default="127.0.0.1", metavar="HOST", help="default %(default)s")
    add_json_option(parser)
    add_sink_options(parser)
    add_bus_options(parser, worker=True)


def run(args: Namespace) -> Exit:
    # Loaded before there is an event loop, as a script would be.
    agents, settings = load_agents(args.targets), bus_settings(args)
    if args.check:
        with starting_agents():
            return run_async(_check(agents, settings, args.json))
    sinks = [*load_sinks(args.targets), *filter(None, [chosen_log(args)])]
    bridges = [make(**settings) for make in load_bridges(args.targets)]
    with nullcontext() if any(isinstance(each, Log) for each in sinks) else Log():
        run_async(_serve(Worker(*agents, sinks=sinks + exporters(args, sinks), **settings), bridges, args))
    return Exit.COMPLETED


async def _check(agents: Sequence[Any], settings: dict[str, Any], as_json: bool) -> Exit:
    async with AgentClient(**settings) as client:  # on the wrong bus, nothing would break
        known = {card.name for card in await client.discover(down=True, hidden=True)}
    if new := [each.name for each in Worker(*agents, **settings).agents if each.name not in known]:
        note(f"Not registered on {describe_bus(client.settings)}: {', '.join(new)}.")
    broken = await check_waiting_tasks(*agents, **settings)
    if as_json:
        print_json([{"task_id": each.task_id, "agent": each.agent, "reason": each.mismatch} for each in broken])
    elif broken:
        print_table(
            ("TASK", "AGENT", "WHY"), [(each.task_id, each.agent, brief(each.mismatch, 400)) for each in broken]
        )
    note(f"This code would break {plural(len(broken), 'unfinished task') if broken else 'no unfinished task'}.")
    return Exit.FAILED if broken else Exit.COMPLETED


async def _serve(worker: Worker, bridges: Sequence[Any], args: Namespace) -> None:
    async with AsyncExitStack() as stack:
        if args.health_port is not None:
            from protolink_bus.health import Health

            health = await stack.enter_async_context(Health(worker, host=args.health_host, port=args.health_port))
            note(f"Health at {health.address}")
        with starting_agents():
            await worker.start()
        stack.push_async_callback(worker.stop)
        for bridge in bridges:
            note(f"A2A at {(await stack.enter_async_context(bridge)).address}")
        await _announce_and_serve(worker, args.json)


async def _announce_and_serve(worker: Worker, as_json: bool) -> None:
    serving = asyncio.create_task(worker.serve())
    await asyncio.sleep(0)  # from here on, a signal drains
    names, bus = [agent.name for agent in worker.agents], describe_bus(worker.settings)
    if as_json:
        print_json({"agents": names, "replica": worker.id, "bus": bus})
    else:
        print_text(f"Serving {', '.join(names)} on {bus} as replica {worker.id}")
    await serving
