"""Fails when the code and `subjects/` differ. Its README says how to change the contract."""

import ast
import json
import re
from pathlib import Path

import msgspec
import nats
import pytest
from jsonschema import ValidationError

import protolink_bus
from protolink_bus import AgentCard, AgentClient, RunEvent, Worker
from protolink_bus.data import requests, schedules, wire
from protolink_bus.mesh.history import History
from protolink_bus.mesh.subjects import Subjects, token, topic
from subjects.generate import generated
from tests.contract import contract, mixed

GOLDEN, GOLDEN_EVENTS = (
    json.loads((contract.FOLDER / f"golden/{name}.json").read_text()) for name in ("messages", "events")
)
TYPES = set(contract.EVENTS["definitions"])


def test_the_generated_files_are_current():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == [], "run `make contract`"


async def test_real_traffic_is_in_the_contract_and_covers_it(server):
    async with mixed.recording(server.url) as heard:
        await mixed.run(server.url)
    checked = [contract.check(subject, data) for subject, data in heard]
    assert {channel for channel, _ in checked} == set(contract.CHANNELS)
    assert {event["type"] for _, events in checked for event in events} == TYPES

    link = await nats.connect(server.url)
    try:
        for name, subject in {channel: each for (channel, _), (each, _) in zip(checked, heard, strict=True)}.items():
            reply = await link.request("$JS.API.STREAM.NAMES", json.dumps({"subject": subject}).encode(), timeout=10)
            assert (json.loads(reply.data)["streams"] or [None]) == [contract.CHANNELS[name].get("x-stream")], name
    finally:
        await link.close()


def test_every_event_type_in_the_source_is_in_the_contract():
    """Also those that the mixed run does not reach."""
    found = set()
    for path in Path(protolink_bus.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and re.search(r"(emit|instant|begin|steps\.run)$", ast.unparse(call.func)):
                texts = (each.value for each in call.args if isinstance(each, ast.Constant))
                found |= {text for text in texts if re.fullmatch(r"[a-z_]+(\.[a-z_]+)+", str(text))}
    assert {"task.status", "timer.fired"} <= found <= TYPES


@pytest.mark.parametrize(
    ("subject", "change"),
    [
        ("protolink.v1.news.a", {}),
        (None, {"type": "task.unheard_of"}),
        (None, {"colour": "blue"}),
        (None, {"payload": {"state": "working", "colour": "blue"}}),
        (None, {"payload": {"state": "tired"}}),
    ],
)
def test_the_check_can_fail(subject, change):
    golden = GOLDEN["events"]
    with pytest.raises((AssertionError, ValidationError)):
        contract.check(subject or golden["subject"], json.dumps(golden["body"] | change).encode())


@pytest.mark.parametrize("channel", GOLDEN)
def test_a_golden_message_fits_the_contract_and_is_read_whole(channel):
    subject, body = GOLDEN[channel]["subject"], GOLDEN[channel]["body"]
    assert contract.check(subject, json.dumps(body).encode())[0] == channel
    name = contract.CHANNELS[channel]["messages"]["body"]["$ref"].rpartition("/")[2]
    if kind := {**vars(wire), **vars(requests), **vars(schedules), "AgentCard": AgentCard}.get(name):
        assert json.loads(msgspec.json.encode(msgspec.convert(body, kind))) == body


def test_every_event_type_has_a_golden_event_that_the_fold_reads():
    assert set(GOLDEN_EVENTS) == TYPES
    for event in GOLDEN_EVENTS.values():
        contract.check_event(event)
        History(event["task_id"], event["agent_name"]).apply(msgspec.convert(event, RunEvent))


async def test_a_worker_runs_the_golden_submission(server):
    link = await nats.connect(server.url)
    async with Worker(mixed.clerk(), url=server.url), AgentClient(server.url) as client:
        await link.jetstream().publish(GOLDEN["submit"]["subject"], json.dumps(GOLDEN["submit"]["body"]).encode())
        await link.close()
        assert (await client.wait(GOLDEN["submit"]["body"]["task"]["id"])).result == "hi"


def test_the_rules_for_names_are_those_of_the_readme():
    readme = (contract.FOLDER / "README.md").read_text()
    assert f"`a.b é` → `{token('a.b é')}`" in readme
    assert f"`s1` → `{topic('s1')}`" in readme
    renamed = repr(Subjects(None).streams).replace("protolink.v1.", "protolink.v1.ns.N.")
    assert repr(Subjects("N").streams) == renamed.replace("PROTOLINK_", "PROTOLINK_N_")
