"""`protolink-bus server`."""

import os
from argparse import ArgumentParser, Namespace

from protolink_bus.errors import BusUnavailableError
from protolink_cli.local_server import local_server
from protolink_cli.options import add_json_option, path, port_number
from protolink_cli.processes import ended
from protolink_cli.running import first, stop_signal
from protolink_cli.terminal.output import print_json, print_text


def configure(parser: ArgumentParser) -> None:
    store = os.path.join(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "protolink-bus", "server")
    parser.add_argument("--port", type=port_number, default=4222, help="on loopback; 0 for any (default %(default)s)")
    parser.add_argument("--store", type=path, default=store, metavar="DIR", help="its data (default %(default)s)")
    add_json_option(parser)


async def run(args: Namespace) -> None:
    async with local_server(args.store, args.port) as server:
        if args.json:
            print_json(
                {"url": server.url, "version": server.version, "store": str(server.store), "synced": server.synced}
            )
        else:
            safety = (
                "Every write is synced to disk."
                if server.synced
                else "This version cannot sync every write, so a power cut may lose the last two minutes. 2.10 can."
            )
            print_text(f"nats-server {server.version} is ready at {server.url}\nIts store is {server.store}\n{safety}")
        if (status := await first(stop_signal(), ended(server.process))) is not None:
            raise BusUnavailableError(f"nats-server ended with status {status}. Its log is {server.log}")
