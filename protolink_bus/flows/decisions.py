"""Reading a route from a step's output, without mistaking what the step only repeats for what it decided."""

import re
from collections.abc import Iterator
from typing import Any

from protolink_bus.data.content import Part
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.flows.parameters import as_data
from protolink_bus.flows.visit import GIVEN

_TAG = re.compile(r"\[\s*+ROUTE\s*+:([^\[\]\n]{1,250}+)\]", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_NEAR = 80


def route_of(task: Task) -> str | None:
    """For a graph's condition: the key that the step before chose, as a router reads it, in lower case."""
    asked = [part for message in task.messages[:-1] for part in message.parts]
    found = read_decisions(task.messages[-1].parts if task.messages else [], asked + task.flow_state.get(GIVEN, []))
    return as_text(found[0]["route_key"]).strip().casefold() if len(found) == 1 else None


def read_decisions(output: list[Part], given: list[Part]) -> list[dict[str, Any]]:
    """The decisions in `output`, one for each key. More than one means that it is ambiguous.

    A route part is made by code, and always counts. JSON and tags are text, which whoever wrote `given` can supply.
    """
    found = [each.content for each in output if each.type in ("route", "decision") and _is_decision(each.content)]
    if not found:
        said = [each.content for each in output if each.type in ("text", "json", "infer_output")]
        read = [each.content for each in given if each.type != "file"]
        copies = [as_data(each) for each in read]
        whole = (as_data(each, among_prose=False) for each in said)  # among prose, it may be a quotation
        found = [each for each in whole if _is_decision(each) and each not in copies]
        found = found or [{"route_key": key} for key in _own_tags(said, read)]
    return list({as_text(each["route_key"]).strip().casefold(): each for each in found}.values())


def _is_decision(value: Any) -> bool:
    return isinstance(value, dict) and "route_key" in value


def _own_tags(said: list[Any], read: list[Any]) -> Iterator[str]:
    """A tag is a quotation if the input has it too, next to the same word or with no words around it at all."""
    quotable: set[tuple[str, str, str]] = set()
    for text in _texts(read):
        for key, before, after in _tags(text):
            key = key.casefold()
            quotable |= {(key, before, ""), (key, "", after)} if before and after else {(key, before, after)}
    for text in said:
        for key, before, after in _tags(text) if isinstance(text, str) else ():
            if quotable.isdisjoint((key.casefold(), *words) for words in ((before, ""), ("", after), ("", ""))):
                yield key


def _tags(text: str) -> Iterator[tuple[str, str, str]]:
    """Each tag's key, with the word before and the word after it."""
    for tag in _TAG.finditer(text):
        before = _WORD.findall(text, max(0, tag.start() - _NEAR), tag.start())
        after = _WORD.findall(text, tag.end(), tag.end() + _NEAR)
        yield tag[1].strip(" \t\"'`*"), "".join(before[-1:]).casefold(), "".join(after[:1]).casefold()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
