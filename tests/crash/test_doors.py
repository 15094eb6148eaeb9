"""The crash matrix of `client.stream` and the doors: a reader gets the stored answer or an error, and pays once."""

import asyncio

import pytest

from protolink_bus import Agent, CapabilityPolicy, Task
from protolink_bus.errors import AnswerReplacedError
from protolink_bus.llm import LLM, ChatMessage, Reply, ToolCall
from tests.crash.matrix import crash_everywhere, finish, last_marks
from tests.processes import record

REMARK = "One moment."


class Fickle(LLM):
    """Each attempt at its answer has other words."""

    async def generate(self, request, on_token):
        calls = [] if request.call_number else [ToolCall("call-1", "pay", {})]
        on_token(text := REMARK if calls else record("answer"))
        await asyncio.sleep(0.02)  # so that the text is out before the commit
        return Reply(ChatMessage("assistant", text, tool_calls=calls))


def agents():
    desk = Agent("desk", llm=Fickle(), policy=CapabilityPolicy({"money": "require_approval"}))

    @desk.tool(capabilities=["money"])
    async def pay() -> str:
        return record("pay")

    return desk


def bridge(client):
    from protolink_bridges import Bridge  # these imports would slow each worker's start
    from tests.bridge.doors import SIGN_IN

    mesh = {"url": client.settings.url, "namespace": client.settings.namespace}
    return Bridge(port=0, mcp=True, openai=True, **SIGN_IN, **mesh)


def decision(asked, workers):
    return "approve" if "needs approval" in asked else "result" if "pay" in workers.names() else "retry"


async def check(client, workers, answer):
    (task,) = await client.list_tasks()
    assert answer == (await client.get_task(task.id)).result == last_marks(workers)["answer"]
    assert workers.names().count("pay") == 1


async def streamed(client, workers):
    async def read():
        try:
            return "".join([each async for each in client.stream("desk", task, until_end=True)])
        except AnswerReplacedError as error:
            assert workers.names().count("answer") == 2
            return (await client.wait(error.task_id)).result

    task = Task.create_infer("Pay.")
    reading = asyncio.create_task(read())
    while not await client.list_tasks():
        await asyncio.sleep(0.02)
    await finish(client, workers, task.id)
    await check(client, workers, (await reading).removeprefix(f"{REMARK}\n\n"))


async def through_openai(client, workers):
    import openai

    from tests.bridge.doors import Chat, openai_client

    async with bridge(client) as door, openai_client(door.address) as ann:
        reply = await (chat := Chat(ann, "desk", stream=True)).say("Pay.")
        while "(request" in reply:
            word = decision(reply, workers)
            try:
                reply = await chat.say("result: paid" if word == "result" else word)
            except openai.APIError as error:
                assert error.code == "answer_replaced"
                reply = (await chat.again()).rpartition("\n\n")[2]
    await check(client, workers, reply)


async def through_mcp(client, workers):
    from mcp.types import ElicitResult

    from tests.bridge.doors import mcp_client

    async def fill(context, params):
        return ElicitResult(action="accept", content={"decision": decision(params.message, workers), "value": "paid"})

    async with bridge(client) as door, mcp_client(door.address, elicitation_callback=fill) as ann:
        result = await ann.call_tool("desk", {"prompt": "Pay."})
    await check(client, workers, result.content[0].text)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("scenario", [streamed, through_openai, through_mcp])
async def test_a_crash_at_any_commit_gives_no_reader_a_wrong_answer(scenario, shared_server, tmp_path):
    points = ["llm.call.completed", "approval.required", "action.completed"]
    await crash_everywhere(agents, scenario, shared_server.url, tmp_path, 0, points)
