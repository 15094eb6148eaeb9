import keyword
from typing import get_args
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus.llm import create_llm
from protolink_studio.blueprint import Wiring, find_warnings, footprint, load_blueprint, validate_blueprint
from protolink_studio.blueprint.kinds.llm import Provider
from tests.studio.making import SAMPLES, document, edge, node, problems

GRAPH = [node("g", "flow", flow_type="graph"), *(node(id, "agent") for id in "abc"), *(edge("g", id) for id in "abc")]


def wire(*items):
    return Wiring(validate_blueprint(document(*items)))


def successors(flow):
    return {member: transition.otherwise for member, transition in flow.transitions.items()}


def test_runtime_names_share_one_namespace():
    wiring = wire(
        node("a", "agent", name="Late Fees"),
        node("b", "llm", "late-fees"),
        node("c", "flow", name="class"),
        node("d", "tool", implementation="builtin", name="ignored"),
        node("e", "registry", "9 lives"),
        node("f", "agent", "助手", name="助手"),
    )
    assert list(wiring.names.values()) == [
        "late_fees",
        "late_fees_2",
        "class_",
        "calculator",
        "studio_9_lives",
        "agent",
    ]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "a_2", "A 2", "if", "if_", "é", "2", "None", "_"]), max_size=10))
def test_runtime_names_are_distinct_identifiers(labels):
    names = set(wire(*(node(f"n{i}", "llm", label) for i, label in enumerate(labels))).names.values())
    assert len(names) == len(labels)
    assert all(name.isidentifier() and not keyword.iskeyword(name) for name in names)


def test_an_agent_takes_the_first_by_position_not_by_order():
    modules = {"s1": "storage", "s2": "storage", "k1": "knowledge", "k2": "knowledge"}
    wiring = wire(
        *(node(id, kind) for id, kind in {"a": "agent", "m1": "llm", "m2": "llm", "t": "tool"}.items()),
        *(node(id, "module", module_type=type_) for id, type_ in modules.items()),
        *(edge("m2", "a", order=9), edge("a", "m1", order=1), edge("t", "a"), edge("a", "t")),
        *(edge(id, "a") for id in modules),
    )
    agent = wiring.agents["a"]
    assert (agent.llm.id, [tool.id for tool in agent.tools]) == ("m2", ["t"])
    assert [module.id for module in agent.modules] == ["s1", "k1", "k2"]
    assert [warning.message.split(":")[0] for warning in find_warnings(wiring)] == ["ignores m1", "ignores s2"]


def test_peers_are_the_advertised_agents_of_the_same_registry():
    agents = [node("a", "agent"), node("b", "agent"), node("shy", "agent", register=False), node("alone", "agent")]
    wiring = wire(node("r", "registry"), *agents, edge("r", "a"), edge("b", "r"), edge("r", "shy"))
    peers = {name: agent.peers for name, agent in wiring.agents.items()}
    assert peers == {"a": ("b",), "b": ("a",), "shy": ("a", "b"), "alone": ()}


def test_members_routes_and_nesting():
    flows = Wiring(load_blueprint(SAMPLES / "ferry_desk.studio.json")).flows
    assert list(flows) == ["switch", "ferry_desk"]
    assert flows["ferry_desk"].members == ("clerk", "switch")
    assert flows["switch"].routes == {"timetable": "timetable", "lost_bags": "lost_property"}


def test_flows_may_follow_each_other_round_a_graph_but_not_contain_each_other():
    inner = [node("p", "flow"), node("q", "flow", flow_type="graph"), node("a", "agent"), node("b", "agent")]
    inner += [edge("p", "a"), edge("q", "a"), edge("q", "b"), edge("p", "q"), edge("q", "p")]
    flows = wire(GRAPH[0], edge("g", "p"), edge("g", "q"), *inner).flows
    assert {name: flow.members for name, flow in flows.items()} == {"p": ("a",), "q": ("a", "b"), "g": ("p", "q")}
    assert successors(flows["g"]) == {"p": "q", "q": "p"}
    assert any("contain itself" in each.message for each in problems(document(*inner)).values())


def test_equal_orders_go_by_edge_id_as_text():
    edges = [edge("f", "a", id="e9", order=1), edge("b", "f", id="e10", order=1)]
    assert wire(node("f", "flow"), node("a", "agent"), node("b", "agent"), *edges).flows["f"].members == ("b", "a")


def test_a_graph_with_conditions():
    graph = Wiring(load_blueprint(SAMPLES / "recipe_loop.studio.json")).flows["kitchen"]
    [(condition, target)] = graph.transitions["taster"].cases
    assert (graph.entry, condition.test, condition.value, target) == ("cook", "contains", "approved", "printer")
    assert successors(graph) == {"cook": "taster", "taster": "cook", "printer": None}


def test_a_graph_with_no_transitions_is_a_chain_and_of_two_plain_edges_the_last_wins():
    assert successors(wire(*GRAPH).flows["g"]) == {"a": "b", "b": "c", "c": None}
    assert successors(wire(*GRAPH, edge("a", "b"), edge("a", "c")).flows["g"]) == {"a": "c", "c": None}


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([node("a", "agent")], "has no model"),
        ([node("f", "flow")], "has no members"),
        ([node("t", "tool")], "not attached"),
        ([node("a", "agent", name="x"), node("b", "agent", name="x")], "it goes by x_2"),
        ([node("a", "agent"), node("b", "agent"), edge("a", "b")], "no effect"),
        ([node("m", "llm", provider="openai", model="mock-gpt")], "mock's model"),
        ([node("m", "llm", default_response="Hi", advanced={"sequential_responses": ["No"]})], "never gives its Reply"),
        ([node("r", "registry", entry_ttl_seconds=5)], "entry_ttl_seconds is not used"),
        ([node("a", "agent", transport_config={"keepalive_timeout": 3})], "(keepalive_timeout) is not used"),
        ([*GRAPH, edge("a", "b"), edge("b", "a")], "never ends"),
        ([node("g", "flow", flow_type="router"), *GRAPH[1:]], "no step before it"),
        ([*GRAPH, edge("a", "b")], "never reaches c"),
        ([*GRAPH, edge("a", "b"), edge("a", "c")], "only the last edge out of a"),
        ([node("g", "flow", flow_type="graph", entry_node="z"), *GRAPH[1:]], "starts at a"),
        ([*GRAPH, node("h", "flow"), edge("g", "h"), edge("h", "a")], "has no members"),
        ([], "has no nodes"),
        ([{"id": "a", "kind": "agent", "lable": "Clerk"}], "unknown key 'lable'. Did you mean 'label'?"),
        (
            [
                node("r", "flow", flow_type="router"),
                *GRAPH[1:3],
                edge("r", "a", label="C++"),
                edge("r", "b", label="C#"),
            ],
            "has the key c_2 for a",
        ),
        (
            [
                node("a", "agent", system_prompt="Is it Tech?"),
                node("m", "llm", advanced={"mock_responses": {"tech": "1", "pay": "2"}}),
                edge("m", "a"),
            ],
            "keyword 'tech' in its own prompt",
        ),
    ],
)
def test_warnings(items, words):
    assert any(words in warning.message for warning in find_warnings(wire(*items)))


def test_an_open_address_in_front_of_a_token_is_warned_of():
    front = [
        node("front", "agent", transport="http", url="http://127.0.0.1:9000"),
        node("m", "llm"),
        edge("m", "front"),
    ]
    door = [node("safe", "agent"), node("door", "module", module_type="auth", secret_env="KEY"), edge("door", "safe")]
    for registry in [], [node("r", "registry"), edge("r", "front"), edge("r", "safe")]:
        warnings = find_warnings(wire(*front, *door, *registry))
        assert any("asks its callers for no token" in each.message for each in warnings) == bool(registry)


def test_the_footprint_lists_files_hosts_and_variables(tmp_path):
    sources = ["https://docs.example/a", str(tmp_path), "Just some text. " * 500]
    raw = document(
        node("a", "agent", transport="http", url="http://127.0.0.1:9000", credentials_env="OUT"),
        node("m", "llm", provider="openai", base_url="https://elsewhere.example/v1", api_key_env="MINE"),
        node("k", "module", module_type="knowledge", implementation="sqlite", sources=sources, secret_env="LEFTOVER"),
        node("door", "module", module_type="auth", secret_env="JWT", path="leftover.db"),
        node("mock", "llm"),
    )
    assert {(use.label, use.resource, use.name) for use in footprint(validate_blueprint(raw))} == {
        ("a", "host", "127.0.0.1:9000"),
        ("a", "environment", "OUT"),
        ("m", "host", "elsewhere.example"),
        ("m", "environment", "MINE"),
        ("k", "file", "knowledge.db"),
        ("k", "host", "docs.example"),
        ("k", "file", str(tmp_path)),
        ("door", "environment", "JWT"),
    }


@pytest.mark.parametrize(
    "provider",
    sorted(set(get_args(Provider)) - {"mock", "llama.cpp-local", "openai-compatible"}),
)
def test_the_footprint_agrees_with_the_providers(provider, monkeypatch):
    service = create_llm(provider, model="m", api_key="unused").service
    monkeypatch.delenv(service.url_variable, raising=False)
    blueprint = validate_blueprint(document(node("m", "llm", provider=provider, model="m")))
    assert [use.name for use in footprint(blueprint)] == [urlsplit(service.url).netloc, *service.key_variables]
    if service.url_variable:
        monkeypatch.setenv(service.url_variable, "http://me:hush@box:1/v1")
        assert footprint(blueprint)[0].name == "box:1"
