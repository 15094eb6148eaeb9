"""Holds a message against the files in `subjects/`, using none of the library's code."""

import json
import re
from pathlib import Path

import yaml
from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7

FOLDER = Path(__file__).parents[2] / "subjects"
API = yaml.safe_load((FOLDER / "asyncapi.yaml").read_text())
CHANNELS = API["channels"]
WIRE, EVENTS = (json.loads((FOLDER / f"schemas/{name}.json").read_text()) for name in ("wire", "events"))

# Readers must accept fields that they do not know, but our own writers may send none that the contract lacks.
for name, schema in (WIRE["definitions"] | EVENTS["definitions"]).items():
    if "properties" in schema and name != "task.progress":
        schema["additionalProperties"] = False
_registry = Registry().with_resources(
    (f"schemas/{name}.json", DRAFT7.create_resource(document))
    for name, document in (("wire", WIRE), ("events", EVENTS))
)


def resolved(node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return API["components"][section][name]


def _pattern(channel):
    def parameter(found):
        return f"(?:{resolved(channel['parameters'][found[1]]).get('x-pattern', '[A-Za-z0-9_=-]+')})"

    return re.compile(re.sub(r"\\\{(\w+)\\\}", parameter, re.escape(channel["address"])))


_PATTERNS = {name: _pattern(channel) for name, channel in CHANNELS.items()}


def validate(value, schema):
    Draft7Validator(schema, registry=_registry).validate(value)


def channel_of(subject):
    names = [name for name, pattern in _PATTERNS.items() if pattern.fullmatch(subject)]
    assert len(names) == 1, f"{subject} fits these channels of asyncapi.yaml: {names}"
    return names[0]


def check(subject, data):
    """Raises unless the message is in the contract. Gives its channel's name, and the events in it."""
    channel = CHANNELS[name := channel_of(subject)]
    messages = [resolved(each) for each in channel["messages"].values()]
    fitting = [each for each in messages if each.get("x-empty", False) == (not data)]
    assert fitting, f"{subject} may not have the body {data[:100]}"
    if "payload" not in fitting[0]:
        return name, []
    body = json.loads(data)
    if data.startswith(b'{"$object":') and "x-stream" in channel:
        validate(body, {"$ref": "schemas/wire.json#/definitions/Reference"})
        return name, []
    validate(body, fitting[0]["payload"])
    events = body["events"] if name == "journal" else [body] if name == "events" else []
    events = [each for each in events if name == "journal" or not each["payload"].get("truncated")]
    for event in events:
        check_event(event)
    return name, events


def check_event(event):
    assert event["type"] in EVENTS["definitions"], f"subjects/payloads.py lacks the event type {event['type']}"
    validate(event, {"$ref": "schemas/wire.json#/definitions/RunEvent"})
    validate(event["payload"], {"$ref": f"schemas/events.json#/definitions/{event['type']}"})
