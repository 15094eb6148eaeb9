"""The filters that `task list` and `task cancel` share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from protolink_bus import AgentClient, TaskState, TaskSummary
from protolink_cli.options import moment, tenant
from protolink_cli.terminal.output import STATE_STYLES, print_table
from protolink_cli.terminal.text import ago, brief

_NAMES = ("agent", "state", "session_id", "tenant", "since", "until")


def add_filters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "A TIME is so long ago (15m, 2h, 7d), or like 2027-01-31T09:00.")
    group.add_argument("--agent", metavar="A")
    group.add_argument("--state", choices=[str(state) for state in TaskState], metavar="STATE", help="%(choices)s")
    group.add_argument("--session", dest="session_id", metavar="S", help="the turns of this conversation")
    group.add_argument("--tenant", type=tenant, metavar="T", help="default: those of every tenant, and of none")
    group.add_argument("--since", type=moment, metavar="TIME", help="created then or later")
    group.add_argument("--until", type=moment, metavar="TIME", help="created before then")
    group.add_argument("--children", action="store_true", help="delegated tasks too, not only roots")


def filters(args: Namespace) -> dict[str, Any]:
    return {name: value for name in _NAMES if (value := getattr(args, name)) is not None}


async def matching(client: AgentClient, args: Namespace, **page: Any) -> list[TaskSummary]:
    found = await client.list_tasks(**filters(args), children=args.children, **page)
    if not found and args.agent is not None:
        await client.get_agent_card(args.agent)  # a mistyped name is no empty list
    return found


def print_tasks(tasks: list[TaskSummary]) -> None:
    has_tenants = any(each.context.tenant for each in tasks)
    rows: list[list[str | tuple[str, str]]] = []
    for each in tasks:
        whose = [each.context.tenant or ""] * has_tenants
        state = (f"{each.state} ({each.waiting})" if each.waiting else each.state, STATE_STYLES.get(each.state, ""))
        rows.append([each.id, *whose, each.agent, state, ago(each.created_at), brief(each.title)])
    print_table(("TASK", *["TENANT"] * has_tenants, "AGENT", "STATE", "CREATED", "REQUEST"), rows)
