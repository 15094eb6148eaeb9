"""`protolink-bus dashboard`."""

import webbrowser
from argparse import ArgumentParser, Namespace
from pathlib import Path

from protolink_cli.options import bus_settings, connect
from protolink_cli.terminal.output import note
from protolink_cli.web import add_web_options, serve_pages
from protolink_studio.mesh import take_snapshot
from protolink_studio.page import static_page


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE.html", help="write a snapshot as one file, and exit")
    add_web_options(parser)


async def run(args: Namespace) -> None:
    if args.output is None:
        await serve_pages(args, bus_settings(args))
        return
    async with connect(args) as client:
        snapshot = await take_snapshot(client)
    args.output.write_text(static_page(snapshot), "utf-8")
    note(f"Wrote {args.output}. It holds the prompts and results of the newest runs: share it with care.")
    if args.open:
        webbrowser.open(args.output.absolute().as_uri())
