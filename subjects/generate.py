"""Writes the JSON Schemas, the payloads' classes and the docs' table of event types: `make contract`."""

import json
import re
from pathlib import Path

import msgspec

from protolink_bus.data import wire
from protolink_bus.data.card import AgentCard
from protolink_bus.data.schedules import ScheduleRecord
from protolink_bus.memory.access import Inquiry, Response, TenantInquiry
from protolink_bus.mesh.objects import Reference
from scripts.step_types import formatted
from subjects import payload_classes
from subjects.payloads import EVENTS

FOLDER = Path(__file__).parent
EVENTS_PAGE = FOLDER.parent / "docs/events.md"
CLASSES = FOLDER.parent / "protolink_bus/payloads.py"
BOOKKEEPING = ("instant", "reused", "same_round", "start", "after_callbacks", "engine")
DIALECT = "http://json-schema.org/draft-07/schema#"  # the one that AsyncAPI's own schemas extend


def generated():
    """The text that each generated file should have."""
    bodies = [each for each in vars(wire).values() if getattr(each, "__module__", None) == wire.__name__]
    payloads = [msgspec.defstruct(type, fields, kw_only=True) for type, (_, fields) in EVENTS.items()]
    types = [*bodies, AgentCard, ScheduleRecord, Inquiry, TenantInquiry, Response, Reference, *payloads]
    _, schemas = msgspec.json.schema_components(types, ref_template="wire.json#/definitions/{name}")
    # `discriminator` is OpenAPI's, and means something else to AsyncAPI.
    schemas = json.loads(
        json.dumps(schemas), object_hook=lambda node: {key: node[key] for key in node if key != "discriminator"}
    )
    events = {type: {"description": about, **schemas.pop(type)} for type, (about, _) in EVENTS.items()}
    return {
        FOLDER / "schemas/wire.json": _document("Message bodies", dict(sorted(schemas.items()))),
        FOLDER / "schemas/events.json": _document("The payload of each event type", events),
        CLASSES: formatted(payload_classes.source(), CLASSES),
        EVENTS_PAGE: re.sub(r"\| Type \| Payload \|.*\n(\|.*\n)+", lambda _: _table(events), EVENTS_PAGE.read_text()),
    }


def _document(title, definitions):
    return json.dumps({"$schema": DIALECT, "title": title, "definitions": definitions}, indent=2) + "\n"


def _table(events):
    rows = ["| Type | Payload | Means |", "|---|---|---|"]
    for type, schema in events.items():
        names = (
            name + "?" * (name not in schema["required"]) for name in schema["properties"] if name not in BOOKKEEPING
        )
        rows.append(f"| `{type}` | {', '.join(f'`{name}`' for name in names)} | {schema['description']} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
