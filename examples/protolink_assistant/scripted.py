"""Offline stand-ins for the two models. They know one job: adding the missing docstrings to the files named.

Like a real model, each is a function of the messages that it is sent. It keeps no state and reads no file.
"""

import json
import re
from collections.abc import Generator
from typing import Any, TypeVar

from protolink_assistant import docstrings
from protolink_bus.llm import ChatMessage

T = TypeVar("T")
Action = dict[str, Any]
Script = Generator[Action, str, T]
"""Yields actions, and is sent their results."""

_FILE_NAME = re.compile(r"""(?<!\w)(["'`])([^"'`\n]{1,300}\.pyi?)\1|(?<![\w./~-])([\w./~-]+\.pyi?)\b""")
_SOURCE_FOLLOWS = "\nThe file:\n"


class _GiveUp(Exception):
    pass


def orchestrate(messages: list[ChatMessage]) -> Action:
    """Play the script through the results so far, and give its next action."""
    turn = max(at for at, message in enumerate(messages) if message.role == "user" and not message.call_id)
    script = _carry_out(messages[turn].content)
    try:
        action = next(script)
        for message in messages[turn + 1 :]:
            if message.call_id:
                text = message.content.partition("\n")[2]
                action = script.throw(_GiveUp(text)) if message.is_error else script.send(text)
    except StopIteration as end:
        return {"type": "final", "content": end.value}
    except _GiveUp as why:
        return {"type": "final", "content": f"I changed nothing. {why}"}
    return action


def plan(messages: list[ChatMessage]) -> Action:
    source = messages[-1].content.partition(_SOURCE_FOLLOWS)[2]
    try:
        steps = [f"Line {line}, {name}: {text}" for line, name, text in docstrings.missing(source)]
    except (SyntaxError, ValueError, RecursionError) as error:
        return {"type": "final", "content": f"It is not valid Python: {error}."}
    summary = f"Missing docstrings: {len(steps)}." if steps else "No function or class lacks a docstring."
    return {"type": "final", "content": "\n".join([summary, *steps])}


def _carry_out(request: str) -> Script[str]:
    names = list(dict.fromkeys(quoted or bare for _, quoted, bare in _FILE_NAME.findall(request)))
    if not names or not re.search(r"doc[ -]?string|\bdocument", request, re.IGNORECASE):
        raise _GiveUp(
            "I am a scripted model, and can only add missing docstrings: try 'Add docstrings to app.py'. "
            "For anything else, pick a real model with --llm or LLM_PROVIDER."
        )
    entries = json.loads((yield _coder("list_directory", path=".")))["entries"]
    reports = []
    for name in names:
        try:
            path = name if "/" in name or name in entries else (yield from _find(name))
            reports.append((yield from _document(path)))
        except _GiveUp as why:
            reports.append(f"I left {name} as it was. {why}")
    return "\n".join(reports)


def _find(name: str) -> Script[str]:
    found = json.loads((yield _coder("search_in_files", pattern="def ", glob=name)))
    paths = list(dict.fromkeys(match["path"] for match in found["matches"]))
    if len(paths) > 1:
        raise _GiveUp(f"Several files have that name. Say which: {', '.join(paths)}.")
    if not paths:
        raise _GiveUp("I found no file of that name with a function in it. Give its path.")
    return str(paths[0])


def _document(path: str) -> Script[str]:
    source = yield from _read(path)
    prompt = f"Plan the missing docstrings of {path}.{_SOURCE_FOLLOWS}{source}"
    answer = yield {"type": "agent_call", "agent": "planner", "action": "infer", "prompt": prompt}
    if not (steps := re.findall(r"^Line (\d+), (\S+): (.+)$", answer, re.MULTILINE)):
        raise _GiveUp(answer)
    new = docstrings.insert(source, {int(line): text for line, _, text in steps})
    yield _coder("write_file", path=path, content=new)
    try:
        check = "and read it back" if (yield from _read(path)) == new else "but it has changed again since"
    except _GiveUp as why:
        check = f"but could not read it back ({why})"
    count = f"{len(steps)} docstring{'s' * (len(steps) > 1)}"
    return f"I added {count} to {path}, {check}."


def _read(path: str) -> Script[str]:
    """A file's text, without its line numbers, over as many pages as it takes."""
    lines: list[str] = []
    page = yield _coder("read_file", path=path)
    while True:
        if re.search(r" \[This line has \d+ more characters\.\]$", page, re.MULTILINE):
            raise _GiveUp("It has a line too long to read whole.")
        rows = page.split("\n") if page else []
        more = re.fullmatch(r"\[The file has .* start_line=(\d+)\.\]", rows[-1]) if rows else None
        for row in rows[:-1] if more else rows:
            number, _, line = row.partition("\t")
            if number != str(len(lines) + 1):
                raise _GiveUp("I was not shown all of it.")
            lines.append(f"{line}\n")
        if not more:
            return "".join(lines)
        page = yield _coder("read_file", path=path, start_line=int(more[1]))


def _coder(tool: str, **args: Any) -> Action:
    return {"type": "agent_call", "agent": "coder", "action": "tool_call", "tool": tool, "args": args}
