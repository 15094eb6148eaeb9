"""Generated modules at work."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import AsyncExitStack
from typing import get_args

import aiohttp
import jwt
import pytest

from protolink_bridges import Bridge
from protolink_bus import Agent, AgentClient, MockLLM, RunContext, Task, Worker
from protolink_bus.errors import ProtolinkError
from protolink_bus.telemetry import RunStore
from protolink_studio import StudioRuntimeManager, default_studio_blueprint, generate_studio_code
from protolink_studio.blueprint import footprint, read_document, validate_blueprint
from protolink_studio.blueprint.kinds.llm import LLMConfig, Provider
from protolink_studio.mesh.reader import Reader
from tests.studio.making import SAMPLES, behind_a_token, document, edge, imported, node

SECRET = "a secret that is long enough to sign with"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NATS_URL", raising=False)


@pytest.fixture
async def start(monkeypatch):
    """Gives a blueprint's module, started, with a client of its bus as `client`."""
    async with AsyncExitStack() as stack:

        async def start(blueprint):
            monkeypatch.setenv("NATS_URL", f"memory://{uuid.uuid4().hex}")
            module = imported(blueprint)
            stack.push_async_callback(module.stop)
            await module.start()
            module.client = await stack.enter_async_context(AgentClient())
            return module

        yield start


def speaker(name, *replies, **config):
    model = node(f"{name}-model", "llm", advanced={"sequential_responses": list(replies)})
    return [node(name, "agent", **config), model, edge(f"{name}-model", name)]


def attached(agent, id, module_type, implementation, **config):
    return [node(id, "module", module_type=module_type, implementation=implementation, **config), edge(id, agent)]


async def visited(module, task):
    return [each.agent for each in await module.client.get_tree(task.id)][1:]


async def test_a_router_follows_the_step_before(start):
    module = await start(read_document(SAMPLES / "ferry_desk.studio.json"))
    task = await module.run_flow("ferry_desk", "Where is my bag?")
    assert (task.result, await visited(module, task)) == ("Your bag is at pier 3.", ["clerk", "lost_property"])
    assert "sailing times or lost property" in module.agents["clerk"].llm.calls[0][0].content


async def test_a_graph_loops_until_its_condition_holds(start):
    module = await start(read_document(SAMPLES / "recipe_loop.studio.json"))
    verdicts = iter(["More salt.", " APPROVED! "])
    module.agents["taster"].llm.replies = [lambda _: next(verdicts)]
    task = await module.run_flow("kitchen", "Soup")
    assert task.result == "Today: leek soup."
    assert await visited(module, task) == ["cook", "taster", "cook", "taster", "printer"]


@pytest.mark.parametrize(
    ("test", "value", "said", "holds"),
    [
        ("equals", "Yes ", " yes\n", True),
        ("equals", "yes", "yes, but", False),
        ("not_contains", "error", "All is well", True),
        ("not_contains", "error", "An ERROR", False),
        ("route", "Refund", "I say [ROUTE: refund]", True),
        ("route", "Lost Property", "[ROUTE: lost_property]", True),
        ("route", "Lost Property", "[ROUTE: Lost Property]", True),
        ("route", "lost_property", "[ROUTE: Lost property]", True),
        ("route", "Возврат денег", "[ROUTE: возврат_денег]", True),
        ("route", "退款", "[ROUTE: 查询]", False),
        ("route", "refund", "A refund? [ROUTE: other]", False),
    ],
)
async def test_each_kind_of_condition(start, test, value, said, holds):
    members = [node("g", "flow", flow_type="graph"), edge("g", "a"), edge("g", "b")]
    branch = edge("a", "b", condition={"test": test, "value": value})
    module = await start(document(*members, *speaker("a", said), *speaker("b", "Taken"), branch))
    assert await visited(module, await module.run_flow("g", "Go")) == ["a", "b"][: 1 + holds]


async def test_an_edge_to_or_from_a_nested_flow_is_only_a_step(start):
    graph = [node("g", "flow", flow_type="graph"), *(edge("g", id) for id in ("writer", "checks", "printer"))]
    steps = [node("checks", "flow"), edge("checks", "checker"), edge("writer", "checks"), edge("checks", "printer")]
    agents = [*speaker("writer", "Draft"), *speaker("checker", "Fine"), *speaker("printer", "Done")]
    module = await start(document(*graph, *steps, *agents))
    assert await visited(module, await module.run_flow("g", "Go")) == ["writer", "checker", "printer"]


def switchboard(table, *routes, **clerk):
    """A clerk that chooses by keyword, before a router. Each route is its edge's label and its agent's label."""
    items = [node("line", "flow"), node("switch", "flow", flow_type="router"), node("clerk", "agent", **clerk)]
    items += [edge("line", "clerk"), edge("line", "switch")]
    items += [node("m", "llm", advanced={"mock_responses": table}), edge("m", "clerk")]
    for number, (label, name) in enumerate(routes):
        agent, *model = speaker(f"a{number}", f"Route {number}")
        items += [agent | {"label": name}, *model, edge("switch", agent["id"], label=label)]
    return document(*items)


@pytest.mark.parametrize(
    ("routes", "keys", "clerk"),
    [
        ([("", "Billing"), ("", "Tech")], ["billing", "tech"], {}),
        ([("", "Billing"), ("", "Tech")], ["billing", "tech"], {"system_prompt": "Choose billing or tech."}),
        ([("", "退款"), ("", "查询")], ["退款", "查询"], {}),
        ([("Возврат 1", "A"), ("Оплата 1", "B")], ["возврат_1", "оплата_1"], {}),
        ([("Go++", "A"), ("Go#", "B")], ["go_2", "go"], {}),
        ([("Café", "A"), ("退款", "Refunds")], ["caf", "refunds"], {}),  # the keys that 0.1.0 gave
    ],
)
async def test_every_route_can_be_taken(start, routes, keys, clerk):
    module = await start(switchboard({key: f"[ROUTE: {key}]" for key in keys}, *routes, **clerk))
    assert [(await module.run_flow("line", f"About {key}")).result for key in keys] == ["Route 0", "Route 1"]


@pytest.mark.parametrize("flow_type", ["pipeline", "parallel", "graph"])
@pytest.mark.parametrize("order", [("clerk", "billing"), ("billing", "clerk")])
async def test_what_a_flow_or_a_registry_tells_a_mock_is_no_keyword(start, flow_type, order):
    table = dict.fromkeys(["billing", "person", "flow"], "Matched")
    items = [node("f", "flow", flow_type=flow_type), *(edge("f", id) for id in order), *speaker("billing", "Paid")]
    items += [node("clerk", "agent"), node("m", "llm", advanced={"mock_responses": table}), edge("m", "clerk")]
    module = await start(document(*items, node("r", "registry"), edge("r", "clerk"), edge("r", "billing")))
    tree = await module.client.get_tree((await module.run_flow("f", "Hello")).id)
    heard = module.agents["clerk"].llm.calls[0][0].content
    assert "billing" in heard
    assert [each.result for each in tree if each.agent == "clerk"] == ["Studio mock response"]


async def test_tools_whose_labels_give_one_name_are_all_built(start):
    tools = [node("t1", "tool", "退款"), node("t2", "tool", "查询"), edge("t1", "a"), edge("t2", "a")]
    built = (await start(document(node("a", "agent"), *tools))).agents["a"].tools
    assert [tool.function()["message"] for tool in built.values()] == ["退款 completed.", "查询 completed."]


def test_a_secret_header_comes_from_its_variable(monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "the-key")
    model = node("m", "llm", provider="ollama", model="small", headers={"X-Team": "a", "X-Team-Key_env": "TEAM_KEY"})
    blueprint = validate_blueprint(document(node("a", "agent"), model, edge("a", "m")))
    module = imported(blueprint)
    module.build()
    assert module.agents["a"].llm._headers == {"X-Team": "a", "X-Team-Key": "the-key"}
    assert "TEAM_KEY" in [use.name for use in footprint(blueprint)]


async def test_an_endless_graph_and_an_empty_flow_stop_nothing_else(start):
    loop = [node("g", "flow", flow_type="graph"), edge("g", "a"), edge("g", "b"), edge("a", "b"), edge("b", "a")]
    module = await start(document(*loop, *speaker("a", "x"), *speaker("b", "y"), node("empty", "flow")))
    assert "50 visits" in (await module.run_flow("g", "Go")).error
    assert (await module.run_flow("empty", "As it came")).result == "As it came"


async def test_only_a_shared_registry_lets_an_agent_delegate(start):
    calls = [{"type": "agent_call", "agent": name, "action": "infer", "prompt": "Hi"} for name in ("The Peer", "alone")]
    registry = [node("r", "registry"), edge("r", "lead"), edge("r", "peer")]
    peer = speaker("peer", "Hello")
    peer[0]["config"]["name"] = "The Peer"
    module = await start(document(*speaker("lead", *calls, "Done"), *peer, *speaker("alone", "No"), *registry))
    assert await visited(module, await module.client.send_task("lead", "Go")) == ["The Peer"]


async def test_a_registry_admits_agents_that_join_later(start):
    calls = [{"type": "agent_call", "agent": name, "prompt": "Hi"} for name in ("late", "alone", "line")]
    others = [*speaker("alone", *calls, "Done"), node("line", "flow"), edge("line", "lead")]
    module = await start(document(*speaker("lead", *calls, "Done"), node("r", "registry"), edge("r", "lead"), *others))
    async with Worker(Agent("late", "Came afterwards.", llm=MockLLM(["Here"]))):
        assert await visited(module, await module.client.send_task("lead", "Go")) == ["late"]
        assert await visited(module, await module.client.send_task("alone", "Go")) == []
    briefing = module.agents["lead"].llm.calls[0][0].content
    assert "Came afterwards" in briefing and "alone agent" not in briefing


async def test_a_mesh_wide_bridge_has_no_way_to_an_agent_that_wants_a_token(start, monkeypatch):
    monkeypatch.setenv("DOOR_KEY", SECRET)
    flows = [node("inner", "flow"), edge("inner", "desk"), node("outer", "flow"), edge("outer", "inner")]
    peer = [*speaker("peer", "Hi"), node("r", "registry"), edge("r", "peer"), edge("r", "desk")]
    module = await start(document(*guarded()["nodes"], *guarded()["edges"], *flows, *peer, *speaker("open", "Hi")))
    async with Bridge(port=0) as bridge, aiohttp.ClientSession(bridge.address) as http:
        assert [each["name"] for each in (await (await http.get("/agents")).json())["agents"]] == ["open"]
        body = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}}
        for name in "open", "desk", "inner", "outer", "peer":
            reply = await http.post(f"/agents/{name}/message:send", json=body, headers={"A2A-Version": "1.0"})
            assert reply.status == (200 if name == "open" else 404)
    calls = [{"type": "agent_call", "agent": name, "prompt": "Hi"} for name in ("desk", "outer", "peer")]
    async with Worker(Agent("stranger", llm=MockLLM([*calls, "Done"]))):
        tree = await module.client.get_tree((await module.client.send_task("stranger", "Go")).id)
    assert [each.state for each in tree[1:]] == ["rejected"] * 3
    assert (await module.run_flow("outer", "Hello")).result == "Welcome"


async def test_only_a_valid_credential_lets_an_agent_call_one_that_wants_a_token(start, monkeypatch):
    monkeypatch.setenv("DOOR_KEY", SECRET)
    module = await start(behind_a_token())
    assert await visited(module, await module.client.send_task("lead", "Go")) == []
    assert any("cannot call safe" in each.message for each in generate_studio_code(behind_a_token()).warnings)
    monkeypatch.setenv("PASS", jwt.encode({"iss": "them"}, SECRET))
    with pytest.raises(ProtolinkError, match="token in PASS is refused: Invalid issuer"):
        await start(behind_a_token(credentials_env="PASS"))
    monkeypatch.setenv("PASS", jwt.encode({"iss": "us"}, SECRET))
    module = await start(behind_a_token(credentials_env="PASS"))
    tree = await module.client.get_tree((await module.client.send_task("lead", "Go")).id)
    assert [(each.agent, each.state) for each in tree] == [("lead", "completed"), ("safe", "completed")]


@pytest.mark.parametrize("path", ["/v1/desk/", "/caf\u00e9"])
async def test_an_agent_answers_at_the_path_of_its_url(start, capsys, path):
    await start(document(*speaker("desk", "Welcome", transport="http", url=f"http://127.0.0.1:0{path}")))
    url = capsys.readouterr().err.partition("A2A at ")[2].split()[0] + path.rstrip("/")
    body = {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}}
    async with aiohttp.ClientSession(headers={"A2A-Version": "1.0"}) as http:
        assert (await (await http.get(f"{url}/.well-known/agent-card.json")).json())["name"] == "desk"
        assert "Welcome" in await (await http.post(f"{url}/message:send", json=body)).text()


async def test_a_models_prices_reach_the_charts(start):
    profile = {"input_cost_per_million": "2.5", "output_cost_per_million": 10, "currency": "EUR"}
    module = await start(
        document(node("a", "agent"), node("m", "llm", advanced={"metrics_profile": profile}), edge("a", "m"))
    )
    usage = (await module.client.send_task("a", "Go")).usage
    cost = pytest.approx((usage.input_tokens * 2.5 + usage.output_tokens * 10) / 1e6)
    for by in "agent", "model":
        assert (await Reader(module.client).telemetry("1h", by, None, None))["total"]["cost"] == {"EUR": cost}
    assert usage.output_tokens


async def test_each_type_of_module_takes_effect(start, tmp_path, capsys):
    (tmp_path / "hours.txt").write_text("The gate opens at nine.")
    module = await start(
        document(
            *speaker("desk", "Noted", state=["conversation"], retrieval="always", register=False),
            *speaker("quiet", "Hush"),
            *[node("refund", "tool", capabilities=["money.out"], response_template="Paid"), edge("refund", "desk")],
            *attached("desk", "s", "storage", "sqlite", path="talk.db"),
            *attached("desk", "t", "telemetry", "local", capture_payloads=False),
            *attached("desk", "l", "logger", "file"),
            *attached("desk", "r", "run_store", "sqlite", table_prefix="mine"),
            *attached("desk", "p", "policy", "capability", rules={"money.*": "require_approval"}),
            *attached("desk", "k", "knowledge", "sqlite", sources=["hours.txt", "the gate shuts at six"]),
            *attached("quiet", "q", "logger", "quiet"),
        )
    )
    client, session = module.client, RunContext(session_id="s")
    assert [card.name for card in await client.discover()] == ["quiet"]
    for agent in "desk", "quiet":
        for prompt in "PRIVATE gate hours?", "And the gate tomorrow?":
            await client.ask(agent, prompt, context=session)
    heard = repr(module.agents["desk"].llm.calls[-1])
    assert "PRIVATE" in heard and "opens at nine" in heard and "shuts at six" in heard
    assert "PRIVATE" not in repr(module.agents["quiet"].llm.calls[-1])
    assert await module.agents["desk"].storage.keys()
    waiting = await client.send_task("desk", Task.create_tool_call("refund", {"to": "me"}))
    await client.approve(waiting.requests[0].id)
    result = (await client.wait(waiting.id, until_end=True)).result
    assert result == {"ok": True, "tool": "refund", "input": {"to": "me"}, "message": "Paid"}
    await module.stop()
    traces, log = (tmp_path / "traces.jsonl").read_text(), (tmp_path / "protolink.log").read_text()
    assert "execute_tool refund" in traces and "PRIVATE" not in traces and "quiet" not in traces
    assert waiting.id in log and "quiet" not in log
    assert capsys.readouterr().err == ""
    assert [row.agent for row in await RunStore("runs.db", table_prefix="mine").list_tasks()] == ["desk"] * 3
    assert (tmp_path / "knowledge.db").exists()


@pytest.mark.parametrize("provider", [each for each in get_args(Provider) if each not in ("mock", "llama.cpp-local")])
def test_a_models_fields_reach_its_provider(provider, monkeypatch):
    monkeypatch.setenv("MY_KEY", "the-key")
    optional = {"api_key_env": "MY_KEY", "base_url": "http://127.0.0.1:1/v1", "supports_tool_calling": True}
    given = {key: value for key, value in optional.items() if LLMConfig.applies(key, {"provider": provider})}
    tuning = {"temperature": 0, "max_tokens": 9, "advanced": {"metrics_profile": {"context_window": 4096}}}
    model = node("m", "llm", provider=provider, model="small", **given, **tuning)
    module = imported(document(node("a", "agent"), model, edge("a", "m")))
    module.build()
    llm = module.agents["a"].llm
    assert (llm.provider, llm.model, llm.context_window) == (provider, "small", 4096)
    assert llm.model_params == {"temperature": 0, "max_tokens": 9}
    assert llm.base_url.startswith("http://127.0.0.1:1") == ("base_url" in given)
    assert (llm._key == "the-key") == ("api_key_env" in given)
    assert bool(llm.supports_tool_calling) or "supports_tool_calling" not in given


def guarded():
    door = attached("desk", "door", "auth", "bearer", secret_env="DOOR_KEY", issuer="us", audience="desk")
    return document(*speaker("desk", "Welcome"), *door, *attached("desk", "t", "telemetry", "local"))


async def test_a_missing_variable_is_named_at_the_start(start):
    with pytest.raises(ProtolinkError, match="DOOR_KEY"):
        await start(guarded())


async def test_serve_takes_a_modules_bridge_and_sinks_and_its_own_flags(nats, tmp_path):
    (tmp_path / "desk.py").write_text(generate_studio_code(guarded()).source)
    flags = ["--url", nats["url"], "--namespace", nats["namespace"], "--run-store", "flag.db", "--log-file", "flag.log"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "protolink_cli", "serve", "desk.py", *flags),
        env=os.environ | {"DOOR_KEY": SECRET},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        address = (await process.stderr.readline()).decode().split()[-1]
        assert b"Serving desk" in await process.stdout.readline()
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}
        request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        async with aiohttp.ClientSession() as session:
            for issuer, status in ("them", 401), ("us", 200):
                token = jwt.encode({"sub": "me", "exp": time.time() + 600, "iss": issuer, "aud": "desk"}, SECRET)
                headers = {"Authorization": f"Bearer {token}", "A2A-Version": "1.0"}
                async with session.post(address, json=request, headers=headers) as response:
                    assert (response.status, "Welcome" in await response.text()) == (status, status == 200)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()
    [row] = await RunStore("flag.db").list_tasks()
    assert row.id in (tmp_path / "traces.jsonl").read_text()
    assert row.id in (tmp_path / "flag.log").read_text()


def test_the_command_gives_a_script_that_runs_offline(tmp_path):
    def run(*words):
        return subprocess.run([sys.executable, *words], capture_output=True, text=True)

    (tmp_path / "starter.json").write_text(json.dumps(default_studio_blueprint().to_json()))
    (tmp_path / "starter.py").write_text(run("-m", "protolink_cli", "blueprint", "generate", "starter.json").stdout)
    done = run("starter.py", "main_pipeline", "What is", "six times seven?")
    assert (done.returncode, done.stdout) == (0, "Six times seven is 42.\n")
    assert "bus in memory" in done.stderr
    (tmp_path / "bad.json").write_text(json.dumps(document(node("a", "agent", rol="worker"))))
    refused = run("-m", "protolink_cli", "blueprint", "validate", "bad.json", "--json")
    assert (refused.returncode, json.loads(refused.stdout)["problems"][0]["field"]) == (2, "config.rol")


async def test_the_runtime_manager_runs_and_stops_a_blueprint(until):
    manager = StudioRuntimeManager()
    await manager.run(default_studio_blueprint())
    try:
        await until(lambda: "Serving assistant, main_pipeline" in manager.status()["logs"], 60)
    finally:
        await manager.stop()
    assert manager.status()["state"] == "stopped"
