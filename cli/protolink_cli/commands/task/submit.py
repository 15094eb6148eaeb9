"""`protolink-bus task submit`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import webencodings

from protolink_bus import Budget, RunContext, Task
from protolink_bus.errors import UsageError
from protolink_cli.following import add_follow_options, follow_and_report
from protolink_cli.options import add_bus_options, connect, count, json_value, seconds
from protolink_cli.running import Exit, run_async
from protolink_cli.terminal.output import note, print_json, print_text

MAX_STDIN = 64 * 2**20


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads it from stdin")
    parser.add_argument("--tool", metavar="NAME", help="call this tool, with no model in between")
    parser.add_argument("--args", type=json_value, metavar="JSON", help="the tool's arguments, as an object")
    parser.add_argument("--id", default="", help="the same id submitted again is the same task")
    parser.add_argument("--session", metavar="S", help="the conversation that this is a turn of")
    parser.add_argument("--workspace", metavar="DIR_OR_URI", help="the context's workspace_uri")
    parser.add_argument("--detach", action="store_true", help="print the id once the task is stored, and leave")
    add_follow_options(parser)
    budget = parser.add_argument_group("the budget of the whole tree")
    for name in Budget.__struct_fields__:
        kind, shown = (seconds, "TIME") if name.endswith("seconds") else (count, "N")
        budget.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=shown)
    add_bus_options(parser)


def run(args: Namespace) -> Exit:
    return run_async(_submit(_task(args), args))  # stdin is read first, where Ctrl-C can stop that


async def _submit(task: Task, args: Namespace) -> Exit:
    async with connect(args) as client:
        task_id = await client.submit(args.agent, task)
        if not args.detach:
            if not args.quiet:
                note((f"Task {task_id}", "dim"))
            return await follow_and_report(client, task_id, args)
        if args.json:
            print_json({"id": task_id})
        else:
            print_text(task_id)
        return Exit.COMPLETED


def _task(args: Namespace) -> Task:
    limits = {name: value for name in Budget.__struct_fields__ if (value := getattr(args, name)) is not None}
    context = RunContext(
        session_id=args.session, workspace_uri=_uri(args.workspace), budget=Budget(**limits) if limits else None
    )
    options: dict[str, Any] = {"id": args.id, "context": context}
    if (args.prompt is None) == (args.tool is None):
        raise UsageError("Give either a prompt (- for stdin) or --tool NAME.")
    if args.args is not None and (args.tool is None or not isinstance(args.args, dict)):
        raise UsageError("""--args goes with --tool, and is a JSON object, such as '{"path": "a.py"}'.""")
    if args.tool is not None:
        return Task.create_tool_call(args.tool, args.args, **options)
    if not (prompt := _read_stdin() if args.prompt == "-" else args.prompt).strip():
        raise UsageError("The prompt is empty.")
    return Task.create_infer(prompt, **options)


def _read_stdin() -> str:
    if len(data := sys.stdin.buffer.read(MAX_STDIN + 1)) > MAX_STDIN:
        raise UsageError(f"The prompt on stdin is longer than {MAX_STDIN >> 20} MiB.")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise UsageError(f"The prompt on stdin is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError("The prompt on stdin is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").rstrip("\n")


def _uri(workspace: str | None) -> str | None:
    if workspace is None or "://" in workspace:
        return workspace
    if not (folder := Path(workspace).expanduser()).is_dir():
        raise UsageError(f"The workspace {workspace!r} is not a folder. For one elsewhere, give a URI.")
    return folder.resolve().as_uri()
