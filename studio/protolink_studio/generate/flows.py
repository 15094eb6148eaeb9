"""Flows, and a function for each choice in a graph."""

from collections.abc import Iterator

from ..blueprint.model import Condition
from ..blueprint.routes import route_key
from ..blueprint.wiring import Transition, WiredFlow
from .python import INDENT, WIDTH, Call, Code, literal, statement
from .scope import Scope


def write_flows(scope: Scope) -> Iterator[str]:
    for flow in scope.wiring.flows.values():
        yield "\n".join([statement(f"{scope.variable(flow.name)} = ", _flow(scope, flow)), *_graph(scope, flow)])


def _flow(scope: Scope, flow: WiredFlow) -> Call:
    config, members = flow.node.config, [scope.variable(each) for each in flow.members]
    card = {"name": flow.name, **scope.guard(flow.name)}
    if not members:
        return scope.call("Pipeline", [scope.use("unchanged")], **card)
    if config.flow_type == "router":
        routes = {key: scope.variable(each) for key, each in {**flow.routes, **flow.aliases}.items()}
        return scope.call("Router", routes, config.routing_prompt, **card)
    if config.flow_type == "graph":
        return scope.call("Graph", **card)
    return scope.call(config.flow_type.capitalize(), members, **card)


def _graph(scope: Scope, flow: WiredFlow) -> Iterator[str]:
    """The entry comes first, which is where a graph starts."""
    graph, trapped = scope.variable(flow.name), flow.trapped
    for name in flow.transitions:
        yield statement("", Call(f"{graph}.add_node", name, scope.variable(name)))
    for name, way in flow.transitions.items():
        if way.cases or name in trapped:
            # A graph is refused unless it could end. One that never does fails at its limit of visits.
            ends = [scope.use("END")] if name in trapped or not way.otherwise else []
            targets = [*dict.fromkeys(way.targets), *ends]
            yield statement("", Call(f"{graph}.add_conditional_edge", name, _choice(scope, name, way), targets))
        elif way.otherwise:
            yield statement("", Call(f"{graph}.add_edge", name, way.otherwise))


def _choice(scope: Scope, name: str, way: Transition) -> Code:
    function = scope.fresh(f"after_{name}")
    lines = [f"def {function}(task: Task) -> str:"]
    for condition, target in way.cases:
        lines += [*_test(scope, condition), f"{INDENT * 2}return {literal(target)}"]
    lines.append(f"{INDENT}return {literal(way.otherwise) if way.otherwise else scope.use('END')}")
    scope.functions.append("\n".join(lines))
    return function


def _test(scope: Scope, condition: Condition) -> list[str]:
    subject = f"{scope.use('route_of' if condition.test == 'route' else 'output_of')}(task)"
    form = {"contains": "{0} in {1}", "not_contains": "{0} not in {1}"}.get(condition.test, "{1} == {0}")
    text = condition.value.strip().casefold()
    value: str | list[str] = text
    if condition.test == "route":
        # As it was typed, as a router's key, and as a model may write that key.
        key = route_key(condition.value).casefold()
        if len(spellings := [*dict.fromkeys(filter(None, [text, key, key.replace("_", " ")]))]) > 1:
            form, value = "{1} in {0}", spellings
    shown = statement("", value, 0)
    if "\n" not in shown and len((line := f"{INDENT}if {form.format(shown, subject)}:").encode()) <= WIDTH:
        return [line]
    name = "wanted" if isinstance(value, str) else "keys"
    return [statement(f"{name} = ", value), f"{INDENT}if {form.format(name, subject)}:"]
