"""A typed answer that may be one of several kinds, from a model that speaks in JSON actions."""

from enum import Enum

import pytest

from protolink_bus import Agent, MockLLM


class Mood(Enum):
    GOOD = "good"


@pytest.mark.parametrize(
    ("output", "content"),
    [
        (str | None, "Ada"),
        (str | None, "1815"),
        (str | None, None),
        (Mood | None, "good"),
        (int | str, 7),
        (str | list[str], ["Ada"]),
        ({"type": ["string", "null"]}, "Ada"),
        ({"type": "string"}, '"Ada" is her name'),
    ],
)
async def test_an_answer_that_fits_one_choice_is_taken(client, serve, output, content):
    await serve(Agent("a", llm=MockLLM([{"type": "final", "content": content}]), output=output))
    assert await client.ask("a", "Who?") == content


async def test_null_is_no_text(client, serve):
    await serve(Agent("a", llm=MockLLM([{"type": "final", "content": None}, "Ada"]), output={"type": "string"}))
    assert await client.ask("a", "Who?") == "Ada"
