"""What an author writes for the model reaches it, once."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NotRequired, Required, TypedDict, Unpack

import pytest
import typing_extensions
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from protolink_bus import Run, Tool
from protolink_bus.errors import InvalidArgumentsError


def documented(text, **options):
    def pay(amount: int, key: str, run: Run, **more): ...

    pay.__doc__ = text
    return Tool(partial(pay, key="hush"), **options)


def notes(tool):
    return {name: each.get("description") for name, each in tool.input_schema["properties"].items()}


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("Pay.\n\nArgs:\n    amount (int): In\n        cents.\n    key: Ours.\n    run: The run.", "Pay."),
        ("Pay.\n\nArgs:\n    amount: In cents.\n\nReturns:\n    An id.", "Pay.\n\nReturns:\n    An id."),
        ("Pay.\n\nArgs:\n    amount: In cents.\n\nNever pay twice.", "Pay.\n\nNever pay twice."),
        ("Pay.\n\nArgs:\n    amount: In cents.\n    **more: Tags.", "Pay.\n\nArgs:\n    **more: Tags."),
        ("Pay.\n\nExample:\n    amount: 5\n\nArgs:\n    amount: In cents.", "Pay.\n\nExample:\n    amount: 5"),
        ("Pay.\n\n:param int amount: In cents.\n:raises E: If poor.", "Pay.\n\n:raises E: If poor."),
        (
            "Pay.\n\nParameters\n----------\namount : int\n    In cents.\n\nNotes\n-----\nSlow.",
            "Pay.\n\nNotes\n-----\nSlow.",
        ),
    ],
)
def test_a_parameter_s_entry_moves_to_the_schema_and_the_rest_stays(text, rest):
    tool = documented(text)
    assert tool.description == rest
    assert notes(tool)["amount"].split() == ["In", "cents."]


def test_entries_stay_in_the_description_beside_a_declared_schema():
    text = "Pay.\n\nArgs:\n    amount: In cents."
    assert documented(text, input_schema={"type": "object"}).description == text


LINES = ["", "W.", "Args:", "    amount: W", "    amount (int, W): W", "        W", "    other: W", "Returns:", "    W",
         "Example:", "Raises:", "    E: W", ":param amount: W", ":type amount: W", ":returns: W", "amount : W",
         "Parameters\n----------", "Notes\n-----", "@param amount: W", "Attributes:", ": W", ":W:"]  # fmt: skip


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(LINES), max_size=10))
def test_no_word_of_a_docstring_is_lost(lines):
    parts = "\n".join(["Pay.", "", *lines]).split("W")
    words = [f"w{number}x" for number in range(len(parts) - 1)]
    tool = documented("".join(part + word for part, word in zip(parts, [*words, ""], strict=True)))
    shown = tool.description + json.dumps(tool.input_schema)
    assert [word for word in words if word not in shown] == []


class Seat(BaseModel):
    row: Annotated[int, "From the front"] = Field(alias="Row")


@dataclass
class Guest:
    name: Annotated[str, "As in the passport"]


class Meal(typing_extensions.TypedDict):
    kind: NotRequired[Annotated[str, "An IATA code"]]


def test_annotated_text_is_shown_at_any_depth():
    def book(
        day: Annotated[str, "As YYYY-MM-DD", Field(description="Local time")],
        stops: list[Annotated[str, typing_extensions.Doc("Airport codes")]] | None,
        seat: Seat,
        guest: Guest,
        meal: Meal,
    ) -> Annotated[int, "The price in cents"]:
        """Book.

        Args:
            day: Not a Sunday.
        """

    tool = Tool(book)
    assert tool.description == "Book.\n\nReturns: The price in cents"
    assert notes(tool)["day"] == "Local time\n\nAs YYYY-MM-DD\n\nNot a Sunday."
    assert notes(tool)["stops"] == "Airport codes"
    inner = [
        each["description"] for kind in tool.input_schema["$defs"].values() for each in kind["properties"].values()
    ]
    assert inner == ["As in the passport", "An IATA code", "From the front"]


def test_a_callable_object_has_both_of_its_docstrings():
    class Shop:
        """Our shop."""

        def __call__(self, item: str):
            """Order one."""

    assert Tool(Shop(), name="order").description == "Our shop.\n\nOrder one."


class Filters(TypedDict, total=False):
    """All filters must hold."""

    city: "Required[Annotated[str, 'In English']]"
    stars: Annotated[NotRequired[int], "At least"]
    tags: set[str]
    key: str


async def test_unpacked_keys_are_parameters():
    def find(query: str, **filters: Unpack[Filters]):
        """Find hotels.

        Args:
            tags: Any of these.
        """
        return filters

    tool = Tool(partial(find, key="hush"))
    assert tool.description == "Find hotels.\n\nAll filters must hold."
    assert notes(tool) == {"query": None, "city": "In English", "stars": "At least", "tags": "Any of these."}
    assert tool.input_schema["required"] == ["query", "city"]
    kwargs = tool.validate({"query": "spa", "city": "Oslo", "stars": "4"})
    assert await tool.call(kwargs) == {"city": "Oslo", "stars": 4, "key": "hush"}
    with pytest.raises(InvalidArgumentsError, match=r"town: Extra.*city: Field required|city: Field req.*town: Extra"):
        tool.validate({"query": "spa", "town": "Oslo"})
