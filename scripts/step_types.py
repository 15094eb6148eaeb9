"""Writes the overloads of `run.step`: `python -m scripts.step_types`."""

import subprocess
import sys
from pathlib import Path

OPTIONS = {
    "idempotent": "bool",
    "capabilities": "Sequence[str]",
    "retry": "RetryPolicy",
}
"""The keywords that `run.step` takes as its own. Import a new one's type in `_HEAD`."""

PATH = Path(__file__).parents[1] / "protolink_bus/run/step_types.py"
_POSITIONAL = "ABCDE"
_HEAD = '''"""`run.step` as a type checker sees it. `python -m scripts.step_types` writes this file.

A ParamSpec admits no keyword beside its own. So a call that has both our options and the function's keywords takes an
overload for its number of positional arguments, in which `_` keeps a further one from passing for an option.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate, Never, ParamSpec, Protocol, TypeVar, TypeVarTuple, cast, overload

from protolink_bus.backoff import RetryPolicy

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
'''
_TAIL = """

def typed_step(method: Callable[..., Any]) -> StepMethod:
    return cast(StepMethod, method)
"""


def _parameters():
    """The function's, and those of the call after it."""
    options = ", ".join(f"{name}: {kind} = ..." for name, kind in OPTIONS.items())
    yield "P", "/, *args: P.args, **kwargs: P.kwargs"
    yield "[*Ts]", f"/, *args: *Ts, {options}"
    for count in range(len(_POSITIONAL) + 1):
        kinds = _POSITIONAL[:count]
        given = "".join(f"{each.lower()}: {each}, " for each in kinds)
        takes = f"Concatenate[{', '.join(kinds)}, P]" if kinds else "P"
        yield takes, f"{given}_: Never = ..., /, {options}, *args: P.args, **kwargs: P.kwargs"


def source():
    lines = [
        _HEAD + "\n".join(f'{each} = TypeVar("{each}")' for each in f"T{_POSITIONAL}"),
        "class StepMethod(Protocol):",
    ]
    for takes, rest in _parameters():
        for gives in "Awaitable[T]", "T":
            lines += [
                "    @overload",
                f"    async def __call__(self, name: str, function: Callable[{takes}, {gives}], {rest}) -> T: ...",
            ]
    return formatted("\n".join(lines) + _TAIL, PATH)


def formatted(text, path):
    """As `make lint` wants it."""
    for command in ["check", "--quiet", "--select", "I,F401", "--fix"], ["format"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(path), "-"]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True).stdout
    return text


if __name__ == "__main__":
    PATH.write_text(source())
