"""Checks the names in `wrap`'s options against the graph's nodes and tools."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.constants import START
from langgraph.func import task
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from protolink_bus.adapters.langgraph.graphs import is_prebuilt, may_be_inner
from protolink_bus.adapters.options import Options
from protolink_bus.errors import UsageError

_LIBRARIES = ("langchain_core.", "langgraph.", "langsmith.", "protolink_bus.")
_DEPTH = 12
_TASK: Any = type(task(lambda: None))


def check_names(graph: Any, options: Options) -> None:
    parts = _reachable(graph)
    tools = {each.name for each in parts if isinstance(each, BaseTool)}
    nodes = {name for each in parts if each is graph or may_be_inner(each) for name in _own_nodes(each)}
    nodes |= {each.func.__name__ for each in parts if isinstance(each, _TASK)}
    for name in {*options.preview, *options.reconcile} & nodes - tools:
        raise UsageError(f"preview and reconcile are for tools, and {name!r} is a node.")
    options.check_names(nodes | tools)


def _own_nodes(graph: Any) -> Iterator[str]:
    """Those that are steps under policy. To name any other would guard nothing."""
    for name, node in graph.nodes.items():
        if isinstance(node.bound, Pregel):
            yield from _own_nodes(node.bound)
        elif name != START and not isinstance(node.bound, ToolNode) and not is_prebuilt(graph):
            yield name


def _reachable(graph: Any) -> list[Any]:
    """Its parts, and the tools, tasks and graphs that its functions refer to."""
    seen: dict[int, Any] = {}
    level = [graph]
    for _ in range(_DEPTH):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        level = [part for each in new.values() for part in _parts(each)]
    return list(seen.values())


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Pregel):
        return [node.bound for node in value.nodes.values()]
    if isinstance(value, dict | list | tuple):
        return [each for each in (value.values() if isinstance(value, dict) else value) if _may_hold_tools(each)]
    if inspect.ismethod(value):
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a closure's cell that is still empty
            found = inspect.getclosurevars(value)
            is_own = not str(value.__module__).startswith(_LIBRARIES)
            return [*found.nonlocals.values(), *(_globals(value.__code__, value.__globals__) if is_own else ())]
    if isinstance(value, Runnable) or (callable(value) and not isinstance(value, type)):
        return [*getattr(value, "__dict__", {}).values()]
    return []


def _may_hold_tools(value: Any) -> bool:
    return callable(value) or isinstance(value, Runnable | dict | list | tuple)


def _globals(code: Any, namespace: dict[str, Any]) -> Iterator[Any]:
    yield from (namespace[name] for name in code.co_names if name in namespace)
    for inner in filter(inspect.iscode, code.co_consts):  # comprehensions and lambdas
        yield from _globals(inner, namespace)
