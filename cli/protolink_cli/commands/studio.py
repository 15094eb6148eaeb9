"""`protolink-bus studio`."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack

from protolink_bus import Settings
from protolink_bus.errors import BusUnavailableError
from protolink_cli.local_server import find_server, local_server, why_no_server
from protolink_cli.options import bus_settings, connect
from protolink_cli.terminal.output import note
from protolink_cli.web import add_web_options, serve_pages
from protolink_studio.blueprint import read_document


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a blueprint to open")
    add_web_options(parser)


async def run(args: Namespace) -> None:
    settings, document = bus_settings(args), None if args.file is None else read_document(args.file)
    async with AsyncExitStack() as stack:
        if not (args.url or os.environ.get(Settings.variable("url")) or await _bus_answers(args)):
            if find_server():
                settings["url"] = url = (await stack.enter_async_context(local_server())).url
                note(
                    f"No bus answers at {Settings.url}, so a private one runs at {url}. Its tasks end with the Studio."
                )
            else:
                note(f"You can edit and generate, but Run needs a bus, and {why_no_server()}")
        await serve_pages(args, settings, "studio", document)


async def _bus_answers(args: Namespace) -> bool:
    try:
        async with connect(args):
            return True
    except BusUnavailableError:
        return False
