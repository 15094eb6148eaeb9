"""A damaged file is refused with reasons, or else gives a module that compiles."""

import json
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from protolink_studio.blueprint import BlueprintError, load_blueprint
from protolink_studio.generate import generate
from tests.fuzz import damage

SAMPLES = sorted((Path(__file__).parents[1] / "studio/blueprints").glob("*.json"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_damaged_file_is_refused_with_reasons_or_generates(sample, tmp_path):
    random, outcomes, path = Random(1), Counter(), tmp_path / "damaged.json"
    document = json.loads(sample.read_bytes())
    for _ in range(600):
        path.write_bytes(damage.in_json(random, document))
        try:
            blueprint = load_blueprint(path)
        except BlueprintError as error:
            assert error.problems and all(each.message for each in error.problems)
            assert 0 < len(str(error).encode()) < 10_000
            outcomes["refused"] += 1
        else:
            compile(generate(blueprint).source, "generated.py", "exec")
            outcomes["generated"] += 1
    assert min(outcomes["refused"], outcomes["generated"]) > 20
