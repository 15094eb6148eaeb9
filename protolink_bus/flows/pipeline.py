"""One step after another."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Self, Unpack

from protolink_bus.agent_options import PipelineOptions
from protolink_bus.errors import UsageError
from protolink_bus.flows.flow import Flow
from protolink_bus.flows.guidance import Cards, for_reader, look_ahead
from protolink_bus.flows.mermaid import Drawing, Figure
from protolink_bus.flows.step import Member, Step, StepOptions
from protolink_bus.flows.visit import Output, Visit
from protolink_bus.options import check_count


class Pipeline(Flow):
    """Each step gets the output of the one before, and the original request. It stops at a step that fails."""

    def __init__(
        self, steps: Iterable[Member] = (), *, max_steps: int | None = None, **options: Unpack[PipelineOptions]
    ) -> None:
        super().__init__(**options)
        if isinstance(steps, str) or not isinstance(steps, Iterable) or isinstance(steps, set | dict):
            raise UsageError(f"A Pipeline takes a list of steps, not {repr(steps)[:80]}.")
        self.steps = [Step.of(each) for each in steps]
        self.max_steps = None if max_steps is None else check_count("max_steps", max_steps)

    def add_step(self, member: Member, **options: Unpack[StepOptions]) -> Self:
        """The options are `Step`'s."""
        self.steps.append(Step.of(member, **options))
        return self

    def _steps(self) -> Iterable[Step]:
        return self.steps

    def _check(self) -> None:
        super()._check()
        if self.max_steps and len(self.steps) > self.max_steps:
            raise UsageError(f"{self!r} has {len(self.steps)} steps, and its max_steps is {self.max_steps}.")

    async def _walk(self, visit: Visit) -> Output:
        for index, (step, reader) in enumerate(pairwise(self.steps)):
            guidance = await self._guidance(visit, reader) if step.takes_guidance else None
            visit = visit.replace(previous=await step.visit(visit.midway(guidance), index))
        return await self.steps[-1].visit(visit, len(self.steps) - 1)

    @staticmethod
    async def _guidance(visit: Visit, reader: Step) -> str | None:
        return await look_ahead(visit, lambda cards: for_reader(reader.as_reader(cards)))

    def _as_reader(self, cards: Cards) -> str:
        return self.steps[0].as_reader(cards)

    def _sketch(self, drawing: Drawing) -> Figure:
        figures = [step.draw(drawing) for step in self.steps]
        for before, after in pairwise(figures):
            drawing.link(before.exits, after.entry)
        return Figure(figures[0].entry, figures[-1].exits)
