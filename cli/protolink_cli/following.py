"""Following a task from a terminal until it ends, or needs a person who is not there."""

import asyncio
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, nullcontext
from typing import Any

from rich.console import Console

from protolink_bus import AgentClient, RunEvent, Task
from protolink_bus.errors import ConflictError, NotFoundError, WaitTimeoutError
from protolink_bus.mesh import status
from protolink_cli.options import add_json_option, hint, seconds
from protolink_cli.running import Exit, first, on_signal
from protolink_cli.terminal.output import note, print_json, print_text, stderr
from protolink_cli.terminal.prompts import Request, ask_person, at_terminal, how_to_answer, show_request
from protolink_cli.terminal.text import as_text
from protolink_cli.terminal.tree import TreeView

Answerer = Callable[[AgentClient, Request], Coroutine[Any, Any, bool]]
"""Answers a request, or gives False to leave it open."""

_REQUESTS = ("approval.required", "question.asked", "outcome.unknown")


def add_follow_options(parser: ArgumentParser) -> None:
    parser.add_argument("--quiet", "-q", action="store_true", help="do not show the tree as it runs")
    parser.add_argument("--no-input", action="store_true", help="never ask: exit with 3 if a person is needed")
    parser.add_argument("--timeout", type=seconds, metavar="TIME", help="stop waiting after this; the task goes on")
    add_json_option(parser)


def add_detach_option(parser: ArgumentParser) -> None:
    parser.add_argument("--detach", action="store_true", help="print the id once the task is stored, and leave")


async def follow_or_detach(client: AgentClient, task_id: str, args: Namespace) -> Exit:
    """All that `task submit` does once the task is stored."""
    if not args.detach:
        if not args.quiet:
            note((f"Task {task_id}", "dim"))
        return await follow_and_report(client, task_id, args)
    if args.json:
        print_json({"id": task_id})
    else:
        print_text(task_id)
    return Exit.COMPLETED


async def follow_and_report(client: AgentClient, task_id: str, args: Namespace, *, cancel: bool = True) -> Exit:
    """By the flags of `add_follow_options`."""
    answer = ask_person if at_terminal() and not args.no_input else None
    try:
        async with asyncio.timeout(args.timeout) as limit:
            task = await follow(client, task_id, answer=answer, quiet=args.quiet, cancel=cancel)
    except TimeoutError:
        if not limit.expired():
            raise
        later = hint(args, "task", "wait", task_id)
        raise WaitTimeoutError(f"The task has not ended after {args.timeout:g} s. It goes on: {later}") from None
    return report(task, args)


async def follow(
    client: AgentClient,
    task_id: str,
    *,
    answer: Answerer | None = None,
    on_event: Callable[[RunEvent], Awaitable[None]] | None = None,
    quiet: bool = False,
    cancel: bool = True,
    console: Console = stderr,
    view: TreeView | None = None,
    events: AsyncIterator[RunEvent] | None = None,
) -> Task:
    """Show the tree, and give the task once it has ended or a request is left open.

    With `cancel`, Ctrl-C cancels the task. `on_event` gets each event after it is shown. `events` are those of a
    `client.watch` that began before the task did, and so has its first tokens too.
    """
    view, interrupted = view or TreeView(console), asyncio.Event()

    async def watch() -> Task:
        async with nullcontext(events) if events else aclosing(client.events(task_id)) as stream:
            async for event in stream:
                if not quiet:
                    view.show(event)
                if on_event:
                    await on_event(event)
                if event.final and event.task_id == task_id:
                    break
                if event.type in _REQUESTS and (
                    request := await _open(client, task_id, event.payload["request"]["id"])
                ):
                    with nullcontext() if quiet else view.paused():
                        answered = answer and await _ask(client, request, answer)
                    if not answered and (task := await client.get_task(task_id)).requests:
                        return task
        return await client.get_task(task_id)

    with on_signal(signal.SIGINT, interrupted.set) if cancel else nullcontext(), nullcontext() if quiet else view:
        ending = await first(watch(), interrupted.wait(), _tell_of_absence(client, task_id, view, quiet))
    if isinstance(ending, Task):
        return ending
    note(("Ctrl-C: canceling the task, and all that it started.", "yellow"))
    try:
        return await client.cancel_task(task_id, "Interrupted with Ctrl-C.")
    except ConflictError:  # it ended first
        return await client.get_task(task_id)


def report(task: Task, args: Namespace | None = None, *, bus_lasts: bool = True) -> Exit:
    """Print the answer on stdout, or on stderr why there is none. Unless the `bus_lasts`, no command can tell more."""
    if args and args.json:
        print_json(describe(task))
    elif task.state == "completed" and task.result is not None:
        print_text(task.result)
    if task.requests:
        for request in task.requests:
            show_request(request)
            note(how_to_answer(request, args))
        note(("The task waits for a person. ", "yellow"), "Follow it again with: ", hint(args, "task", "wait", task.id))
    elif task.state != "completed":
        for artifact in task.artifacts:
            if artifact.kind == "partial":
                note(("Partial answer: ", "dim"), *(as_text(part.content) for part in artifact.parts))
        why = task.error or task.status_message or "Its worker has yet to stop it."
        ending = "failed" if task.state == "failed" else f"is {task.state}"
        note((f"The task {ending}: ", "red"), why)
        if task.state == "failed" and bus_lasts:
            note((f"Details: {hint(args, 'task', 'get', task.id)}", "dim"))
        elif task.failure and task.failure.traceback and not task.failure.code.islower():  # not one of our errors
            note((task.failure.traceback, "dim"))
    if task.may_have_happened:
        note((task.status_message or "", "yellow"))
    return Exit.of(task)


def describe(task: Task) -> dict[str, object]:
    """A task for `--json`: every field, even at its default, with its result and its error."""
    return {name: getattr(task, name) for name in (*Task.__struct_fields__, "result", "error")}


async def _open(client: AgentClient, task_id: str, request_id: str) -> Request | None:
    return next((each for each in await client.inbox(task_id) if each.id == request_id), None)


async def _ask(client: AgentClient, request: Request, answer: Answerer) -> bool:
    async def closed_elsewhere() -> None:
        while True:
            await asyncio.sleep(0.5)
            if not await _open(client, request.task_id, request.id):
                return

    try:
        return await first(answer(client, request), closed_elsewhere()) is not False
    except (ConflictError, NotFoundError) as error:
        note((str(error), "yellow"))
        return True


async def tell_of_delay(client: AgentClient, task_id: str) -> bool:
    """Say until when a task is delayed, if it is."""
    if due := status.submission_of(await status.locate(client.mesh, task_id)).due:
        note((f"The task is delayed until {due.astimezone():%Y-%m-%d %H:%M:%S %Z}.", "yellow"))
    return due is not None


async def _tell_of_absence(client: AgentClient, task_id: str, view: TreeView, quiet: bool) -> None:
    """A task that is delayed, or whose agent is down, has no events. So this says why nothing moves."""
    task, told = await client.get_task(task_id), set[str]()
    why = None if quiet or task.state.ended else task.status_message
    if why and await tell_of_delay(client, task_id):
        why = None
    while True:
        await asyncio.sleep(1)
        cards = await client.discover(down=True, hidden=True)
        down = {card.name for card in cards if not card.replicas} & {task.agent, *view.agents}
        for name in sorted(down - told):
            note((f"No worker is up for {name!r}. The task is kept until one is.", "yellow"))
        if why and not (down or view.agents):
            note((why, "yellow"))
        told, why = down, None
