"""Messages that the user sends while a turn runs."""

from msgspec.structs import replace

from protolink_bus.data.content import Message, Part
from protolink_bus.data.task import Task
from protolink_bus.inference.transcript import STEERS, Transcript
from protolink_bus.run.run import Run

ASIDE = (
    "Your work on the user's earlier request is paused until a person answers, and you have no tools meanwhile. Answer"
    " the newest message in words. You cannot change, approve or cancel what is pending, so do not say you have."
)


async def take_steering(run: Run, transcript: Transcript, call: int) -> None:
    for task in await run._take_steering(call):
        said = [replace(each, metadata={STEERS: True}) for each in task.messages]
        run._tell_caller(said)
        for message in said:
            transcript.hear(message)


def as_aside(task: Task, pending: str) -> Task:
    """The conversation gets the running turn only at its end, so the model is told of that here."""
    note = Message("user", [Part.text(f"[{pending}]")])
    return replace(task, messages=[*task.messages[:-1], note, *task.messages[-1:]])
