"""Showing what a task needs from a person, and taking the answer from the keyboard."""

import asyncio
import os
import select
import sys
import termios
from argparse import ArgumentTypeError, Namespace

from rich.console import Console
from rich.text import Text

from protolink_bus import AgentClient, ApprovalRequest, Question, UnknownOutcome
from protolink_bus.errors import UsageError
from protolink_cli.options import hint, json_object, json_value
from protolink_cli.terminal.output import note, preview_lines, stderr, styled
from protolink_cli.terminal.text import as_json, as_text, brief, call, plural

Request = ApprovalRequest | Question | UnknownOutcome

_LONG = 200
"""An argument longer than this is cut where there is a preview to read instead."""


def at_terminal() -> bool:
    """Whether a person is there to be asked."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


async def read_line(prompt: str) -> str | None:
    """None at Ctrl-D. Unlike `input`, this can be cancelled."""
    stderr.print(styled((prompt, "bold")), end="")
    typed = b""
    try:
        while not typed.endswith(b"\n"):
            if not select.select([sys.stdin], [], [], 0)[0]:
                await asyncio.sleep(0.02)
            elif more := os.read(sys.stdin.fileno(), 1):
                typed += more
            else:
                break
    finally:
        if not typed.endswith(b"\n"):
            stderr.print()
    return os.fsdecode(typed).strip() if typed else None


def summary(request: Request) -> str:
    return brief(request.prompt) if isinstance(request, Question) else call(request.action.name, request.action.payload)


def show_request(request: Request, console: Console = stderr, *, whole: bool = False) -> None:
    if isinstance(request, Question):
        title, lines = f"{request.agent} asks", preview_lines(request.prompt)
        if request.output_schema is not None:
            lines.append(styled(("the reply must fit: ", "dim"), as_json(request.output_schema)))
        lines += [styled((request.reason, "yellow"))] if request.reason else []
    elif isinstance(request, ApprovalRequest):
        title, lines = f"{request.agent} wants to run {request.action.name}", _action(request, whole)
        lines += [styled((request.reason, "yellow"))] if request.reason else []
        lines += [styled(("for ", "dim"), request.group)] if request.group else []
        for each in request.escalations:
            lines.append(styled((f"goes to {each.group} at {each.at.astimezone():%Y-%m-%d %H:%M:%S}", "dim")))
    else:
        title = f"{request.agent} was cut short in {request.action.name}. Did it happen?"
        lines = [*_action(request, whole), styled(("idempotency key: ", "dim"), request.idempotency_key)]
    if request.tenant:
        lines.append(styled(("tenant: ", "dim"), request.tenant))
    if request.expires_at:
        lines.append(styled((f"expires {request.expires_at.astimezone():%Y-%m-%d %H:%M:%S}", "dim")))
    edge = styled(("┃ ", "yellow"))
    console.print(
        Text("\n").join([styled(("┏ ", "yellow"), (brief(title, 400), "bold")), *(edge + each for each in lines)])
    )
    console.print(styled(("┗ ", "yellow"), (request.id, "dim")))


def _action(request: ApprovalRequest | UnknownOutcome, whole: bool) -> list[Text]:
    previews = [part for artifact in request.action.artifacts for part in artifact.parts]
    lines = []
    for name, value in request.action.payload.items():
        shown = as_json(value)
        if previews and not whole and len(shown) > _LONG:
            shown = f"{shown[:40]}… ({plural(len(shown), 'character')})"
        lines.append(styled((f"{brief(name)}: ", "dim"), shown))
    for part in previews:
        text = f"[{part.filename or part.media_type}]" if part.type == "file" else as_text(part.content)
        lines += [Text(), *preview_lines(text)]
    return lines


def how_to_answer(request: Request, args: Namespace | None) -> str:
    if isinstance(request, ApprovalRequest):
        return "\n".join(hint(args, "approvals", verdict, request.id) for verdict in ("approve", "deny"))
    if isinstance(request, Question):
        return hint(args, "task", "reply", request.id, "ANSWER")
    return f"{hint(args, 'task', 'settle', request.id)} --retry | --result JSON | --fail"


async def ask_person(client: AgentClient, request: Request) -> bool:
    """Show a request and send the answer. False if the person leaves it for later."""
    show_request(request)
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before it was shown is no answer to it
    if isinstance(request, ApprovalRequest):
        return await _approve(client, request)
    if isinstance(request, UnknownOutcome):
        return await _settle(client, request)
    while (answer := await read_line("Your answer (Ctrl-D for later): ")) is not None:
        try:
            if answer:
                await client.reply(request.id, answer)
                return True
        except UsageError as error:
            note((str(error), "yellow"))
    return False


async def is_confirmed(question: str) -> bool:
    """For what cannot be undone."""
    if not at_terminal():
        raise UsageError("This cannot be undone, and there is no terminal at which to ask. Add --yes.")
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    if not (is_sure := await _choose(f"{question} This cannot be undone.", "yes", "no") == "yes"):
        note("Nothing was removed.")
    return is_sure


async def _approve(client: AgentClient, request: ApprovalRequest) -> bool:
    choices = ["yes", "no", *(["edit"] if request.input_schema is not None else []), "show all", "later"]
    while (choice := await _choose("Approve?", *choices)) in ("edit", "show all"):
        if choice == "show all":
            show_request(request, whole=True)
        elif await _edit(client, request):
            return True
    if choice == "yes":
        await client.approve(request.id)
    elif choice == "no":
        await client.deny(request.id, reason=await read_line("Why? (Enter to skip) ") or None)
    return choice != "later"


async def _edit(client: AgentClient, request: ApprovalRequest) -> bool:
    if not (typed := await read_line("Approve with these arguments changed, as JSON (Enter to go back): ")):
        return False
    try:
        await client.approve(request.id, args=json_object(typed))
    except ArgumentTypeError as error:
        note(f"That is {error}")
    except UsageError as error:
        note((str(error), "yellow"))
    else:
        return True
    return False


async def _settle(client: AgentClient, request: UnknownOutcome) -> bool:
    while (choice := await _choose("Settle it:", "run again", "it happened", "fail", "later")) == "it happened":
        try:
            await client.settle(request.id, result=json_value(await read_line("Its result, as JSON: ") or ""))
            return True
        except ArgumentTypeError as error:
            note(f"That is {error}")
    if choice != "later":
        await client.settle(request.id, retry=choice == "run again", fail=choice == "fail")
    return choice != "later"


async def _choose(question: str, *choices: str) -> str:
    """There is no default, so a stray Enter decides nothing. Ctrl-D is the last choice."""
    prompt = f"{question} {', '.join(f'[{each[0]}]{each[1:]}' for each in choices)}: "
    while (typed := await read_line(prompt)) is not None:
        for choice in choices:
            if typed and choice.startswith(typed.lower()):
                return choice
    return choices[-1]
