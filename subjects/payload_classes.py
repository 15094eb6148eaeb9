"""The source of `protolink_bus/payloads.py`, which has a class for each event type in `payloads.py`."""

import re
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from subjects.payloads import EVENTS

_HEAD = '''"""A class for the payload of each event type. `make contract` writes this from `subjects/payloads.py`."""

from typing import Any, Literal

import msgspec

from protolink_bus.data.events import RunEvent
'''
_TAIL = '''

def payload_of(event: RunEvent) -> Payload | None:
    """The event's payload as the class of its type. None for a type that only a later release knows."""
    kind = _BY_TYPE.get(event.type)
    return None if kind is None else msgspec.json.decode(msgspec.json.encode(event.payload), type=kind)
'''


def source():
    imports, classes = set(), []
    names = {type: "".join(map(str.title, re.split(r"[._]", type))).replace("Llm", "LLM") for type in EVENTS}
    for type, (about, fields) in EVENTS.items():
        classes += [f"class {names[type]}(msgspec.Struct, kw_only=True):", f'    """{about}"""']
        for name, kind, *default in fields:
            classes.append(f"    {name}: {_spelt(kind, imports)}{''.join(f' = {each!r}' for each in default)}")
    union = f"Payload = ({' | '.join(names.values())})"
    table = f"_BY_TYPE: dict[str, type[Payload]] = {{{', '.join(f'{key!r}: {name}' for key, name in names.items())}}}"
    return "\n".join([_HEAD + "\n".join(sorted(imports)), *classes, union, table, _TAIL])


def _spelt(kind, imports):
    origin, parts = get_origin(kind), get_args(kind)
    if kind in (None, NoneType, Any):
        return "Any" if kind is Any else "None"
    if origin is Literal:
        return f"Literal{list(parts)}"
    if origin in (Union, UnionType):
        return " | ".join(_spelt(each, imports) for each in parts)
    if origin:
        return f"{_spelt(origin, imports)}[{', '.join(_spelt(each, imports) for each in parts)}]"
    if kind.__module__ != "builtins":
        imports.add(f"from {kind.__module__} import {kind.__name__}")
    return kind.__name__
