"""Branches that run at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack

from msgspec import structs

from protolink_bus.agent_options import MapOptions, ParallelOptions
from protolink_bus.data.content import Message, Part
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import check_name
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text, to_steady_json
from protolink_bus.errors import FlowError, UsageError
from protolink_bus.flows.flow import Flow
from protolink_bus.flows.guidance import Cards, listing, look_ahead
from protolink_bus.flows.mermaid import JUNCTION, Drawing, Figure
from protolink_bus.flows.parameters import as_data
from protolink_bus.flows.progress import Progress
from protolink_bus.flows.step import Member, Step
from protolink_bus.flows.visit import Output, Trail, Visit
from protolink_bus.options import check_count

MAX_BRANCHES = 100_000
_FILES = ("file", "uri")


class _Branch(NamedTuple):
    label: str
    step: Step
    visit: Visit


class Parallel(Flow):
    """Every branch gets the same input. The output maps each branch's label to its output.

    `branches` is a list of members, or a dict of them by label. At most `max_concurrency` run at once. A branch that
    fails cancels the rest and fails the flow, unless `collect_failures` makes its output `{"error": why}`.
    """

    def __init__(
        self,
        branches: Iterable[Member] | Mapping[str, Member],
        *,
        max_concurrency: int | None = None,
        collect_failures: bool = False,
        **options: Unpack[ParallelOptions],
    ) -> None:
        super().__init__(**options)
        if isinstance(branches, Mapping):
            self.branches: dict[str, Step] = {label: Step.of(each) for label, each in branches.items()}
        elif isinstance(branches, Iterable) and not isinstance(branches, str | set):
            self.branches = _labelled(map(Step.of, branches))
        else:
            raise UsageError(f"A Parallel takes a list or a dict of branches, not {repr(branches)[:80]}.")
        for label in self.branches:
            check_name("A branch's label", label)
        self.max_concurrency = None if max_concurrency is None else check_count("max_concurrency", max_concurrency)
        self.collect_failures = collect_failures

    @staticmethod
    def map(
        member: Member, over: Iterable[Any] | Callable[[Task], Any] | None = None, **options: Unpack[MapOptions]
    ) -> "Parallel":
        """Run one member on each item of a list, and give the list of its outputs. An item is all that it gets.

        The list is the previous output, or `over`: a list, or a function that makes one of the task. Events of
        the type `workflow.progress` say how many items are done and have failed.
        """
        return _Map(member, over, **options)

    def _steps(self) -> Iterable[Step]:
        return self.branches.values()

    async def _walk(self, visit: Visit) -> Output:
        def committee(cards: Cards) -> str:
            members = listing(step.profile(cards) for step in self._steps())
            return f"You are one of a committee that works at once. Do only your own part.{members}\n{visit.guidance}"

        guided = any(step.takes_guidance for step in self._steps())
        shared = visit.midway(await look_ahead(visit, committee) if guided else None)
        values, files = await self._fan_out(visit, [_Branch(*each, shared) for each in self.branches.items()])
        return Output(self._label, [*files, Part.json(dict(zip(self.branches, values, strict=True)))], visit.input)

    async def _fan_out(
        self, visit: Visit, branches: list[_Branch], progress: Progress | None = None
    ) -> tuple[list[Any], list[Part]]:
        """Each branch's value, and the files that they made."""
        trails = [Trail(visit.trail) for _ in branches]
        outputs: list[list[Part]] = [[] for _ in branches]
        waiting, failures = enumerate(branches), []

        async def take_branches() -> None:
            for index, (label, step, own) in waiting:
                try:
                    outputs[index] = (await step.visit(own.replace(trail=trails[index]), index, label)).parts
                except Exception as error:
                    if progress:
                        progress.item_failed()
                    if not self.collect_failures:
                        await give_up(index, error)
                        return
                    outputs[index] = [Part.json({"error": str(Failure.of(error))})]
                else:
                    if progress:
                        progress.item_done()

        async def give_up(index: int, error: Exception) -> None:
            # A recorded moment, so that a resume stops the other branches just where they were stopped.
            with visit.run.scope(f"give up {index}"):
                await visit.run.sleep(0)
            failures.append(error)
            for lane in lanes:
                lane.cancel()

        width = min(self.max_concurrency or len(branches), len(branches))
        lanes = [asyncio.create_task(take_branches()) for _ in range(width)]
        try:
            endings = await asyncio.gather(*lanes, return_exceptions=True)
        finally:
            for trail in trails:
                visit.trail.merge(trail)
        for error in [*failures, *filter(None, endings)]:
            raise error
        return [_value(parts) for parts in outputs], [
            part for parts in outputs for part in parts if part.type in _FILES
        ]

    def _as_reader(self, cards: Cards) -> str:
        return "a committee. All these get it at once:" + listing(step.as_reader(cards) for step in self._steps())

    def _sketch(self, drawing: Drawing) -> Figure:
        fork = drawing.node("all", JUNCTION)
        figures = [step.draw(drawing, label) for label, step in self.branches.items()]
        join = drawing.node("merge", JUNCTION)
        for figure in figures:
            drawing.link(fork.exits, figure.entry)
            drawing.link(figure.exits, join.entry)
        return Figure(fork.entry, join.exits)


class _Map(Parallel):
    def __init__(
        self, member: Member, over: Iterable[Any] | Callable[[Task], Any] | None, **options: Unpack[MapOptions]
    ) -> None:
        self._step = Step.of(member)
        super().__init__([self._step], **options)
        if not (over is None or callable(over)):
            if isinstance(over, str | set | Mapping) or not isinstance(over, Iterable):
                raise UsageError(f"over is a list, or a function from the task to one, not {repr(over)[:80]}.")
            over = to_steady_json(list(over), "The list to map over")
        self._over = over

    async def _walk(self, visit: Visit) -> Output:
        if callable(self._over):
            items = await visit.decide("list the items", self._over)
        else:
            items = as_data(visit.value) if self._over is None else self._over
        if not isinstance(items, list):
            raise FlowError(f"Mapping {self._step.name!r} needs a list, and got: {as_text(items)[:200]}")
        if len(items) > MAX_BRANCHES:
            raise FlowError(f"A map takes up to {MAX_BRANCHES} items, and got {len(items)}.")
        guidance = visit.guidance and f"You do one item of a list, and others do the rest.\n{visit.guidance}"
        # The request may hold the whole list, and a copy for each item would grow with its square.
        requests = (structs.replace(visit.request, messages=[Message.user(item)], artifacts=[]) for item in items)
        branches = [
            _Branch(
                f"{self._step.name}[{index}]",
                self._step,
                visit.midway(guidance).replace(request=request, previous=None, remembers=False),
            )
            for index, request in enumerate(requests)
        ]
        values, files = await self._fan_out(visit, branches, Progress(visit, len(items)))
        return Output(self._label, [*files, Part.json(values)], visit.input)

    def _as_reader(self, cards: Cards) -> str:
        reader = f"a step that hands each item of a list to {self._step.profile(cards)}"
        wanted = "\nAnswer with only a JSON array. Each item is read alone, so make it complete in itself."
        return reader + wanted if self._over is None else reader

    def _sketch(self, drawing: Drawing) -> Figure:
        with drawing.box("for each item"):
            return self._step.draw(drawing)


def _labelled(steps: Iterable[Step]) -> dict[str, Step]:
    """By name. A name that is taken gets a number."""
    branches: dict[str, Step] = {}
    uses: Counter[str] = Counter()
    for step in steps:
        label = step.name
        while label in branches:
            uses[step.name] += 1
            label = f"{step.name}_{uses[step.name] + 1}"
        branches[label] = step
    return branches


def _value(parts: list[Part]) -> Any:
    """What a branch said: one value, or a list if it said several things. A file is named, and travels beside it."""
    values = [each.content for each in parts if each.type not in _FILES]
    if not values:
        values = [{"file": each.filename, "media_type": each.media_type} for each in parts]
    return values[0] if len(values) == 1 else values or None
