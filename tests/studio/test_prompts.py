"""Which prompts of an earlier server a Run cancels."""

import os

from msgspec import structs

from protolink_bus import AgentClient, Task, Worker
from protolink_studio.server.prompts import Prompts
from tests.studio.browser.bank import Bank


async def test_answered_prompts_and_those_of_others_stay(nats):
    def prompt(id, **mark):
        context = Prompts(nats).add(id)
        return Task.create_infer("refund A", id=id, context=structs.replace(context, metadata=context.metadata | mark))

    async with AgentClient(**nats) as client:
        async with Worker(Bank().agent, **nats):
            await client.send_task("bank", prompt("approved"))
        await client.approve("approved")
        await client.submit("bank", prompt("cut-off"))
        await client.submit("bank", prompt("of-a-live-studio", studio_pid=os.getppid()))
        await client.submit("bank", prompt("of-another-machine", studio_host="elsewhere"))
        await client.submit("bank", "refund B")
        await Prompts(nats).cancel_unfinished({"bank"})
        assert [row.id for row in await client.list_tasks(state="canceled")] == ["cut-off"]
