"""`ask(output=)`: the task says what its answer must look like, and the answer is read as that."""

import asyncio
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from protolink_bus.data.task import Task
from protolink_bus.errors import InvalidOutputError

if TYPE_CHECKING:
    from protolink_bus.llm.output import Output


async def declare(output: Any) -> "Output":
    from protolink_bus.llm.output import Output  # most clients never need pydantic

    declared = Output(output)
    if not declared.is_type:
        await asyncio.to_thread(declared.verify)
    return declared


def asking_for(task: Task | str, output: "Output") -> Task | str:
    """A task that names a schema keeps it, and the caller's own task is never changed."""
    if output.is_text:
        return task
    if isinstance(task, str):
        return Task.create_infer(task, output_schema=output.schema)
    parts = task.messages[-1].parts if isinstance(task, Task) and task.messages else []
    prompt = next((each for each in parts if each.type in ("infer", "text")), None)
    if prompt is None or any("output_schema" in each.metadata for each in parts):
        return task
    marked = replace(prompt, metadata={**prompt.metadata, "output_schema": output.schema})
    message = replace(task.messages[-1], parts=[marked if each is prompt else each for each in parts])
    return replace(task, messages=[*task.messages[:-1], message])


async def read(task: Task, output: "Output") -> Any:
    try:
        return await output.read(task.result)
    except ValueError as error:
        why = f"Task {task.id} on {task.agent!r} has completed, but its result does not fit output=: {error}."
        raise InvalidOutputError(why, task.id) from None
