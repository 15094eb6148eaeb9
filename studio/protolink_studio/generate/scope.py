"""The names in a generated module: what it imports, and a variable for each node."""

import builtins
from collections import defaultdict
from typing import Any

from ..blueprint import Wiring
from ..blueprint.model import Node
from ..blueprint.names import unique_names
from .python import Call, Code

_EXPORTS = {
    "protolink_bridges": "JWT Bridge",
    "protolink_bus": "Agent AgentClient CapabilityPolicy EventSink MockLLM ProtolinkError Task Tool Worker create_llm",
    "protolink_bus.flows": "END Flow Graph Parallel Pipeline Router route_of",
    "protolink_bus.knowledge": "Knowledge Text",
    "protolink_bus.storage": "MemoryStorage SQLiteStorage",
    "protolink_bus.telemetry": "Langfuse LangSmith Log RunStore TraceFile",
    "protolink_bus.tools": "calculator current_datetime fetch_url web_search",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_OWN = "agents asyncio bridges build flows l main os output_of partial run_flow running secret sinks start stop sys"


class Scope:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.used: set[str] = set()
        """The imports and helper functions that the module needs."""
        self.functions: list[str] = []
        self._taken = dict.fromkeys(
            [*dir(builtins), *_MODULES, *_OWN.split(), "check_token", "jwt", "unchanged", "group"]
        )
        self._variables: dict[str, Code] = {}

    def use(self, name: str) -> Code:
        self.used.add(name)
        return Code(name)

    def call(self, function: str, /, *args: Any, **kwargs: Any) -> Call:
        return Call(self.use(function), *args, **kwargs)

    def secret(self, variable: str | None) -> Call | None:
        return self.call("secret", variable) if variable else None

    def fresh(self, slug: str) -> Code:
        """An identifier that nothing else in the module has."""
        *_, name = unique_names([*self._taken, slug[:40]])
        self._taken[name] = None
        return Code(name)

    def variable(self, node: Node | str) -> Code:
        """For a node, or its runtime name."""
        name = node if isinstance(node, str) else self.wiring.names[node.id]
        if name not in self._variables:
            self._variables[name] = self.fresh(name)
        return self._variables[name]

    def public(self, node: Node) -> str:
        return self.wiring.public[self.wiring.names[node.id]]

    def guard(self, name: str) -> dict[str, Any]:
        """The options that leave no way round a token: not by another bridge, nor by an agent that one offers."""
        if name not in self.wiring.guarded:
            return {}
        others = sorted(self.wiring.public[each] for each in self.wiring.guarded - {name})
        return {"expose_a2a": False, "called_by": others}

    def imports(self) -> str:
        found = defaultdict(list)
        for name in sorted(self.used & _MODULES.keys(), key=lambda n: (not n.isupper(), n[0].islower(), n.lower())):
            found[_MODULES[name]].append(name)
        return "\n".join(_import(module, names) for module, names in sorted(found.items()))


def _import(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    return line if len(line) <= 88 else f"from {module} import (\n" + "".join(f"    {n},\n" for n in names) + ")"
