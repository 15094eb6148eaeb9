"""`protolink-bus approvals list`."""

from argparse import ArgumentParser, Namespace

from protolink_cli.options import add_bus_options, add_json_option, connect, tenant
from protolink_cli.terminal.output import note, print_json, print_table, print_text, stdout
from protolink_cli.terminal.prompts import how_to_answer, show_request, summary
from protolink_cli.terminal.text import ago


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--task", metavar="ID", help="only those of this task and its descendants")
    parser.add_argument("--group", metavar="NAME", help="only the approvals that are this group's now")
    parser.add_argument("--tenant", type=tenant, metavar="T", help="only those of this tenant's tasks")
    parser.add_argument("--full", action="store_true", help="show each with all its arguments and its preview")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        if args.task is not None:
            await client.get_task(args.task)  # a mistyped id is no empty inbox
        requests = await client.inbox(args.task, group=args.group, tenant=args.tenant)
    if args.json:
        print_json(requests)
    elif not requests:
        whose = "" if args.tenant is None else f" of the tenant {args.tenant!r}"
        note(f"Nothing{whose} waits for {'a person' if args.group is None else f'the group {args.group!r}'}.")
    elif args.full:
        for request in requests:
            show_request(request, stdout, whole=True)
            print_text(f"{how_to_answer(request, args)}\n\n")
    else:
        table = [("REQUEST", "KIND", "TENANT", "AGENT", "GROUP", "ASKED", "WHAT")]
        for each in requests:
            whose, group = each.tenant or "", getattr(each, "group", None) or ""
            table.append((each.id, each.kind, whose, each.agent, group, ago(each.created_at), summary(each)))
        heading, *rows = zip(*(column for column in zip(*table, strict=True) if any(column[1:])), strict=True)
        print_table(heading, rows)
