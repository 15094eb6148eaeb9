import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import protolink_studio as studio
from protolink_studio.blueprint import (
    BlueprintError,
    Wiring,
    catalog,
    find_warnings,
    footprint,
    load_blueprint,
    starter_blueprint,
    validate_blueprint,
)
from tests.studio import keys
from tests.studio.making import SAMPLES, document, edge, largest, node, problems

FERRY = SAMPLES / "ferry_desk.studio.json"


def config(kind, **values):
    return validate_blueprint(document(node("n", kind, "Late Fees", **values))).nodes[0].config


def test_an_empty_object_is_a_blueprint():
    assert validate_blueprint({}).project.name == "my_protolink_mesh"


@pytest.mark.parametrize("blueprint", [starter_blueprint(), *map(load_blueprint, SAMPLES.iterdir())])
def test_samples_are_clean_and_normalising_twice_changes_nothing(blueprint):
    assert find_warnings(Wiring(blueprint)) == []
    assert validate_blueprint(blueprint.to_json()).to_json() == blueprint.to_json()


def test_defaults_follow_the_label():
    agent = config("agent", credentials_env="", role=None, register=False)
    assert (agent.name, agent.description, agent.url) == ("late_fees", "Late Fees agent.", "runtime://late_fees")
    assert (agent.role, agent.credentials_env, agent.advertise) == ("worker", None, False)
    assert config("tool").response_template == "Late Fees completed."


def test_outer_levels_are_lenient():
    nodes = [{"id": "a", "kind": "AGENT", "label": "x" * 300, "colour": "red"}, {"id": "b", "kind": "llm"}]
    blueprint = validate_blueprint({"nodes": nodes, "edges": [edge("a", "b", relation="My Model")], "zoom": 2})
    assert [each.label for each in blueprint.nodes] == ["x" * 100, "Llm"]
    assert (blueprint.edges[0].id, blueprint.edges[0].order, blueprint.edges[0].relation) == ("edge-1", 1, "my_model")


def test_numbers_as_other_programs_write_them():
    agent = config("agent", verbosity=2.0, registry_heartbeat_interval="1.5", version="2")
    assert (agent.verbosity, agent.registry_heartbeat_interval, agent.version) == (2, 1.5, "2")
    assert config("llm", model_params={"top_p": "0.5", "stop": "5"}).params == {"top_p": 0.5, "stop": "5"}


def test_other_spellings_are_folded_in():
    advanced = {"model": "other", "base_url": "http://box:1", "model_params": {"temperature": 1, "seed": 2}}
    llm = config("llm", provider="ollama", model="plain", temperature=0, advanced=advanced)
    assert (llm.model, llm.base_url, llm.params) == ("plain", "http://box:1", {"temperature": 0, "seed": 2})
    agent = config("agent", transport="http", url="http://a:1", timeout=3, transport_options={"timeout": 9, "url": "x"})
    assert agent.transport_options.timeout == 3
    module = config("module", module_type="logger", implementation="file", path="", secret_env="", level="debug")
    assert (module.file, module.level) == ("protolink.log", "DEBUG")


@pytest.mark.parametrize(
    ("kind", "values", "field", "words"),
    [
        ("agent", {"sytem_prompt": "x"}, "sytem_prompt", "Did you mean 'system_prompt'"),
        ("agent", {"name": " "}, "name", "blank"),
        ("agent", {"verbosity": True}, "verbosity", "integer"),
        ("agent", {"verbosity": 1.5}, "verbosity", "integer"),
        ("llm", {"temperature": "nan"}, "temperature", "number"),
        ("agent", {"transport": "http"}, "url", "http://"),
        ("agent", {"transport": "http", "url": "https://a"}, "url", "http://"),
        ("agent", {"transport": "http", "url": "http://a:99999"}, "url", "Port"),
        ("agent", {"a2a": True}, "a2a", "http transport"),
        ("agent", {"credentials_env": "KEY"}, "credentials_env", "runtime"),
        ("agent", {"timeout": 5}, "transport_options", "no option timeout"),
        ("agent", {"transport_config": {"retry": {"initial_backoff": 5}}}, "transport_config.retry", "below"),
        ("agent", {"interfaces": [{"url": "ws://a"}]}, "interfaces[0].url", "http://"),
        ("registry", {"advanced": {"a": 1}}, "advanced", "at most 0"),
        ("llm", {"provider": "vllm", "model": ""}, "model", "no default"),
        ("llm", {"provider": "ollama", "api_key_env": "KEY"}, "api_key_env", "ollama"),
        ("tool", {"input_schema": {"type": "thing"}}, "input_schema", "JSON Schema"),
        ("flow", {"flow_type": "loop"}, "flow_type", "pipeline"),
        ("module", {"module_type": "auth"}, "secret_env", "signing key"),
        ("module", {"module_type": "policy", "implementation": "sqlite"}, "implementation", "capability"),
        ("module", {"module_type": "policy", "rules": {"a.*": "aprove"}}, "rules.a.*", "require_approval"),
    ],
)
def test_a_bad_field_names_its_node_and_path(kind, values, field, words):
    [problem] = problems(document(node("ok", "llm"), node("n", kind, "Clerk", **values))).values()
    assert (problem.path, problem.node, problem.field) == (f"nodes[1].config.{field}", "n", f"config.{field}")
    assert "(Clerk)" in str(problem)
    assert words in problem.message


def test_all_errors_come_together():
    nodes = [node("a", "agent", role="boss"), node("m", "llm"), node("m", "llm"), node("t", "tool"), node("x", "toll")]
    nodes += [node("f", "flow"), node("g", "flow"), node("r", "registry"), node("l", "module", module_type="logger")]
    pairs = ["am", "mt", "ff", "fz", "fg", "fg", "gf", "rl"]
    found = problems(document(*nodes, *(edge(*pair) for pair in pairs)))
    expected = {
        "nodes[0].config.role": "worker",
        "nodes[2].id": "nodes[1]",
        "nodes[4].kind": "'tool'",
        "edges[1]": "cannot be joined",
        "edges[2]": "itself",
        "edges[3].to": "'z'",
        "edges[6]": "contain itself",
        "edges[5]": "repeats",
        "edges[7]": "cannot be joined",
    }
    assert found.keys() == expected.keys()
    assert all(words in found[path].message for path, words in expected.items())


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("llm", {"api_key": "sk-hush"}),
        ("llm", {"provider": "ollama", "headers": {"X-API-Key": "sk-hush"}}),
        ("llm", {"provider": "openai", "api_key_env": "sk-hush"}),
        ("llm", {"provider": "huggingface", "api_key_env": "hf_" + "hushHUSH" * 4}),
        ("llm", {"provider": "openai", "base_url": "https://me:sk-hush@host/v1"}),
        ("llm", {"model_params": {"properties": {"token": "sk-hush"}}}),
        ("tool", {"input_schema": {"properties": {"token": {"type": "string", "default": "sk-hush"}}}}),
        ("tool", {"args": {"deep": [{"Password": "sk-hush"}]}}),
    ],
)
def test_secrets_are_refused_and_not_repeated(kind, values):
    found = problems(document(node("n", kind, **values)))
    assert [problem.node for problem in found.values()] == ["n"]
    assert "hush" not in repr(found)


@pytest.mark.parametrize(("kind", "values"), keys.LEAKS)
def test_a_key_is_refused_wherever_it_stands(kind, values):
    found = problems(document(node("n", kind, **values)))
    assert any("environment variable" in problem.message for problem in found.values())
    assert keys.MARK not in repr(found)


def test_a_key_as_a_label_or_an_id_is_not_repeated():
    found = problems(document(node("n", "agent", keys.GOOGLE), edge("n", keys.OPENAI)))
    assert list(found) == ["nodes[0].label", "edges[0].to"]
    assert keys.MARK not in repr(found)


@pytest.mark.parametrize(("kind", "values"), keys.HARMLESS)
def test_what_only_resembles_a_key_is_kept(kind, values):
    assert config(kind, **values).model_dump(include=set(values)) == values


def test_a_name_that_sounds_secret_is_no_secret():
    schema = {"properties": {"token": {"type": "string"}, "target_env": {"type": "string"}}, "required": ["token"]}
    assert config("tool", input_schema=schema).input_schema == schema
    assert config("module", module_type="policy", rules={"secret": "deny"}).rules == {"secret": "deny"}
    assert config("llm", advanced={"mock_responses": {"password": "No."}}).advanced.mock_responses


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (json.loads("[" * 20 + "]" * 20), "nested"),
        ("x" * 200_001, "characters"),
        ([0] * 5001, "items"),
        (dict.fromkeys(map(str, range(2001))), "keys"),
        (float("nan"), "finite"),
        ("a\0", "NUL"),
        ({"\ud800": 1}, "surrogate"),
        (["x" * 200_000] * 6, "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() and len(value) < 20 else "",
)
def test_limits(value, words):
    [problem] = problems(document(node("n", "llm", model_params={"p": value}))).values()
    assert words in problem.message


def test_the_largest_blueprint_passes_and_one_more_node_does_not():
    raw = largest()
    blueprint = validate_blueprint(raw)
    assert (len(blueprint.nodes), len(blueprint.edges)) == (200, 400)
    raw["nodes"].append(node("extra", "llm"))
    assert "limit is 200" in problems(raw)["nodes"].message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "b.json").write_text(FERRY.read_text(), encoding, newline="\r\n")
    assert load_blueprint(tmp_path / "b.json") == load_blueprint(FERRY)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{\n"nodes": [,]}', "line 2"),
        (b'{"nodes": [], "nodes": []}', "twice"),
        (b'{"project": {"name": "caf\xe9"}}', "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b"[]", "object"),
        (b'{"version": 2}', "version"),
        (b'{"name": "some other JSON"}', "nodes"),
        (None, "cannot read"),
        (b'{"version": 1, "node": [{"id": "a", "kind": "agent"}]}', "Did you mean 'nodes'"),
        (b'{"Nodes": [{"id": "a", "kind": "agent"}]}', "Did you mean 'nodes'"),
        (b'{"nodes": [], "edge": [{"from": "a", "to": "b"}]}', "Did you mean 'edges'"),
        (b'{"nodes": [{"id": "a", "kind": "agent", "confg": {"name": "x"}}]}', "Did you mean 'config'"),
        (b'{"nodes": [] // none yet\n}', "no comments"),
        (b'{"nodes": [],\n}', "comma"),
        (b'```json\n{"nodes": []}\n```', "Markdown fence"),
        (b"{'nodes': []}", "double quotes"),
    ],
    ids=range(16),
)
def test_a_broken_file_says_why(tmp_path, content, words):
    if content:
        (tmp_path / "b.json").write_bytes(content)
    with pytest.raises(BlueprintError, match=words):
        load_blueprint(tmp_path / "b.json")


def test_the_digest_ignores_layout_only():
    raw = json.loads(FERRY.read_text())
    before = validate_blueprint(raw).digest
    raw["nodes"][0]["x"] += 50
    assert validate_blueprint(raw).digest == before
    raw["nodes"][0]["label"] += "!"
    assert validate_blueprint(raw).digest != before


FIELDS = {kind: sorted(each["schema"]["properties"]) for kind, each in catalog()["kinds"].items()}
KEYS = st.sampled_from(["url", "token", "a_env", "$schema", "type", "properties", "model", "test", "value", "retry"])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["http://[", "graph"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data())
def test_any_value_anywhere_is_accepted_for_good_or_refused_with_a_reason(data):
    raw = json.loads(FERRY.read_text())
    raw["nodes"] += [node("tool", "tool"), node("registry", "registry")]
    places = [(each["config"], FIELDS[each["kind"]]) for each in raw["nodes"]]
    places += [(each, sorted(each)) for each in (raw, raw["project"], raw["nodes"][0])]
    places += [(raw["edges"][0], ["id", "from", "order", "label", "relation", "condition"])]
    place, keys = places[data.draw(st.integers(0, len(places) - 1))]
    place[data.draw(st.sampled_from(keys))] = data.draw(JSON)
    untouched, blueprint = copy.deepcopy(raw), None
    with suppress(BlueprintError):
        blueprint = validate_blueprint(raw)
    assert repr(raw) == repr(untouched)
    if blueprint:
        find_warnings(Wiring(blueprint)), footprint(blueprint)
        assert validate_blueprint(blueprint.to_json()).to_json() == blueprint.to_json()


def test_schemas_past_their_limit_are_refused_before_they_are_checked():
    def tools(count):
        schemas = ({"properties": {f"{i}-{k}": {} for k in range(1500)}, "type": 7} for i in range(count))
        return document(*(node(f"t{i}", "tool", input_schema=schema) for i, schema in enumerate(schemas)))

    assert list(problems(tools(1))) == ["nodes[0].config.input_schema"]
    assert "10,514 parts" in problems(tools(7))["nodes"].message


@pytest.mark.parametrize(
    ("kind", "config", "field"),
    [
        ("module", {"implementation": "sqlite", "table_name": "a b"}, "table_name"),
        ("module", {"namespace": "x" * 200}, "namespace"),
        ("module", {"module_type": "run_store", "table_prefix": "a;b"}, "table_prefix"),
        ("module", {"module_type": "policy", "rules": {"files*": "deny"}}, "rules"),
        ("llm", {"provider": "ollama", "headers": {"X-Team": "a\nb"}}, "headers"),
    ],
)
def test_what_the_runtime_would_refuse_is_an_error_here(kind, config, field):
    assert list(problems(document(node("x", kind, **config)))) == [f"nodes[0].config.{field}"]


def test_what_the_python_api_gives_is_valid_to_it():
    loaded = [*map(studio.load_studio_blueprint, SAMPLES.iterdir()), studio.validate_studio_blueprint(largest())]
    for blueprint in studio.default_studio_blueprint(), *loaded:
        assert studio.validate_studio_blueprint(blueprint) == blueprint


def test_a_blueprint_that_was_changed_is_checked_again():
    (blueprint := studio.default_studio_blueprint()).nodes.clear()
    with pytest.raises(BlueprintError, match="edges"):
        studio.validate_studio_blueprint(blueprint)
