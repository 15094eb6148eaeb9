"""What follows a task's cancel: sync code is waited for, and then the code may clean up, each for a limited time."""

import asyncio
from collections.abc import Callable

from protolink_bus.engine.admission import Admission
from protolink_bus.engine.branches import Interrupt, abort
from protolink_bus.engine.cancellation import CancellationToken
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.steps import Steps


class Cleanup:
    _limit: asyncio.Handle | None = None

    def __init__(
        self, environment: Environment, admission: Admission, steps: Steps, out_of_time: Callable[[], None]
    ) -> None:
        self._environment, self._admission, self._steps, self._out_of_time = environment, admission, steps, out_of_time
        self.token = CancellationToken()
        """For its own steps, which the cancel is not meant to stop."""

    def begin(self) -> None:
        steps = self._steps
        steps.root.interrupt(Interrupt(of_task=True))
        for step in list(steps.in_flight.values()):
            if step.branch is None and not (step.parent and step.parent.key in steps.in_flight):
                abort(step.task)
        self.restart_limit()

    def _threads(self) -> list[Scope]:
        return [scope for scope in self._steps.scopes if scope.is_in_thread and scope.wanted]

    def restart_limit(self) -> None:
        environment = self._environment
        if self._limit:
            self._limit.cancel()
        limit = environment.mesh.settings.cleanup_timeout
        self._limit = environment.loop.call_later(limit, self._on_time_up, context=environment.context)
        self._admission.awaits_threads = bool(self._threads())
        self._admission.notify()

    def _on_time_up(self) -> None:
        if threads := self._threads():
            for scope in threads:
                abort(scope.main.task)
        else:
            self._out_of_time()

    def stop(self) -> None:
        self.token.cancel()
        if self._limit:
            self._limit.cancel()
