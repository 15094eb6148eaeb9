"""What a step gives back, or raises, is what its function did."""

import asyncio
import errno
import math
import subprocess
import urllib.error
import uuid
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, ConfigDict

from protolink_bus import Agent, RunContext, Task
from protolink_bus.data.failure import Failure
from protolink_bus.data.values import canonical, encode, restore, to_json
from protolink_bus.errors import UsageError


class RefusedError(Exception):
    def __init__(self, status, response, token):
        self.status, self.response, self.token = status, response, token

    def __str__(self):
        return f"{self.status}: {self.response['why']}"


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


class Abort(BaseException):
    pass


class Reading(BaseModel):
    model_config = ConfigDict(strict=True)
    at: datetime
    limits: tuple[float, float]


class Tagged(BaseModel):
    groups: list[set[int]]


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (subprocess.CalledProcessError(3, ["make"]), {"returncode": 3}),
        (urllib.error.HTTPError("http://shop", 404, "Not Found", {}, None), {"code": 404}),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.txt"), {"errno": errno.ENOENT, "filename": "a.txt"}),
        (KeyError((1, 2)), {}),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"), {}),
        (RefusedError(429, {"why": "slow down"}, "hunter2"), {"status": 429}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_stored_exception_is_caught_by_its_own_class(error, kept):
    again = Failure.of(Failure.of(error).exception()).exception()  # as from a step inside a step
    assert isinstance(again, type(error))
    assert str(again) == str(error)
    assert {name: getattr(again, name) for name in kept} == kept
    assert b"hunter2" not in encode(Failure.of(error))


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (ValueError("no rows"), "ValueError: no rows"),
        (UnprintableError(), "UnprintableError"),
        (Abort("x"), "Abort: x"),
    ],
)
async def test_a_task_group_fails_with_its_cause_whatever_that_is(client, serve, error, said):
    agent = Agent("grouped")

    async def fail():
        raise error

    @agent.handler
    async def handle(task, run):
        async with asyncio.TaskGroup() as group:
            group.create_task(run.step("fail", fail))

    await serve(agent)
    assert (await client.send_task("grouped", "go", timeout=20)).error == said


def test_nan_and_infinity_do_not_become_none():
    stored = to_json([math.inf, None, -math.inf, math.nan, 2**70], "It")
    assert stored == ["Infinity", None, "-Infinity", "NaN", 2**70]
    assert restore(stored[:3], list[float | None]) == [math.inf, None, -math.inf]


def test_a_strict_model_comes_back_as_itself():
    reading = Reading(at=datetime.now(UTC), limits=(0.0, math.inf))
    assert restore(to_json(reading, "It"), Reading) == reading


def test_equal_models_are_the_same_argument_whatever_the_order_of_their_sets():
    one, other = Tagged(groups=[[0, 8]]), Tagged(groups=[[8, 0]])
    assert list(one.groups[0]) != list(other.groups[0])
    assert canonical(one) == canonical(other)


async def test_a_context_of_the_wrong_type_is_refused_and_not_dropped(client):
    with pytest.raises(UsageError, match="context is a RunContext"):
        await client.submit("anyone", "go", context={"permissions": {"*": "deny"}})
    with pytest.raises(UsageError, match="session_id is text"):
        RunContext(session_id=uuid.uuid4())


def test_a_task_takes_any_type_as_its_output_schema():
    part = Task.create_infer("List them.", output_schema=list[int]).messages[0].parts[0]
    assert part.metadata["output_schema"] == {"type": "array", "items": {"type": "integer"}}
