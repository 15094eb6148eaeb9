"""`protolink-bus dev`."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from protolink_bridges import Bridge
from protolink_bus import Settings
from protolink_bus.errors import BusUnavailableError, UsageError
from protolink_cli.loading import check_target
from protolink_cli.local_server import local_server
from protolink_cli.options import add_json_option, path, port_number
from protolink_cli.processes import ended
from protolink_cli.reloading.reloader import Reloader
from protolink_cli.running import first, stop_signal
from protolink_cli.terminal.output import print_fields, print_json, stdout, styled
from protolink_studio.server import create_app, listen

T = TypeVar("T")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="FILE_OR_MODULE")
    add("--port", type=port_number, default=4222, help="the server's, on loopback; 0 for any (default %(default)s)")
    add("--dashboard-port", type=port_number, metavar="PORT", help="default 8765, or any if that is taken")
    add("--bridge-port", type=port_number, metavar="PORT", help="default 8000, or any if that is taken")
    add("--store", type=path, metavar="DIR", help="keep tasks here, and go on with them next time (default: keep none)")
    add_json_option(parser)


async def run(args: Namespace) -> None:
    for target in args.targets:
        check_target(target)
    for each in fields(Settings):  # the shell may be set up for another bus
        if not each.metadata["worker"] and each.name != "namespace":
            os.environ.pop(Settings.variable(each.name), None)
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(local_server(args.store, args.port))
        os.environ["NATS_URL"] = server.url
        bridge = await _open(stack, lambda port: Bridge(port=port), args.bridge_port, 8000)
        dashboard = await _open(stack, lambda port: listen(create_app(bus={}), port), args.dashboard_port, 8765)
        if args.json:
            print_json({"url": server.url, "dashboard": dashboard, "bridge": bridge.address}, line=True)
        else:
            kept = f"kept in {server.store}" if args.store else "forgotten when you stop with Ctrl-C"
            places = {"Bus": f"export NATS_URL={server.url}", "Dashboard": dashboard, "A2A": f"{bridge.address}/agents"}
            print_fields({**places, "Tasks": kept})
        reloader = Reloader(args.targets, partial(_show, args.json))
        if (status := await first(stop_signal(), ended(server.process), reloader.run())) is not None:
            raise BusUnavailableError(f"nats-server ended with status {status}.")


async def _open(
    stack: AsyncExitStack, serve: Callable[[int], AbstractAsyncContextManager[T]], chosen: int | None, usual: int
) -> T:
    if chosen is None:
        with suppress(UsageError):
            return await stack.enter_async_context(serve(usual))
    return await stack.enter_async_context(serve(chosen or 0))


def _show(as_json: bool, kind: str, value: Any) -> None:
    clock = (time.strftime("%H:%M:%S "), "dim")
    if as_json:
        print_json({"status": kind, "agents" if kind == "serving" else "error": value}, line=True)
    elif kind == "serving":
        stdout.print(styled(clock, (f"Serving {', '.join(value)}", "green")))
    else:
        then = "The last version that worked is still served." if kind == "failed" else "Tasks wait for your next save."
        stdout.print(styled(clock, (value, "red"), f"\n{then}"))
