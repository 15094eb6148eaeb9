"""`protolink-bus task replay`. It runs in this process and on its main thread, as a debugger needs."""

import pdb
import traceback
from argparse import ArgumentParser, Namespace
from pathlib import Path

from protolink_bus import RunEvent
from protolink_bus.errors import UsageError
from protolink_bus.rehearsal import Rehearsal, load_tree, replay
from protolink_cli.loading import load_agents, starting_agents
from protolink_cli.options import add_json_option
from protolink_cli.running import Exit, run_async
from protolink_cli.terminal.output import STATE_STYLES, note, print_json, print_table, print_text
from protolink_cli.terminal.text import brief


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="TREE_FILE", help="written by `task export`")
    parser.add_argument("targets", nargs="+", metavar="FILE_OR_MODULE", help="the code, as for `serve`")
    parser.add_argument("--pdb", action="store_true", help="open the debugger where the failure began")
    add_json_option(parser)


def run(args: Namespace) -> Exit:
    try:
        events = load_tree(args.file.read_bytes())
    except (OSError, UsageError) as error:
        raise UsageError(f"Cannot replay {args.file}. {getattr(error, 'strerror', error)}") from None
    agents = load_agents(args.targets)
    with starting_agents():
        found = run_async(replay(events, *agents))
    skipped = ", ".join(sorted({each.agent_name for each in events} - {each.agent for each in found}))
    if not found:
        raise UsageError(f"The code has none of the tree's agents: {skipped}.")
    if skipped:
        note(f"Not in this code, so not replayed: {skipped}.")
    recorded = {each.task_id: each.payload["state"] for each in events if each.final}
    rows = [_row(each, recorded.get(each.task_id, "unfinished")) for each in found]
    origin = _origin(found)
    if args.json:
        print_json(rows)
    else:
        print_table(("AGENT", "TASK", "RECORDED", "REPLAYED", "RESULT OR ERROR"), map(_cells, found, rows))
        if origin:
            print_text(f"\n{_traceback(origin, events)}")
    if args.pdb and origin and origin.error:
        pdb.post_mortem(origin.error.__traceback__)
    return Exit.FAILED if found[0].error or any(each.mismatch for each in found) else Exit.COMPLETED


def _row(task: Rehearsal, recorded: str) -> dict[str, object]:
    state = "mismatch" if task.mismatch else task.state if task.state.ended else "unfinished"
    error = task.mismatch or (task.error and f"{type(task.error).__name__}: {task.error}")
    known = {"task_id": task.task_id, "agent": task.agent, "recorded": recorded}
    return {**known, "replayed": state, "result": task.result, "error": error}


def _cells(task: Rehearsal, row: dict[str, object]) -> list[str | tuple[str, str]]:
    states = [(str(row[key]), STATE_STYLES.get(str(row[key]), "")) for key in ("recorded", "replayed")]
    said = row["error"] or (task.result if task.state.ended else "It came to a step with no recorded result.")
    return [task.agent, task.task_id, *states, brief(said, 300)]


def _origin(found: list[Rehearsal]) -> Rehearsal | None:
    """The first task that failed, or the descendant whose failure it only passed up."""
    failed = {each.task_id: each for each in found if each.error}
    origin = failed.pop(next(iter(failed))) if failed else None
    while origin and (child := failed.pop(getattr(origin.error, "task_id", ""), None)):
        origin = child
    return origin


def _traceback(task: Rehearsal, events: list[RunEvent]) -> str:
    """A step's body does not run in a replay, so its own frames are only in the record."""
    failures = (each.payload.get("failure") for each in events if each.task_id == task.task_id and each.step)
    for failure in filter(None, failures):
        if failure["message"] == str(task.error) and failure.get("traceback"):
            return f"A step of {task.agent} failed, as recorded:\n{failure['traceback']}"
    return f"{task.agent} failed:\n{''.join(traceback.format_exception(task.error))}"
