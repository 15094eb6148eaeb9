"""`protolink-bus task submit`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from protolink_bus import Budget, RunContext, Task
from protolink_bus.data.context import PRIORITIES
from protolink_bus.errors import UsageError
from protolink_cli.following import add_detach_option, add_follow_options, follow_or_detach, tell_of_delay
from protolink_cli.options import add_bus_options, connect, count, json_value, path, seconds, tenant, text_or_stdin
from protolink_cli.running import Exit


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("prompt", nargs="?", type=text_or_stdin, metavar="PROMPT", help="- reads it from stdin")
    parser.add_argument("--tool", metavar="NAME", help="call this tool, with no model in between")
    parser.add_argument("--args", type=json_value, metavar="JSON", help="the tool's arguments, as an object")
    busy = "what to do if the conversation has a turn under way (default %(default)s)"
    parser.add_argument("--if-busy", choices=("queue", "steer", "interrupt", "reject"), default="queue", help=busy)
    parser.add_argument("--id", default="", help="the same id submitted again is the same task")
    parser.add_argument("--session", metavar="S", help="the conversation that this is a turn of")
    parser.add_argument("--tenant", type=tenant, metavar="T", help="the customer that the whole tree works for")
    parser.add_argument("--priority", choices=PRIORITIES, default="normal", help="default %(default)s")
    parser.add_argument("--delay", type=seconds, metavar="TIME", help="start it after this, such as 90s, 15m or 7d")
    parser.add_argument("--workspace", metavar="DIR_OR_URI", help="the context's workspace_uri")
    add_detach_option(parser)
    add_follow_options(parser)
    budget = parser.add_argument_group("the budget of the whole tree")
    for name in Budget.__struct_fields__:
        kind, shown = (seconds, "TIME") if name.endswith("seconds") else (count, "N")
        budget.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=shown)
    add_bus_options(parser)


async def run(args: Namespace) -> Exit:
    task = _task(args)
    async with connect(args) as client:
        task_id = await client.submit(args.agent, task, if_busy=args.if_busy, delay=args.delay)
        if args.delay and args.detach and not args.quiet:  # following tells of it otherwise
            await tell_of_delay(client, task_id)
        return await follow_or_detach(client, task_id, args)


def _task(args: Namespace) -> Task:
    limits = {name: value for name in Budget.__struct_fields__ if (value := getattr(args, name)) is not None}
    context = RunContext(
        session_id=args.session,
        tenant=args.tenant,
        priority=args.priority,
        workspace_uri=_uri(args.workspace),
        budget=Budget(**limits) if limits else None,
    )
    options: dict[str, Any] = {"id": args.id, "context": context}
    if (args.prompt is None) == (args.tool is None):
        raise UsageError("Give either a prompt (- for stdin) or --tool NAME.")
    if args.args is not None and (args.tool is None or not isinstance(args.args, dict)):
        raise UsageError("""--args goes with --tool, and is a JSON object, such as '{"path": "a.py"}'.""")
    if args.tool is not None:
        return Task.create_tool_call(args.tool, args.args, **options)
    if not args.prompt.strip():
        raise UsageError("The prompt is empty.")
    return Task.create_infer(args.prompt, **options)


def _uri(workspace: str | None) -> str | None:
    if workspace is None or "://" in workspace:
        return workspace
    if not (folder := path(workspace)).is_dir():
        raise UsageError(f"The workspace {workspace!r} is not a folder. For one elsewhere, give a URI.")
    return folder.resolve().as_uri()
