"""The `protolink-bus` command. Until a command is chosen, this imports next to nothing."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import takewhile
from typing import Any

from protolink_cli.commands import COMMANDS

EPILOG = """\
--url or NATS_URL names the bus. `protolink-bus COMMAND --help` tells more.
exit status: 0 completed, 1 failed or canceled, 2 wrong usage, 3 waiting for a person, 4 bus unreachable"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        command="",
        prog="protolink-bus",
        description="A durable runtime for AI agents on NATS.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action="store_true", help="show the version and exit")
    try:
        args, extra = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:  # while a command loads, or reads stdin
        return 130
    if extra:  # not shown, as one may be a secret
        args.parser.error("too many arguments, or an unknown option. Put text with spaces in quotes.")
    if args.version:
        from importlib.metadata import version

        print(f"protolink-bus {version('protolink-bus')}")
        return 0
    if "run" not in args:
        args.parser.print_help(sys.stderr)
        return 2

    from protolink_cli.running import run_command

    return run_command(args.run, args)


class _Parser(argparse.ArgumentParser):
    """The parser of one command, or of a group of them. It learns its arguments when it is first used."""

    def __init__(self, command: str | None = None, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._command = command
        self.set_defaults(parser=self)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        command, self._command = self._command, None
        if command is None:
            return super().parse_known_args(args, namespace)
        if members := [name for name in COMMANDS if name.rpartition(" ")[0] == command]:
            choices = self.add_subparsers(title="commands", metavar="COMMAND")
            for name in members:
                choices.add_parser(name.split()[-1], command=name, help=COMMANDS[name], description=COMMANDS[name])
            return super().parse_known_args(_options_last(list(args)), namespace)
        module = import_module(f"protolink_cli.commands.{command.replace(' ', '.')}")
        module.configure(self)
        self.set_defaults(run=module.run)
        if self._subparsers:
            return super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in takewhile("--".__ne__, args)):
            if flag.startswith("--") and " " not in flag and flag not in self._option_string_actions:
                self.error(f"there is no option {flag}")  # before its value is mistaken for an argument, and quoted
        return self.parse_known_intermixed_args(args, namespace)  # as in `submit AGENT --session S PROMPT`


def _options_last(words: list[str]) -> list[str]:
    """Let the options of a command stand before its name too, as in `protolink-bus --url U task list`."""
    first = 0
    while first < len(words) and words[first].startswith("--") and words[first] not in ("--help", "--version"):
        first += 1 if "=" in words[first] or words[first] == "--json" else 2
    return words[first:] + words[:first] if first < len(words) else []
