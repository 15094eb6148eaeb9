"""Whatever a blueprint says, its module imports, builds, holds the text unchanged, and satisfies the checkers."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus import Worker
from protolink_studio import default_studio_blueprint, generate_studio_code, load_studio_blueprint
from protolink_studio.blueprint import Wiring, validate_blueprint
from protolink_studio.generate.python import docstring, statement
from tests.studio import hostile
from tests.studio.making import SAMPLES, behind_a_token, document, edge, imported, largest, node

ROOT = Path(__file__).parents[2]
SEEDS = int(os.environ.get("HOSTILE_SEEDS", 150))
texts = st.text() | st.lists(st.sampled_from(hostile.PIECES)).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
)


@settings(derandomize=True, deadline=None, database=None)
@given(values, texts)
def test_a_value_is_read_back_as_it_was(value, text):
    assert ast.literal_eval(statement("", value, 0)) == value
    assert "".join(ast.literal_eval(docstring(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_hostile_text_stays_text(first, monkeypatch):
    for seed in range(first, first + 50):
        blueprint = validate_blueprint(hostile.blueprint(Random(seed)))
        source = generate_studio_code(blueprint).source
        assert "BREAK_OUT" not in {each.id for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Name)}
        monkeypatch.delenv(hostile.VARIABLE, raising=False)
        module = imported(blueprint)
        monkeypatch.setenv(hostile.VARIABLE, "k" * 32)
        module.build()
        worker = Worker(*module.agents.values(), *module.flows.values())
        wiring = Wiring(blueprint)
        assert len(worker.agents) == len(wiring.agents) + len(wiring.flows), seed
        for name, wired in wiring.agents.items():
            agent, config = module.agents[name], wired.node.config
            assert (agent.card.description, agent.system_prompt) == (config.description, config.system_prompt), seed
            assert (agent.card.tags, agent.card.version) == (config.tags, config.version), seed
            for tool in (each for each in wired.tools if each.config.implementation == "custom"):
                made = agent.tools[wiring.public[wiring.names[tool.id]]]
                assert made.function()["message"] == tool.config.response_template, seed


@pytest.mark.timeout(600)
def test_modules_pass_ruff_and_strict_mypy(tmp_path):
    ordinary = [{}, default_studio_blueprint(), largest(), *map(load_studio_blueprint, SAMPLES.iterdir())]
    ordinary.append(
        document(node("a", "agent"), node("m", "llm", provider="llama.cpp-local", model="m"), edge("a", "m"))
    )
    ordinary.append(behind_a_token(credentials_env="PASS"))
    odd = [hostile.blueprint(Random(seed)) for seed in range(SEEDS // 5)]
    for group, blueprints in ("ordinary", ordinary), ("odd", odd):
        for number, blueprint in enumerate(blueprints):
            (tmp_path / f"{group}_{number}.py").write_text(generate_studio_code(blueprint).source, "utf-8")
    for command in (
        ["ruff", "check", "--isolated", "--no-cache", "--extend-select=W,I,B,UP,SIM,C4,RET,RUF", "."],
        ["ruff", "format", "--isolated", "--no-cache", "--diff", *map(str, tmp_path.glob("ordinary_*"))],
        ["mypy", "--strict", "--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache' / 'generated'}", "."],
    ):
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_moving_a_node_changes_nothing_and_no_file_hides_a_library():
    raw = default_studio_blueprint().to_json()
    before = generate_studio_code(raw)
    raw["nodes"][0]["x"] = 999
    assert generate_studio_code(raw) == before
    assert generate_studio_code({"project": {"name": "Queue"}}).filename == "queue_mesh.py"
