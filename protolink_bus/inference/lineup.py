"""Which model makes the next attempt at a reply, and when. Only recorded errors decide, so a resume does the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from protolink_bus.errors import ModelError
from protolink_bus.llm import LLM, ContextOverflowError
from protolink_bus.llm.errors import HeldBackError, RefusalError, may_be_about_content


@dataclass(slots=True)
class Candidate:
    llm: LLM
    is_backup: bool = False
    is_twin: bool = False
    """The same model as an earlier one, under another login. Neither could read the other's signed reasoning."""
    failures: int = 0
    due: float | None = 0.0
    """After how many seconds of waiting it may be asked. None once it has been given up."""
    error: ModelError | None = None


class Lineup:
    """Each model keeps its own retry schedule, and the one that is due first is asked."""

    def __init__(self, models: Sequence[LLM], retries: bool) -> None:
        self._retries, self._waited = retries, 0.0
        self.current = Candidate(models[0])
        self._all = [self.current]
        for llm in models[1:]:
            is_twin = any((each.llm.provider, each.llm.model) == (llm.provider, llm.model) for each in self._all)
            self._all.append(Candidate(llm, True, is_twin))

    @property
    def has_choice(self) -> bool:
        return sum(each.due is not None for each in self._all) > 1

    def drop_backups(self) -> None:
        del self._all[1:]

    def after(self, error: ModelError) -> float | None:
        """Move on from a failed attempt. Gives the seconds to wait, or None for no wait. Raises if no model is left."""
        failed = self.current
        # A refusal is an answer, and a conversation that the primary cannot take is to be shortened.
        if isinstance(error, RefusalError) or (isinstance(error, ContextOverflowError) and not failed.is_backup):
            raise error
        if isinstance(error, HeldBackError):
            delay = error.retry_after
        else:
            failed.failures, failed.error = failed.failures + 1, error
            delay = failed.llm.retry.delay(error, failed.failures, self._waited) if self._retries else None
        failed.due = None if delay is None else self._waited + delay
        if not (left := [(each.due, place) for place, each in enumerate(self._all) if each.due is not None]):
            raise self._cause()
        due, place = min(left)
        self.current, wait, self._waited = self._all[place], due - self._waited, due
        return wait if wait or self.current is failed else None

    def _cause(self) -> ModelError:
        """The first model's that could have served, so that no outage has the conversation cut down for a backup."""
        errors = [each.error for each in self._all if each.error]
        return next((each for each in errors if each.retryable or may_be_about_content(each)), errors[0])
