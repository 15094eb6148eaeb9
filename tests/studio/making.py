"""Short ways to write blueprints."""

from pathlib import Path
from types import ModuleType

import pytest

from protolink_studio import generate_studio_code
from protolink_studio.blueprint import BlueprintError, validate_blueprint

SAMPLES = Path(__file__).parent / "blueprints"


def node(id, kind, label=None, **config):
    return {"id": id, "kind": kind, "label": label or id, "config": config}


def edge(source, target, **fields):
    return {"from": source, "to": target, **fields}


def document(*items):
    return {"nodes": [item for item in items if "kind" in item], "edges": [item for item in items if "from" in item]}


def behind_a_token(**caller):
    """`lead` tries to delegate to `safe`, which has an address and asks for a token."""
    replies = [{"type": "agent_call", "agent": "safe", "prompt": "Hi"}, "Done"]
    address = {"transport": "http", "url": "http://127.0.0.1:0"}
    return document(
        *[node("lead", "agent", **address, **caller), node("safe", "agent", **address)],
        *[node("m", "llm", advanced={"sequential_responses": replies}), edge("m", "lead")],
        *[node("door", "module", module_type="auth", secret_env="DOOR_KEY", issuer="us"), edge("door", "safe")],
        *[node("r", "registry"), edge("r", "lead"), edge("r", "safe"), node("n", "llm"), edge("n", "safe")],
    )


def problems(raw):
    with pytest.raises(BlueprintError) as error:
        validate_blueprint(raw)
    return {problem.path: problem for problem in error.value.problems}


def imported(blueprint):
    module = ModuleType("generated")
    exec(generate_studio_code(blueprint).source.encode(), vars(module))
    return module


def largest():
    """200 nodes and 400 edges: 20 pipelines of 4 agents, each agent with a model, and tools that are shared."""
    items = []
    for i in range(20):
        items += [node(f"f{i}", "flow"), node(f"t{i}", "tool")]
        for k in range(4):
            agent = f"a{i}-{k}"
            items += [node(agent, "agent"), node(f"m{i}-{k}", "llm"), edge(f"f{i}", agent), edge(f"m{i}-{k}", agent)]
            items += [edge(f"t{(i + step) % 20}", agent) for step in (0, 1, 7)]
    return document(*items)
