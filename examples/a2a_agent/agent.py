"""An agent that shows each kind of A2A answer: text, data, a file, a link, a question, a refusal, a bare message.

    protolink-bus serve examples/a2a_agent/agent.py
    protolink-bus bridge --agent showcase

The start of a message's id chooses the answer, in the words of the A2A test kit. Any other message is echoed.
"""

from protolink_bus import Agent, Message, Part, Run, Task
from protolink_bus.errors import RejectedError

showcase = Agent("showcase", "Answers in each of the ways that A2A allows.", tags=["example"])

ANSWERS = {
    "tck-artifact-text": Part.text("Generated text content"),
    "tck-artifact-data": Part.json({"key": "value", "count": 42}),
    "tck-artifact-file-url": Part.uri("https://example.com/output.txt", "text/plain", "output.txt"),
    "tck-artifact-file": Part.file(b"Generated file content", "text/plain", "output.txt"),
}


@showcase.tool(idempotent=True)
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@showcase.handler
async def answer(task: Task, run: Run) -> Task | Part | str:
    wanted = task.messages[-1].id
    if wanted.startswith("tck-input-required"):
        while "history message" in str(await run.ask("Is there anything else?")):
            pass  # such a reply is only for the record, so the question comes again
    if wanted.startswith(("tck-complete-task", "tck-input-required")):
        return Task(messages=[Message.agent("Hello from TCK")])
    if wanted.startswith("tck-message-response"):
        return Task(messages=[Message("agent", [Part.text("Direct message response")], metadata={"a2a_direct": True})])
    if wanted.startswith("tck-reject-task"):
        raise RejectedError("I was asked to refuse.")
    return next((part for start, part in ANSWERS.items() if wanted.startswith(start)), task.prompt)
