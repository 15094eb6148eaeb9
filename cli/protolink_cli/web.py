"""What `dashboard` and `studio` share: they serve the same pages, and open on different ones."""

import os
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from typing import Any

from protolink_bus import Settings
from protolink_bus.telemetry import RunStore
from protolink_cli.options import add_bus_options, add_json_option, describe_bus, port_number
from protolink_cli.running import first, stop_signal
from protolink_cli.terminal.output import note, print_json, print_text
from protolink_studio.generate import generate
from protolink_studio.mesh.api import CONNECTION
from protolink_studio.server import create_app, listen

TOKEN = "PROTOLINK_DASHBOARD_TOKEN"


def add_web_options(parser: ArgumentParser) -> None:
    parser.add_argument("--open", action="store_true", help="open it in the browser")
    about = f"the address to listen on (default %(default)s); any but loopback asks for a token, ${TOKEN} or a new one"
    parser.add_argument("--host", default="127.0.0.1", help=about)
    parser.add_argument("--port", type=port_number, default=8765, help="0 for any (default %(default)s)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a name that a proxy gives it"
    )
    parser.add_argument("--run-store", metavar="FILE", help="a SQLite run store, whose runs Runs shows as its archive")
    parser.add_argument(
        "--table-prefix", default="protolink", metavar="NAME", help="that store's (default %(default)s)"
    )
    add_json_option(parser)
    add_bus_options(parser)


async def serve_pages(args: Namespace, settings: dict[str, Any], view: str = "", document: Any = None) -> None:
    """Until Ctrl-C or SIGTERM. A project that the Studio runs joins the same mesh."""
    archive = None if args.run_store is None else RunStore(args.run_store, table_prefix=args.table_prefix)
    if archive:
        await archive.list_tasks(limit=1)  # a wrong path is told now, not in the browser
    app = create_app(
        host=args.host,
        token=os.environ.get(TOKEN) or None,
        allowed_hosts=args.allow_host,
        bus=settings,
        archive=archive,
        document=document,
        generator=generate,
        environment={Settings.variable(name): str(value) for name, value in settings.items()},
    )
    async with listen(app, args.port, view) as url:
        note(f"The bus is {describe_bus(Settings.load(**settings))}. Ctrl-C stops the {view or 'dashboard'}.")
        if args.json:
            print_json({"url": url})
        else:
            print_text(url)
        if args.open:  # a browser that runs in the terminal returns only when it is closed
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        await first(stop_signal(), app[CONNECTION].watch())
