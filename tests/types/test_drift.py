"""Fails when a typed signature and the options that the runtime takes drift apart."""

import ast
import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_type_hints

import msgspec
import pytest

from protolink_bridges import Bridge, RemoteAgent
from protolink_bus import Agent, AgentClient, BlockingClient, Run, RunEvent, Settings, Task, Tool, Worker, create_llm
from protolink_bus.adapters import wrap
from protolink_bus.adapters.wrapping import _OF_OUR_LOOP
from protolink_bus.agent import OPTIONS
from protolink_bus.client import blocking_types
from protolink_bus.flows import Flow, Graph, Parallel, Pipeline, Router, Step
from protolink_bus.knowledge import Knowledge
from protolink_bus.llm.factory import PROVIDERS
from protolink_bus.payloads import payload_of
from protolink_bus.testing import MeshTester
from scripts import step_types

LATE_NAMES = {"Knowledge": Knowledge}


def named(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)} - {"self"}


def keyword_only(function):
    return {each.name for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY}


def passed_on(function):
    """The types of the keywords behind its `**`."""
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            kind = each.annotation
            kind = eval(kind, inspect.unwrap(function).__globals__) if isinstance(kind, str) else kind
            return get_type_hints(get_args(kind)[0], localns=LATE_NAMES) if get_origin(kind) is Unpack else None
    return {}


def typed(function):
    return named(function) | passed_on(function).keys()


SETTINGS = {each.name for each in dataclasses.fields(Settings)}
FLOW = (OPTIONS - {"output"}) | {"inject_context"}
PROVIDER = {name for each in PROVIDERS.values() for name in typed(getattr(each, "func", each))}
TAKES = {
    Agent: OPTIONS,
    Agent.tool: keyword_only(Tool),
    wrap: OPTIONS - {*_OF_OUR_LOOP, "middleware"},
    RemoteAgent: OPTIONS - {"lifespan", "delegates"},
    **dict.fromkeys([Flow, Pipeline, Router, Graph, Parallel], FLOW),
    Parallel.map: FLOW | keyword_only(Parallel),
    **dict.fromkeys([Pipeline.add_step, Graph.add_node, Step.of], keyword_only(Step)),
    **dict.fromkeys([Settings.load, Worker, AgentClient, Bridge, MeshTester], SETTINGS),
    MeshTester.serve: typed(Worker),
    **dict.fromkeys([BlockingClient, Flow.execute], typed(AgentClient)),
    AgentClient.ask: keyword_only(AgentClient.send_task),
    **dict.fromkeys([Task.create_infer, Task.create_tool_call], keyword_only(Task.create)),
    create_llm: PROVIDER,
}


@pytest.mark.parametrize("function", TAKES, ids=lambda each: each.__qualname__)
def test_the_typed_keywords_are_those_that_run(function):
    assert typed(function) == TAKES[function] | named(function)


@pytest.mark.parametrize(
    ("function", "target"),
    [
        *((each, Agent.__init__) for each in (wrap, RemoteAgent, Flow)),
        (Agent.tool, Tool.__init__),
        (Step.of, Step.__init__),
        (AgentClient.ask, AgentClient.send_task),
        (BlockingClient, AgentClient.__init__),
        (Task.create_infer, Task.create),
    ],
    ids=lambda each: each.__qualname__,
)
def test_a_keyword_that_is_passed_on_has_the_type_that_it_has_there(function, target):
    own, theirs = passed_on(function), inspect.signature(target).parameters
    for name in own.keys() & theirs.keys():
        kind = theirs[name].annotation
        assert own[name] == (eval(kind, target.__globals__ | LATE_NAMES) if isinstance(kind, str) else kind), name


def test_no_public_function_takes_any_keyword_unless_any_will_do():
    modules = [
        import_module(f"protolink_bus{each}") for each in ("", ".flows", ".llm", ".tools", ".adapters", ".testing")
    ]
    modules += map(import_module, ["protolink_bus.storage", "protolink_bus.telemetry", "protolink_bridges"])
    public = [getattr(module, name) for module in modules for name in module.__all__]
    methods = (getattr(each, name) for each in public if inspect.isclass(each) for name in vars(each))
    functions = [each for each in (*public, *methods) if inspect.isfunction(each) or inspect.ismethod(each)]
    ours = [
        each for each in functions if each.__module__.startswith("protolink") and not re.match("_[a-z]", each.__name__)
    ]
    loose = {each.__qualname__ for each in ours if passed_on(each) is None}
    assert loose == {"Run.step", "Run.tool", "Run.progress"}  # the first has overloads, and the others take data


def test_each_blocking_method_takes_the_signature_of_its_namesake():
    tree = ast.parse(Path(blocking_types.__file__).read_text())
    lines = [each for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for each in node.body]
    pairs = [(each.targets[0].id, each.value.args[0].attr) for each in lines if isinstance(each, ast.Assign)]
    assert pairs and [name for name, source in pairs if name != source] == []


def test_the_overloads_of_step_are_current():
    assert keyword_only(Run.step) <= step_types.OPTIONS.keys()
    assert step_types.PATH.read_text() == step_types.source(), "run `python -m scripts.step_types`"


def test_each_golden_event_is_read_as_its_class():
    golden = json.loads((Path(__file__).parents[2] / "subjects/golden/events.json").read_text())
    events = {type: msgspec.convert(each, RunEvent) for type, each in golden.items()}
    assert len({type(payload_of(each)) for each in events.values()} - {type(None)}) == len(events)
    assert (
        payload_of(events["approval.required"]).request.action.name
        == golden["approval.required"]["payload"]["request"]["action"]["name"]
    )
    assert payload_of(msgspec.structs.replace(events["task.status"], type="task.unheard_of")) is None
