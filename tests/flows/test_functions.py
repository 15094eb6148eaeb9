"""A function in a flow gets the previous output as its annotated type, or does not run."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest

from protolink_bus.flows import Pipeline

if TYPE_CHECKING:
    from collections.abc import Sequence

    from protolink_bus import Run


@dataclass
class Item:
    count: int


async def given(kind, output):
    got = []

    def take(value):
        got.append(value)

    take.__annotations__ = {"value": kind}
    return await Pipeline([lambda _: output, take]).execute("go"), got


@pytest.mark.parametrize(
    ("kind", "output", "wanted"),
    [
        (str, {"a": 1}, '{"a":1}'),
        (str | None, "123", "123"),
        (bytes, "some text", b"some text"),
        (bytes, b"\xff\x00", b"\xff\x00"),
        (Decimal, "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
        (list[Item], '```json\n[{"count": "2"}]\n```', [Item(2)]),
        (list[int], "```JSON [1] ```", [1]),
        (list[int], "Here you are:\r\n```json\r\n[1]\r\n```\r\nAnything else?", [1]),
    ],
)
async def test_the_output_comes_as_the_annotated_type(kind, output, wanted):
    assert (await given(kind, output))[1] == [wanted]


@pytest.mark.parametrize(
    ("kind", "output"),
    [(list[str], "Sorry, I cannot."), (int, "many"), (int, "```\n1\n```\nor\n```\n2\n```"), (Item, {"size": 1})],
)
async def test_an_output_that_does_not_fit_fails_the_step_before_it_runs(kind, output):
    task, got = await given(kind, output)
    assert not got
    assert "The step 'take' cannot take the output before it" in task.error


async def test_a_type_that_only_checkers_import_spoils_no_other():
    def count(item: Item, context: Run) -> Sequence[object]:
        return [item.count, bool(context.task_id)]

    assert (await Pipeline([count]).execute('{"count": 2}')).result == [2, True]


async def test_a_file_reaches_a_function_with_no_annotations_as_bytes():
    assert (await Pipeline([lambda _: b"\xff\x00", lambda data: list(data)]).execute("go")).result == [255, 0]


async def test_the_run_and_the_task_are_given_wherever_they_stand():
    def repeat(text, times=2, run=None, *, task):
        return [text * times, run.task_id == task.id]

    assert (await Pipeline([repeat]).execute("go")).result == ["gogo", True]
