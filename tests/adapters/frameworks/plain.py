"""The smallest of frameworks, with an adapter that is made of the public calls alone."""

import asyncio
import json
from dataclasses import dataclass
from functools import partial

import openai

from protolink_bus import Tool
from protolink_bus.adapters import is_agent_tool, opening
from protolink_bus.errors import DeniedError
from protolink_bus.llm import ChatMessage, Reply, ToolCall

STATUS_ERROR = "BadRequestError"


@dataclass
class Theirs:
    client: openai.AsyncOpenAI
    tools: dict
    needs_approval: tuple


def build(url, tools, needs_approval=()):
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    return Theirs(client, {each.__name__: Tool(each) for each in tools}, needs_approval)


class Adapter:
    def __init__(self, theirs, options):
        options.check_names(theirs.tools)
        self.theirs, self.options = theirs, options

    async def answer(self, task, run):
        turn = await run.open_turn()
        turn.messages += opening(task)
        while True:
            respond = partial(self.respond, [*turn.past, *turn.messages])
            message = (await run.call_model(respond, model="scripted", price=self.options.price)).message
            if not message.tool_calls:
                turn.messages.append(message)
                return message.content
            results = [ChatMessage("tool", "It has no result.", call_id=each.id) for each in message.tool_calls]
            turn.messages += [message, *results]
            await asyncio.gather(*map(partial(self.act, run), message.tool_calls, results))

    async def act(self, run, call, result):
        own = self.theirs.tools[call.name]
        tool = self.options.tool(
            call.name,
            partial(_call, own),
            own.validate(call.args),
            idempotent=is_agent_tool(own.function),
            needs_approval=call.name in self.theirs.needs_approval,
        )
        try:
            result.content = str(await run.call_tool(call.name, call.args, tool))
        except DeniedError as error:
            result.content = str(error)

    async def respond(self, messages, call):
        options = {"model": "scripted", "stream": True, "stream_options": {"include_usage": True}}
        calls = []
        async for chunk in await self.theirs.client.chat.completions.create(
            messages=[*map(_sent, messages)], **options
        ):
            for delta in (each.delta for each in chunk.choices):
                call.stream(delta.content or "")
                calls += [
                    ToolCall(each.id, each.function.name, json.loads(each.function.arguments))
                    for each in delta.tool_calls or ()
                ]
        message = ChatMessage("assistant", "".join(call.text), tool_calls=calls)
        return Reply(message, chunk.usage.prompt_tokens, chunk.usage.completion_tokens)


async def _call(tool, args):
    return await tool.call(args)


def _sent(message):
    calls = [
        {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": json.dumps(each.args)}}
        for each in message.tool_calls
    ]
    return {"role": message.role, "content": message.content, "tool_calls": calls, "tool_call_id": message.call_id}


WRAP_OPTIONS = {"adapter": Adapter}
