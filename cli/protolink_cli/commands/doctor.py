"""`protolink-bus doctor`."""

from argparse import ArgumentParser, Namespace

from protolink_bus.doctor import diagnose
from protolink_cli.options import add_bus_options, add_json_option, bus_settings, seconds
from protolink_cli.running import Exit
from protolink_cli.terminal.output import print_json, stdout, styled

SUBJECTS_SHOWN = 5
_STYLES = {"ok": "green", "unknown": "dim", "warning": "yellow", "problem": "bold red"}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--monitor-url", metavar="URL", help="the server's monitoring port, which tells its sync setting and its room")
    add("--stuck-after", type=seconds, default=900, metavar="TIME", help="how long a task may be silent (default 15m)")
    add("--retention", type=seconds, metavar="TIME", help="that of the workers ($PROTOLINK_RETENTION, default 7d)")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    findings = await diagnose(monitor_url=args.monitor_url, stuck_after=args.stuck_after, **bus_settings(args))
    if args.json:
        print_json(findings)
    for each in () if args.json else findings:
        stdout.print(styled((f"{each.status:9}", _STYLES[each.status]), (f"{each.check:13}", "bold"), each.message))
        shown, rest = each.subjects[:SUBJECTS_SHOWN], len(each.subjects) - SUBJECTS_SHOWN
        for line in shown + [f"and {rest:,} more, which --json lists"] * (rest > 0):
            stdout.print(styled(" " * 22, (line, "dim")))
    return Exit.FAILED if any(each.status == "problem" for each in findings) else Exit.COMPLETED
