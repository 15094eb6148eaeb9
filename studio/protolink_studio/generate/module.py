"""The whole module: its parts, set into the template."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from keyword import iskeyword
from string import Template

from ..blueprint import Blueprint, Problem, Wiring, find_warnings
from ..blueprint.names import slug
from .agents import write_agents
from .flows import write_flows
from .python import Call, docstring, statement
from .scope import Scope
from .services import write_bridges, write_sinks, write_token_checks

_HELPERS = {
    "secret": """\
def secret(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        raise ProtolinkError(f"Set the environment variable {variable}.")
    return value""",
    "check_token": '''\
def check_token(variable: str, rules: JWT) -> None:
    """An agent may call one that asks for a token only if its own would pass."""
    try:
        jwt.decode(
            secret(variable),
            rules.secret or "",
            [rules.algorithm or "HS256"],
            issuer=rules.issuer,
            audience=rules.audience,
            leeway=rules.leeway,
        )
    except jwt.PyJWTError as error:
        raise ProtolinkError(f"The token in {variable} is refused: {error}.") from None''',
    "output_of": '''\
def output_of(task: Task) -> str:
    """What the last step gave, in lower case and without outer spaces."""
    return task.prompt.strip().casefold()''',
    "unchanged": '''\
def unchanged(value: object) -> object:
    """Stands in for the members of an empty flow."""
    return value''',
}
_OPEN_BRIDGES = """\
    for make in bridges:
        bridge = await running.enter_async_context(make(url=URL))
        print("A2A at", bridge.address, file=sys.stderr)
"""
# A script's folder comes first on the path, so its name must hide nothing that the runtime imports.
_PACKAGES = {"aiohttp", "anthropic", "httpx", "mcp", "msgspec", "nats", "ollama", "openai", "pydantic", "google"}
_PACKAGES |= {"jwt"} | {f"protolink_{each}" for each in ("bus", "bridges", "cli", "studio")} | sys.stdlib_module_names


@dataclass(frozen=True)
class Generated:
    """A blueprint as a Python module, with all its warnings."""

    filename: str
    source: str
    warnings: Sequence[Problem] = ()


def generate(blueprint: Blueprint) -> Generated:
    wiring = Wiring(blueprint)
    scope = Scope(wiring)
    scope.used |= {"Agent", "AgentClient", "EventSink", "Flow", "ProtolinkError", "Task", "Worker"}
    blocks = ["\n".join(write_token_checks(scope)), *write_agents(scope), *write_flows(scope)]
    blocks.append("\n".join([*write_sinks(scope), *write_bridges(scope)]))
    tables = {"agents": wiring.agents.keys(), "flows": wiring.flows.keys()}
    blocks.append(
        "\n".join(
            statement("", Call(f"{table}.update", {name: scope.variable(name) for name in names}))
            for table, names in tables.items()
            if names
        )
    )
    standard = ["import asyncio", "import os", "import sys", "from contextlib import AsyncExitStack"]
    bridged = "Bridge" in scope.used
    standard += ["from functools import partial"] if bridged else []
    standard += ["from typing import Any"] if "Any" in scope.used else []
    others = ["import jwt"] if "check_token" in scope.used else []
    functions = scope.functions + [source for name, source in _HELPERS.items() if name in scope.used]
    source = Template(files(__package__).joinpath("template.txt").read_text("utf-8")).substitute(
        docstring=docstring(f"{blueprint.project.name}: {blueprint.project.description}"),
        imports="\n".join([*standard, "", *others, scope.imports()]),
        functions="".join(f"{each}\n\n\n" for each in functions),
        lists="sinks, bridges" if bridged else "sinks",
        bridges="bridges: list[partial[Bridge]] = []\n" if bridged else "",
        open_bridges=_OPEN_BRIDGES if bridged else "",
        build="".join(f"\n{block}\n" for block in blocks if block),
    )
    name = slug(blueprint.project.name)
    name += "_mesh" if name in _PACKAGES or iskeyword(name) else ""
    return Generated(f"{name}.py", source, find_warnings(wiring))
