"""`protolink-bus agents`."""

from argparse import ArgumentParser, Namespace

from msgspec.structs import asdict

from protolink_bus import AgentCard
from protolink_bus.data.schedules import Schedule
from protolink_bus.errors import UsageError
from protolink_cli.options import add_bus_options, add_json_option, connect, hint
from protolink_cli.terminal.output import confirm, note, print_fields, print_json, print_table, stdout
from protolink_cli.terminal.schedules import describe, print_schedules
from protolink_cli.terminal.text import as_json, brief, plural


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "show", "remove", "schedules"), default="list")
    parser.add_argument("name", nargs="?", metavar="NAME", help="the agent to show, remove, or list schedules of")
    parser.add_argument("--role", help="list only agents with this role")
    parser.add_argument("--tag", action="append", default=[], help="list only agents with this tag")
    parser.add_argument("--skill", help="list only agents with this skill or tool")
    parser.add_argument("--all", action="store_true", help="list those that are not advertised too")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    if args.action != "schedules" and (args.name is None) != (args.action == "list"):
        raise UsageError("Write `agents`, `agents show NAME`, `agents remove NAME` or `agents schedules [NAME]`.")
    async with connect(args) as client:
        if args.action == "remove":
            await client.remove_agent(args.name)
            confirm("Removed", args.name, args.json)
        elif args.action == "show":
            card, schedules = await client.get_agent_card(args.name), await client.schedules(args.name)
            _show(card, await client.queue_depth(args.name), schedules, args.json)
        elif args.action == "schedules":
            print_schedules(await client.schedules(args.name), args.json)
        else:
            cards = await client.discover(role=args.role, tags=args.tag, skill=args.skill, down=True, hidden=args.all)
            _list(cards, args)
            names = {card.name for card in cards}
            if not args.json and (schedules := [each for each in await client.schedules() if each.agent in names]):
                stdout.print()
                print_schedules(schedules, json=False)


def _list(cards: list[AgentCard], args: Namespace) -> None:
    if args.json:
        print_json([asdict(card) for card in cards])
    elif not cards:
        note("No agents found. Serve some with: ", hint(args, "serve", "FILE"))
    else:
        rows = [(card.name, _replicas(card), card.version, brief(card.description, 200)) for card in cards]
        print_table(("AGENT", "REPLICAS", "VERSION", "DESCRIPTION"), rows)


def _replicas(card: AgentCard) -> tuple[str, str]:
    if card.outdated_replicas:
        return f"{len(card.replicas)} up, {len(card.outdated_replicas)} outdated", "yellow"
    return (f"{len(card.replicas)} up", "green") if card.replicas else ("down", "red")


def _show(card: AgentCard, queued: int, schedules: list[Schedule], json: bool) -> None:
    if json:
        print_json({**asdict(card), "queued": queued, "schedules": [asdict(each) for each in schedules]})
        return
    replicas = [f"{each} (serves an older card)" if each in card.outdated_replicas else each for each in card.replicas]
    skills = [
        f"{each.id}: {brief(each.description, 300)}".removesuffix(": ")
        + (f"\n  {as_json(each.input_schema)}" if each.input_schema else "")
        for each in card.skills
    ]
    print_fields(
        {
            "Agent": card.name,
            "Description": card.description,
            "Role": card.role,
            "Version": card.version,
            "Tags": ", ".join(card.tags),
            "Capabilities": ", ".join(name for name, has in card.capabilities.items() if has),
            "Replicas": "\n".join(replicas) or ("none is up", "red"),
            "Queue": plural(queued, "message"),
            "Schedules": "\n".join(map(describe, schedules)),
            "Skills": "\n".join(skills),
        }
    )
