"""`run.ask`: a question, which is put again for as long as its reply does not fit."""

import asyncio
from itertools import count
from typing import Any

from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import short_hash
from protolink_bus.data.requests import Question
from protolink_bus.data.results import record
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import UsageError, WaitTimeoutError
from protolink_bus.llm.output import Output
from protolink_bus.run import requests
from protolink_bus.run.task import RunningTask


async def ask(task: RunningTask, prompt: str, seconds: float | None, output: Output | None) -> Any:
    """Gives the reply as it is recorded, so a validator does not judge it again on a resume."""
    around = task.steps.current()
    if around and any(each.is_effect for each in around.enclosing()):
        raise UsageError("A tool or step that asks must be idempotent=True: it starts again after the reply.")

    async def work(step: OpenStep) -> Any:
        async def request() -> tuple[Question, None]:
            made = Question(prompt=prompt, **requests.envelope(task, key, short_hash(prompt.encode()), seconds))
            if output:
                made.output_schema = output.schema
                if not output.is_type:
                    await asyncio.to_thread(output.verify)
            if number > 1:
                earlier = task.asked[requests.numbered(first, number - 1)]
                made.follows, made.expires_at, made.reason = earlier.id, earlier.expires_at, reason
            return made, None

        first, reason = f"{step.key}/question", None
        for number in count(requests.newest(task, first)):
            key = requests.numbered(first, number)
            answer = await requests.ask(task, step, key, request)
            if answer.verdict == "expire":
                break
            if output is None:
                return answer.value
            try:
                value = await output.read(answer.value)
            except Exception as error:  # its sender could check only the schema, or has checked nothing
                reason = f"The last reply did not fit: {Failure.of(error).message}."
            else:
                return record(value, output.kind, "ask")
        raise WaitTimeoutError(f"Nobody replied {f'within {seconds:g} s' if seconds else 'in time'} to: {prompt}")

    step = task.steps.ask("ask", "ask", prompt)
    step.question = prompt
    return await task.steps.run(step, work, "step.completed")
