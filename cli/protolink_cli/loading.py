"""Finding the agents and named flows in a user's files and modules."""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import protolink_bus
from protolink_bus.errors import ProtolinkError, UsageError


def load_agents(targets: Iterable[str]) -> list[Any]:
    """What `Worker` takes: each module-level agent and named flow, also those in `agents` and `flows`."""
    found: dict[int, Any] = {}
    for target in targets:
        if not (served := {id(each): each for each in _servables(load_module(target))}):
            raise UsageError(f"{target} has no agent or named flow at module level.{_wrapping_hint(target)}")
        found |= served
    return list(found.values())


def _wrapping_hint(target: str) -> str:
    from protolink_bus.adapters.wrapping import adapter_module

    theirs = [name for name, value in vars(load_module(target)).items() if adapter_module(value)]
    if not theirs:
        return ""
    return (
        " To serve an agent of another framework, add:\n\n"
        "    from protolink_bus.adapters import wrap\n"
        f'    served = wrap({theirs[0]}, "{theirs[0]}")'
    )


def load_sinks(targets: Iterable[str]) -> list[Any]:
    """The event sinks in each module's `sinks`. A list of that name may as well hold log handlers, or anything."""
    listed = (each for each in _listed(targets, "sinks") if not isinstance(each, type))
    return [each for each in listed if inspect.iscoroutinefunction(getattr(each, "emit", None))]


def load_bridges(targets: Iterable[str]) -> list[Any]:
    """Each `partial(Bridge, ...)` in a module's `bridges`, as a blueprint's has them."""
    makers = [each for each in _listed(targets, "bridges") if isinstance(each, partial)]
    package = sys.modules.get("protolink_bridges")  # slow to import, and a module that has a bridge has done so
    return [each for each in makers if package and each.func is package.Bridge]


def _listed(targets: Iterable[str], name: str) -> list[Any]:
    lists = (vars(load_module(target)).get(name) for target in targets)
    return list({id(each): each for found in lists if isinstance(found, list | tuple) for each in found}.values())


def check_target(target: str) -> bool:
    """Whether it names a file, and not a module. Raises if it can be neither."""
    is_file = target.endswith(".py") or os.sep in target or os.path.isfile(target)
    if is_file and not os.path.isfile(target):
        raise UsageError(f"{target} is a folder. Name a file in it." if os.path.isdir(target) else f"No file {target}.")
    if not is_file and not all(name.isidentifier() for name in target.split(".")):
        raise UsageError(f"There is no file or module {target!r}.")
    return is_file


def load_module(target: str) -> ModuleType:
    """Import a file, with its folder on the path as for a script, or a module from the current folder."""
    is_file = check_target(target)
    if (folder := str(Path(target).resolve().parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = _import_file(Path(target).resolve()) if is_file else importlib.import_module(target)
        if vars(module).get("agents") == vars(module).get("flows") == {} and hasattr(module, "build"):
            module.build()  # as generated from a blueprint
        return module
    except (Exception, SystemExit) as error:
        if not is_file and isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no file or module {target!r}.") from None
        raise UsageError(f"Cannot load {target}. {explain(error)}") from None


@contextmanager
def starting_agents() -> Iterator[None]:
    """Tells in a line what went wrong in a lifespan."""
    try:
        yield
    except ProtolinkError:
        raise
    except Exception as error:
        raise ProtolinkError(f"An agent did not start. {explain(error)}") from None


def explain(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    libraries = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    ours = ("<", *libraries, *protolink_bus.__path__, os.path.dirname(__file__))
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)]
    where = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    return f"{where}{type(error).__name__}: {error}"


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while loaded := sys.modules.get(name):
        if getattr(loaded, "__file__", None) == str(path):  # another of the files has imported it
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _servables(module: ModuleType) -> Iterator[Any]:
    candidates = list(vars(module).values())
    for group in vars(module).get("agents"), vars(module).get("flows"):
        if isinstance(group, Mapping | list | tuple):
            candidates += group.values() if isinstance(group, Mapping) else group
    return (
        each for each in candidates if hasattr(type(each), "served_agents") and getattr(each, "name", "") is not None
    )
