"""`protolink-bus task get`."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from protolink_bus import AgentClient, RunContext, Task, Usage
from protolink_cli.following import describe
from protolink_cli.options import add_bus_options, add_json_option, connect
from protolink_cli.terminal.batches import Batch, Batches
from protolink_cli.terminal.output import STATE_STYLES, print_fields, print_json, print_table, print_text, stdout
from protolink_cli.terminal.prompts import how_to_answer, show_request
from protolink_cli.terminal.text import as_text, asked, brief, duration, plural

FAILURES_SHOWN, BATCHES_SHOWN = 3, 5


@dataclass
class Origin:
    """Where a failure began, as against the tasks that only passed it up."""

    task_id: str
    path: list[str]
    """The agents from the root down to it."""
    error: str | None
    traceback: str | None
    replica: str | None = None
    version: str | None = None


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    add_json_option(parser)
    add_bus_options(parser)


async def run(args: Namespace) -> None:
    async with connect(args) as client:
        tree = await client.get_tree(args.id)
        origins = await _origins(client, tree)
        batches = await _batches(client, args.id)
    task, total = tree[0], sum((each.usage or Usage() for each in tree), Usage())
    if args.json:
        descendants = [
            {"id": each.id, "parent": _parent(each), "agent": each.agent, "state": each.state, "error": each.error}
            for each in tree[1:]
        ]
        usages = {"usage": msgspec.structs.asdict(task.usage or Usage()), "tree_usage": msgspec.structs.asdict(total)}
        print_json({**describe(task), **usages, "descendants": descendants, "failures": origins, "batches": batches})
        return
    _print_task(task, total if len(tree) > 1 else None, batches)
    if len(tree) > 1:
        print()
        _print_tree(tree)
    for request in task.requests:
        print()
        show_request(request, stdout)
        print_text(how_to_answer(request, args))
    for origin in origins[:FAILURES_SHOWN]:
        print()
        _print_origin(origin)
    if rest := origins[FAILURES_SHOWN:]:
        print_text(f"\n{plural(len(rest), 'more task')} failed. `task get` takes their ids too.")


async def _origins(client: AgentClient, tree: list[Task]) -> list[Origin]:
    """The one that the top task failed of comes first."""
    failed = {task.id: task for task in tree if task.state in ("failed", "rejected")}
    blamed = {id: task.failure.attributes.get("task_id") for id, task in failed.items() if task.failure}
    blamed = {id: child for id, child in blamed.items() if child in failed and _parent(failed[child]) == id}
    culprit = tree[0].id
    while culprit in blamed:
        culprit = str(blamed[culprit])
    origins = {
        id: Origin(id, _path(task), task.error, task.failure.traceback if task.failure else None)
        for id, task in sorted(failed.items(), key=lambda item: item[0] != culprit)
        if id not in blamed
    }
    if origins:
        async with aclosing(client.events(tree[0].id, follow=False)) as events:
            async for event in events:
                if not (origin := origins.get(event.task_id)):
                    continue
                payload, ending = event.payload, failed[event.task_id].failure
                if event.type in ("task.status", "task.resumed") and "replica" in payload:
                    origin.replica, origin.version = payload["replica"], payload.get("version")
                elif event.type == "action.failed" and ending and payload["failure"]["message"] == ending.message:
                    origin.traceback = payload["failure"].get("traceback")  # the step's own, without its replay
    return list(origins.values())


async def _batches(client: AgentClient, task_id: str) -> list[Batch]:
    """Each map of the tree as it stands, the unfinished first."""
    maps = Batches()
    async with aclosing(client.events(task_id, follow=False)) as events:
        reports = (maps.read(event) async for event in events if event.type == "workflow.progress")
        newest = {(batch.key, batch.number): batch async for batch in reports}
    return sorted(newest.values(), key=maps.is_over)


def _parent(task: Task) -> str | None:
    return task.context.parent_run_id if task.context else None


def _path(task: Task) -> list[str]:
    return [*(task.context.agent_chain if task.context else ())] or [task.agent or ""]


def _print_task(task: Task, total: Usage | None, batches: list[Batch]) -> None:
    context = task.context or RunContext()
    budget = msgspec.to_builtins(context.budget) if context.budget else {}
    took = duration((task.updated_at - task.created_at).total_seconds()) if task.updated_at else None
    extras = [each for each in task.artifacts if each.kind != "result"]
    print_fields(
        {
            "Task": task.id,
            "Agent": task.agent,
            "State": (task.state, STATE_STYLES.get(task.state, "")),
            "Status": task.status_message,
            "Parent": _parent(task),
            "Tenant": context.tenant,
            "Priority": None if context.priority == "normal" else context.priority,
            "Session": context.session_id,
            "Workspace": context.workspace_uri,
            "Created": f"{task.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}",
            "Took": took if task.state.ended else None,
            "Request": asked(task.messages[-1].parts) if task.messages else None,
            "Progress": _progress(batches),
            "Budget": ", ".join(f"{name}={limit}" for name, limit in budget.items()),
            "Usage": _usage(task.usage or Usage()),
            "Tree usage": _usage(total) if total else None,
            "Artifacts": "\n".join(f"{each.name or each.kind}: {asked(each.parts)}" for each in extras),
            "Result": None if task.result is None else as_text(task.result),
            "Error": task.error,
        }
    )


def _progress(batches: list[Batch]) -> str:
    lines = [f"{each.agent}  {each}" for each in batches[:BATCHES_SHOWN]]
    if rest := batches[BATCHES_SHOWN:]:
        lines.append(f"and {len(rest):,} more, with {plural(sum(each.failed for each in rest), 'failed item')}")
    return "\n".join(lines)


def _usage(usage: Usage) -> str:
    counts = plural(usage.steps, "step"), plural(usage.llm_calls, "model call"), plural(usage.tool_calls, "tool call")
    return f"{', '.join(counts)}, {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"


def _print_tree(tree: list[Task]) -> None:
    children = defaultdict(list)
    for task in tree[1:]:
        children[_parent(task)].append(task)
    rows, pending = [], [(tree[0], 0)]
    while pending:
        task, depth = pending.pop()
        pending += [(child, depth + 1) for child in reversed(children[task.id])]
        what = brief(task.error) if task.error else asked(task.messages[-1].parts if task.messages else [])
        rows.append((f"{'  ' * depth}{task.agent}", (task.state, STATE_STYLES.get(task.state, "")), task.id, what))
    print_table(("AGENT", "STATE", "TASK", "REQUEST OR ERROR"), rows)


def _print_origin(origin: Origin) -> None:
    print_fields(
        {
            "Failed in": (" → ".join(origin.path), "red"),
            "Task": origin.task_id,
            "Replica": origin.replica,
            "Code version": origin.version,
            "Error": origin.error,
        }
    )
    if origin.traceback:
        print_text(origin.traceback)
