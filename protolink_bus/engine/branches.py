"""The asyncio tasks of a task's code, the steps that they are in, and how a cancel finds its way through both."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from protolink_bus.background import running
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import short_hash
from protolink_bus.engine.abandoned import Threads

HANDLER = "handler"
"""The key of the step that a sync handler is."""
MAX_NAME = 200
"""Of a branch. A longer one has a hash in the place of its ancestors."""
_LIBRARY = f"{Path(__file__).parents[1]}{os.sep}"


class Interrupt(NamedTuple):
    """A cancel on its way to the code."""

    message: Any = None
    of_task: bool = False
    """The whole task is canceled, so this reaches every branch and opens clean-up."""


class Body(Protocol):
    """The code inside a step."""

    main: "Branch"

    def interrupt(self, interrupt: Interrupt) -> None: ...


class Phase(Enum):
    REPLAYING = auto()  # It waits for its recorded result, or for the replay to end.
    RESUMING = auto()  # It began in an earlier execution, and is on its way back to where it was.
    ACTIVE = auto()
    DONE = auto()  # Its result waits until the code is quiet.


Finish = Literal["always", "briefly", "never"]
"""Whether a step is seen through when the code that started it has returned. Briefly is up to a time limit."""


class OpenStep(Struct, eq=False):
    """A step, from when the code asks for it until the code has its result."""

    name: str
    parent: "OpenStep | None"
    label: str
    branch: "Branch | None"
    """None if the scheduler does not know the code that asked. Such a step is neither ordered nor checked."""
    task: Any
    of: "set[OpenStep]"
    """Tells the steps of one execution from another's. It holds those that have been cancelled."""
    key: str = ""
    place: str | None = None
    """Which branch asked for it. Its first event says so."""
    phase: Phase = Phase.ACTIVE
    finish: Finish = "never"
    question: str | None = None
    stands_for: str | None = None
    """For a prompt, which may be reworded: it may take another record that begins with an event of this type."""
    turn: asyncio.Future[RunEvent | None] | None = None
    body: Body | None = None
    cancel: Interrupt | None = None
    """The newest cancel from outside it, or else its task's."""
    cancel_pending: bool = False
    """That cancel has not been raised in it yet."""
    resumed: bool = False
    admitted: bool = False
    begun: bool = False
    is_effect: bool = False
    """It is under way and cannot be repeated, so its task must stay in memory."""
    is_unknown: bool = False
    """Nobody knows whether its effect has happened, and it waits to be settled."""
    is_late: bool = False
    """It was asked for after its code had returned."""
    is_cleanup: bool = False
    waits: int = 0
    """How many waits inside it are pending. With none, it is at work."""
    action: Any = None
    """Its `RunAction`, if it is one."""
    editor: Any = None
    """What takes an approver's edit, if its arguments can be edited."""
    attempt: str = ""
    returns: Any = Any
    """The type that its caller wants back."""
    hidden: dict[str, str] | None = None
    """The types of the arguments that its action does not show."""
    first: str | None = None
    """If it repeats a call that was given up on: the key of the first of them."""
    answers: bool = False
    """Its child answers in its task's place."""
    needs_approval: bool = False
    """Whatever a policy would allow."""
    is_whole: bool = False
    """Its function has run and taken no steps, so its result is all that a journal needs of it."""
    is_reusable: bool = True
    threads: Threads | None = None
    """Those of an attempt that has just been given up on."""
    artifacts: dict[str, dict[str, Any]] | None = None
    """Those of its present attempt, by key."""
    partial: list[str] | None = None
    usage: Callable[[], dict[str, int]] | None = None
    """The tokens that a model call has used so far, which are recorded if it ends with no reply."""
    streamed: int = 0
    """How many characters of `partial` were sent live."""
    screen: Callable[[Any], Awaitable[Any]] | None = None
    """What its work passes a result through before that is recorded or sent anywhere."""

    def enclosing(self) -> Iterator["OpenStep"]:
        step: OpenStep | None = self
        while step:
            yield step
            step = step.parent

    @property
    def prefix(self) -> str:
        """What the keys of the steps inside it begin with."""
        return "" if self.key == HANDLER else self.key

    @property
    def is_settling(self) -> bool:
        """Deadlines wait for it, so it must not wait for them."""
        return any(each.is_unknown for each in self.enclosing())

    def interrupt(self, interrupt: Interrupt) -> None:
        if not (self.cancel and self.cancel.of_task):
            self.cancel = interrupt
        self.of.add(self)
        if self.phase is not Phase.ACTIVE:
            self.cancel_pending = True
        elif self.body:
            self.body.interrupt(interrupt)
        else:
            abort(self.task, interrupt.message)


class Branch(Struct, eq=False):
    """One asyncio task's part in one scope. Its name is the same on every run."""

    scope: Any
    name: str
    is_owned: bool = False
    task: Any = None
    step: OpenStep | None = None
    last_step: str = ""
    has_ended: bool = False
    """It is owned, and its scope has ended."""
    is_unwinding: bool = False
    """It was started by a branch that is being cancelled."""
    refusal: BaseException | None = None
    """What it gets if it asks for a step."""
    twin: "Branch | None" = None
    """The branch as which it counts, if that is another."""
    _counts: dict[Any, int] = {}

    @property
    def counted(self) -> "Branch":
        return self.twin or self

    def child(self, coroutine: Any, is_twin: bool) -> "Branch":
        """A branch is named by its parent, its coroutine, and its place among the siblings of that coroutine."""
        counted, code = self.counted, getattr(coroutine, "cr_code", None)
        child = Branch(self.scope, counted.name)
        if is_twin:
            child.twin = counted
        else:
            # The library's own functions have no name here, so that a later release may rename them.
            kind = "" if code and code.co_filename.startswith(_LIBRARY) else getattr(coroutine, "__name__", "")
            stem = counted.name if len(counted.name) < MAX_NAME else short_hash(counted.name.encode())
            child.name = f"{stem}/{kind}.{counted.count(kind)}"
        child.is_unwinding = self.is_unwinding or bool(self.task.cancelling())
        child.refusal = None if child.is_unwinding else self.refusal
        return child

    def count(self, what: Any) -> int:
        """How often this branch has now come to such a thing."""
        self._counts[what] = number = self._counts.get(what, 0) + 1
        return number

    def interrupt(self, interrupt: Interrupt) -> None:
        if self.step:
            self.step.interrupt(interrupt)
        else:
            abort(self.task, interrupt.message)


here: ContextVar[Branch | None] = ContextVar("here", default=None)
"""The branch that is running. None in the engine's own code, which the scheduler leaves alone."""
inside: ContextVar[tuple[OpenStep | None, str]] = ContextVar("inside", default=(None, ""))
"""The step that the running code is inside, and the label that keeps its steps apart from equal ones elsewhere."""
working_for: ContextVar[OpenStep | None] = ContextVar("the step whose I/O the running code does", default=None)
"""While that step is open, the code's timers and tasks are the step's business, and have no record."""


def label_within(outer: str, label: str) -> str:
    return short_hash(f"{outer} {label}".encode(errors="replace"))


@contextmanager
def labelled(label: str) -> Iterator[None]:
    step, outer = inside.get()
    token = inside.set((step, label_within(outer, label)))
    try:
        yield
    finally:
        inside.reset(token)


class BranchTask(asyncio.Task[Any]):
    """A task whose cancel waits for its recorded place, and which has the same place in a set on every run."""

    branch: Branch | None = None
    is_swept = False
    """The cancel of the whole task has reached it."""
    is_finishing = False
    """The code has returned, and it now stores the end, which no timer left by that code may cancel."""
    on_shutdown: Callable[[], None] | None = None
    cancels = 0
    _must_cancel: bool

    def __init__(self, coroutine: Coroutine[Any, Any, Any], number: int, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number

    def cancel(self, msg: Any = None) -> bool:
        caller = here.get()
        if self.done() or (self.is_finishing and caller):
            return False
        if self.on_shutdown and running.get() is None:  # no task's code is calling, but `asyncio.run` or the like
            self.on_shutdown()
            return super().cancel(msg)
        if self.is_swept and caller and caller.task is not self and getattr(caller.task, "is_swept", False):
            return True  # a task group passes on the cancel that we have had, and would cut our clean-up short
        self.cancels += 1
        step, _ = inside.get()
        branch, around_caller = self.branch, set(step.enclosing()) if step else ()
        while branch and branch.step and branch.step in around_caller:
            branch = branch.step.body.main if branch.step.body else None
        if branch:
            branch.interrupt(Interrupt(msg))
        else:
            abort(self, msg)
        return True

    # asyncio counts a cancel when it is raised, and ours may be raised later.
    def cancelling(self) -> int:
        return self.cancels

    def uncancel(self) -> int:
        super().uncancel()
        self.cancels = max(self.cancels - 1, 0)
        return self.cancels


def follows_a_cancel(error: BaseException) -> bool:
    """Whether this is another error, which code has raised while it handled a cancel."""
    seen = {id(error)}
    cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__context__
    while cause and id(cause) not in seen and not isinstance(cause, asyncio.CancelledError):
        seen.add(id(cause))
        cause = cause.__context__
    return isinstance(cause, asyncio.CancelledError) and not isinstance(error, asyncio.CancelledError)


def abort(task: asyncio.Task[Any], message: Any = None) -> None:
    """Cancel at once, as asyncio does."""
    asyncio.Task.cancel(task, message)
