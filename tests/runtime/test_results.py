"""What comes back is what went in."""

import dataclasses
import enum
import random
import re
import sys
import threading
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import numpy
import pydantic
import pytest
from pydantic import BaseModel, Field

from protolink_bus import Agent, Task, Tool
from protolink_bus.data.annotations import returns_of
from protolink_bus.data.classes import UnknownClassError
from protolink_bus.data.results import Typed, as_fields, from_fields, give_back, record
from protolink_bus.data.values import encode, to_json
from protolink_bus.errors import OutcomeUnknownError, UsageError
from protolink_bus.flows import Pipeline
from tests.runtime.generated_values import exactly, generate

if TYPE_CHECKING:
    from collections.abc import Sequence

    from protolink_bus import Run

T = TypeVar("T")


@dataclasses.dataclass
class Approved:
    reason: str


@dataclasses.dataclass
class Declined:
    reason: str


class Price(BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


class Page(BaseModel, Generic[T]):
    items: list[T]


class Account(BaseModel, extra="allow"):
    token: pydantic.SecretStr | None = None
    password: str = Field("", exclude=True)
    at: datetime | None = None
    _session: str = ""


@dataclasses.dataclass
class Guarded:
    n: int

    def __post_init__(self):
        self.n, self._lock = self.n + 1, threading.Lock()


class Times(pydantic.RootModel[list[datetime]]):
    pass


class Rule(BaseModel):
    pattern: re.Pattern


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


class Text(str):
    pass


class Stamp(datetime):
    pass


class Nameless(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=1)


BERLIN = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Berlin"))


def stored(value, kind):
    return msgspec.json.decode(encode(as_fields(record(value, kind, "f"))))


def read(payload, kind):
    return give_back(from_fields(payload["result"], payload.get("typed")), kind, "f")


def again(value, kind):
    return read(stored(value, kind), kind)


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_no_generated_value_comes_back_changed(batch):
    for seed in range(batch * 250, batch * 250 + 250):
        kind, make = generate(random.Random(seed))
        for value in make(), make():
            before, payload = exactly(value), stored(value, kind)
            first = give_back(record(value, kind, "f"), kind, "f")
            assert exactly(first) == exactly(read(payload, kind)) == exactly(value) == before, seed
            assert payload["result"] == to_json(value, "It"), seed


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, "a"),
        (float, 1.5),
        (dict, {"a": [1, None]}),
        (dict[str, Any], {"a": {"b": 1.5}}),
        (list[int] | None, [1]),
        (bytes, b"\xff"),
        (datetime, datetime(2027, 1, 1, tzinfo=UTC)),
        (list[Approved], [Approved("ok")]),
        (Page[int], Page[int](items=[1])),
        (Rule, Rule(pattern="a+")),
        (Any, BERLIN),
    ],
)
def test_nothing_is_added_where_the_json_form_is_enough(kind, value):
    assert stored(value, kind) == {"result": to_json(value, "It")}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (dict[str, int], {"a": "5"}),
        (int, "5"),
        (Approved, {"reason": "ok"}),
        (dict, {1: "a", "1": "b"}),
        (object, Page[Price](items=[Price(cents=3)])),
        (list, [Rights.READ | Rights.WRITE, pydantic.HttpUrl("http://example.com")]),
        (dict, {"rows": defaultdict(list, a=[BERLIN])}),
        (Account, Account(at=BERLIN, more=date(2027, 1, 1))),
        (Guarded, Guarded(1)),
        (Times, Times([BERLIN])),
        (list[Task], [Task.create_infer("Hello")]),
    ],
)
def test_a_value_comes_back_whatever_its_annotation_would_make_of_it(kind, value):
    back = again(value, kind)
    assert (back, repr(back)) == (value, repr(value))
    assert not isinstance(value, BaseModel) or vars(back) == vars(value)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (str, str),
        (dict[str, tuple[str, datetime]], lambda text: {text: (text, BERLIN)}),
        (Approved | Declined, Declined),
        (Page[str], lambda text: Page[str](items=[]).model_copy(update={"items": [text]})),
    ],
)
def test_a_lone_surrogate_costs_one_character_and_no_type(kind, make):
    assert again(make("caf\udce9"), kind) == make("caf\ufffd")


def test_what_a_class_makes_for_itself_is_made_again():
    assert again(Guarded(1), Guarded)._lock.acquire(blocking=False)
    assert again(Account(at=BERLIN), Account).model_fields_set == {"at"}


def test_a_validator_that_would_refuse_the_value_by_now_is_not_asked():
    is_late = False

    class Offer(BaseModel):
        n: int

        @pydantic.model_validator(mode="after")
        def in_time(self):
            assert not is_late
            return self

    offer = Offer(n=1)
    payload, is_late = stored(offer, Offer), True
    assert read(payload, Offer) == offer


@pytest.mark.parametrize("kind", [Any, dict])
def test_everyday_values_come_back_plain(kind):
    given = [numpy.mean([1, 2]), numpy.int64(3), numpy.bool_(True), Text("x"), {"a": 1}.keys(), {Text("k"): 1}]
    assert exactly(again({"all": given}, kind)) == exactly({"all": [1.5, 3, True, "x", ["a"], {"k": 1}]})


def test_everyday_values_have_a_json_form():
    given = [Stamp(2027, 1, 1), Counter([None, True, (1, "a")]), numpy.float32("nan"), Page(items=[numpy.int8(1)])]
    assert again(given, Any) == ["2027-01-01T00:00:00", {"null": 1, "true": 1, '[1,"a"]': 1}, "NaN", {"items": [1]}]
    assert exactly(again(Stamp(2027, 1, 1), Stamp)) == exactly(datetime(2027, 1, 1))


def with_session():
    account = Account()
    account._session = "hunter2"
    return account


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (Account(password="hunter2"), "excluded field"),
        (with_session(), "private attribute"),
        (datetime(2027, 1, 1, tzinfo=Nameless()), "time zone"),
        (dataclasses.make_dataclass("Local", ["a"])(1), "the class .*Local"),
    ],
)
def test_what_cannot_come_back_is_recorded_as_done_and_raises(value, why):
    payload = stored([value], list[Account | datetime])
    assert payload["result"] == to_json([value], "It") and b"hunter2" not in encode(payload)
    with pytest.raises(UsageError, match=f"'f' ran, but its result cannot come back as it was: .*{why}"):
        read(payload, list[Account | datetime])


def test_a_secret_is_masked_in_the_typed_form_too():
    payload = stored(Account(token="hunter2", at=BERLIN), Account)
    assert "typed" in payload and b"hunter2" not in encode(payload)
    assert read(payload, Account).token.get_secret_value() == "**********"


@pytest.mark.parametrize(
    "form",
    [
        ["object", "this:Zen", [], False],
        ["object", "threading:Thread", [], False],
        ["text", "builtins:list", "a"],
        ["enum", "builtins:list", "a"],
        ["nonsense"],
    ],
)
def test_a_record_imports_nothing_and_makes_only_data(form):
    with pytest.raises(UnknownClassError, match="The recorded result of 'f' cannot be read"):
        give_back(Typed(None, [form]), object, "f")
    assert "this" not in sys.modules


def test_a_class_may_move_and_gain_or_lose_fields():
    payload = stored(Declined("no funds"), Approved | Declined)
    newer = dataclasses.make_dataclass("Declined", [("code", int, 7)])
    payload["typed"][0][1] = "gone:Declined"
    assert read(payload, Approved | newer) == newer(7)


def test_a_result_with_no_typed_form_is_read_by_its_annotation():
    assert read({"result": [{"reason": "ok"}]}, list[Approved]) == [Approved("ok")]


def test_quoted_annotations_are_read():
    class Local(BaseModel):
        n: int

    class Loader:
        def __call__(self) -> "list[Approved]": ...

    def nested(items: list["Approved"], run: "Run | None" = None) -> dict[str, "Declined"]: ...
    def local(n) -> "Local":
        return Local(n=n)

    def unknown(n: int) -> "Sequence[Declined]": ...
    def unchecked(items: "Sequence[int]"): ...

    found = [returns_of(each) for each in (nested, partial(local, 1), Loader(), unknown, unchecked)]
    assert found == [dict[str, Declined], Local, list[Approved], object, Any]
    assert again((Declined("no"),), returns_of(unknown)) == (Declined("no"),)
    assert Tool(nested).validate({"items": [{"reason": "ok"}]}) == {"items": [Approved("ok")]}
    assert Tool(nested).signature.run_parameter == "run"
    assert Tool(unknown).output_schema is None
    assert Tool(unchecked, input_schema={"items": list[int]})
    with pytest.raises(UsageError, match=r"'Sequence' is not defined\. The type of 'items'"):
        Tool(unchecked)


def decide() -> Approved | Declined:
    return Declined("no funds")


def price() -> Price:
    return Price(cents=3)


async def test_steps_and_tools_give_the_same_values_on_a_resume(client, serve):
    def reconciled() -> Approved | Declined:
        raise OutcomeUnknownError

    agent, seen = Agent("shop", tools=[decide, Tool(reconciled, reconcile=decide)]), []

    @agent.handler
    async def handle(task, run):
        seen.append([await run.step("price", price), await run.tool("decide"), await run.tool("reconciled")])
        await run.ask("Go on?")

    worker = await serve(agent)
    task = await client.send_task("shop", "go", timeout=20)
    await worker.stop()
    await serve(agent)
    await client.reply((await client.inbox())[0].id, "yes")
    assert (await client.wait(task.id, timeout=20, until_end=True)).state == "completed"
    assert len(seen) > 1 and seen == [[price(), decide(), decide()]] * len(seen)
    results = [each.payload["result"] async for each in client.events(task.id) if each.type == "action.completed"]
    assert results == [{"cents": 300}, {"reason": "no funds"}, {"reason": "no funds"}]


async def test_a_worker_without_the_recorded_class_leaves_the_task_waiting(client, serve, until):
    def version(kind):
        agent = Agent("shop")

        def load() -> Approved | kind:
            return kind("no funds")

        @agent.handler
        async def handle(task, run):
            found = await run.step("load", load)
            await run.ask("Go on?")
            return type(found).__name__

        return agent

    old = version(dataclasses.make_dataclass("Old", [("reason", str)]))
    worker = await serve(old)
    task = await client.send_task("shop", "go", timeout=20)
    await worker.stop()
    await serve(version(Declined))
    await client.reply((await client.inbox())[0].id, "yes")

    async def is_blocked():
        return "result of 'load' cannot be read" in ((await client.get_task(task.id)).status_message or "")

    await until(is_blocked)
    await serve(old)
    assert (await client.wait(task.id, timeout=30, until_end=True)).result == "Old"


async def test_the_code_cannot_change_a_recorded_result(client, serve):
    agent, seen = Agent("shop"), []
    agent.on_abort(lambda task_id, results: seen.append(results))

    @agent.handler
    async def handle(task, run):
        (await run.step("load", lambda: {"rows": [1]}))["rows"].clear()
        raise ValueError

    await serve(agent)
    await client.send_task("shop", "go", timeout=20)
    assert seen == [{"load": {"rows": [1]}}]


async def test_a_flow_hands_a_functions_value_to_the_next_as_it_is(client, serve):
    def start() -> tuple[Price, Declined]:
        return price(), Declined("no funds")

    def end(given: tuple[Price, Approved | Declined]) -> str:
        return f"{given[0].cents} {type(given[1]).__name__}"

    await serve(Pipeline([start, end], name="flow"))
    assert await client.ask("flow", "go") == "300 Declined"


class Patch(pydantic.BaseModel):
    email: str | None = None
    iban: str | None = None


async def test_a_models_unset_fields_stay_unset(serve, client):
    agent = Agent("a")

    def load() -> Patch:
        return Patch(email="ann@example.com")

    @agent.handler
    async def handle(task, run):
        return (await run.step("load", load)).model_dump(exclude_unset=True)

    await serve(agent)
    assert await client.ask("a", "go") == {"email": "ann@example.com"}
