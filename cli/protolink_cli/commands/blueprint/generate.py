"""`protolink-bus blueprint generate`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from protolink_cli.options import add_json_option
from protolink_cli.terminal.output import note, print_json
from protolink_studio.blueprint import load_blueprint
from protolink_studio.generate import generate


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    add_json_option(parser)


def run(args: Namespace) -> None:
    code = generate(load_blueprint(args.file))
    if args.json:
        print_json(asdict(code))
        return
    for warning in code.warnings:
        note(("warning: ", "yellow"), str(warning))
    sys.stdout.buffer.write(code.source.encode())  # Python source is UTF-8, whatever the terminal is
