"""Small words for scripting a model and reading what it saw."""

from protolink_bus import RunContext


def call(tool, **args):
    return {"type": "tool_call", "tool": tool, "args": args}


def session(id="s"):
    return {"context": RunContext(session_id=id)}


def seen(llm):
    """The text of the model's newest call, without the system prompt."""
    return [each.content for each in llm.calls[-1][1:]]


def assert_paired(messages):
    waiting = set()
    for message in messages:
        if message.role == "tool":
            waiting.remove(message.call_id)
        else:
            assert not waiting, "a call without a result"
            waiting = {each.id for each in message.tool_calls}
    assert not waiting, "a call without a result"


async def events(client, task_id, type):
    return [each async for each in client.events(task_id, follow=False) if each.type == type]
