"""Finds the agents that an agent's own code may run. The framework passes no capability on to them."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pydantic_ai import Tool
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.toolsets import AbstractToolset

from protolink_bus.adapters.pydantic_ai.callbacks import output_validators, prompt_functions

_MAX_ITEMS = 100
"""A larger collection holds data, and is not searched."""
_PLAIN = (str, bytes, int, float, type(None))


def agents_in(*roots: object) -> list[AbstractAgent[Any, Any]]:
    """Those that can be reached by the names in functions, by closures and by attributes, outside libraries."""
    seen: dict[int, object] = {}
    todo = list(roots)
    while todo:
        if not isinstance(each := todo.pop(), _PLAIN) and id(each) not in seen:
            seen[id(each)] = each
            todo += _held_by(each)
    return [each for each in seen.values() if issubclass(type(each), AbstractAgent)]  # type: ignore[misc]


def _held_by(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType:
        return _used_by(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind in (dict, list, tuple, set, frozenset):
        return () if len(value) > _MAX_ITEMS else list(value.values() if kind is dict else value)
    if issubclass(kind, type):
        return () if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, AbstractAgent):
        functions = [*prompt_functions(value), *output_validators(value)]
        return [*value.toolsets, value.root_capability, value.output_type, *functions]
    is_part = issubclass(kind, AbstractToolset | AbstractCapability | Tool) or kind.__module__ == "pydantic_ai.output"
    if is_part or kind is SimpleNamespace or not _is_library(kind.__module__):
        slots = (getattr(value, name, None) for name, each in vars(kind).items() if inspect.ismemberdescriptor(each))
        return [kind, *getattr(value, "__dict__", {}).values(), *slots]
    return ()


def _used_by(function: FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__, getattr(function, "__wrapped__", None))
    if _is_library(function.__globals__.get("__name__")):
        return
    names = set(_names(function.__code__))
    for value in [*_closure(function), *(function.__globals__[name] for name in names & function.__globals__.keys())]:
        if type(value) is ModuleType:
            yield from (vars(value).get(name) for name in names)
        else:
            yield value


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("protolink_bus", "pydantic_ai") or _is_unrelated(package)


@cache
def _is_unrelated(package: str) -> bool:
    """The user's own code may be installed too. If it holds agents, one of its modules has imported the framework."""
    if "-packages" not in str(getattr(sys.modules.get(package), "__file__", "")):
        return False
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for each in modules for value in list(getattr(each, "__dict__", {}).values()))
    homes = (value.__name__ if type(value) is ModuleType else _home(value) for value in values)
    return not any(home.startswith("pydantic_ai") for home in homes)


def _home(value: Any) -> str:
    return str((value if issubclass(type(value), type) else type(value)).__module__)
