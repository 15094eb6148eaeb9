"""The user's functions that may decide otherwise next time, each as a recorded step."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition, ToolReturn
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, PrepareTools, ProcessHistory
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelMessagesTypeAdapter, ToolReturnPart

from protolink_bus.adapters.pydantic_ai.state import run_of
from protolink_bus.functions import call_function
from protolink_bus.run.run import current_run

Definitions = list[ToolDefinition]


async def record(name: str, work: Callable[[], Any]) -> Any:
    return await current_run().record(name, work)


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def record_definitions(name: str, given: Sequence[ToolDefinition], prepare: Callable[[], Any]) -> Definitions:
    """Metadata may hold any object, so it is recorded only if `prepare` has replaced it."""
    metadata = {each.name: each.metadata for each in given}

    def dump(definition: ToolDefinition) -> Any:
        is_kept = definition.name in metadata and definition.metadata is metadata[definition.name]
        fields = JSON_CODEC.dump(ToolDefinition, replace(definition, metadata=None) if is_kept else definition)
        return {key: value for key, value in fields.items() if not (is_kept and key == "metadata")}

    async def work() -> Any:
        made = await resolved(prepare()) or []
        return [dump(each) for each in ([made] if isinstance(made, ToolDefinition) else made)]

    def load(fields: Any) -> ToolDefinition:
        definition: ToolDefinition = JSON_CODEC.load(ToolDefinition, fields)
        return definition if "metadata" in fields else replace(definition, metadata=metadata[definition.name])

    return [load(each) for each in await record(name, work)]


async def prepare_tool(prepare: Callable[..., Any], ctx: RunContext[Any], given: ToolDefinition) -> Any:
    made = await record_definitions(f"prepare {given.name}", [given], partial(prepare, ctx, given))
    return made[0] if made else None


async def prepare_tools(prepare: Callable[..., Any], ctx: RunContext[Any], given: Definitions) -> Definitions:
    return await record_definitions("prepare tools", given, partial(prepare, ctx, given))


async def filter_tools(keeps: Callable[..., Any], ctx: RunContext[Any], given: Definitions) -> Definitions:
    async def work() -> list[str]:
        return [each.name for each in given if await resolved(keeps(ctx, each))]

    names = await record("filter tools", work)
    return [each for each in given if each.name in names]


async def validate_arguments(name: str, validator: Callable[..., Any], ctx: RunContext[Any], /, **args: Any) -> None:
    async def work() -> None:
        await resolved(validator(ctx, **args))

    await record(f"validate {name}", work)


def recorded_capability(capability: AbstractCapability[Any]) -> AbstractCapability[Any]:
    """A copy, if it is one of those that only hold a user's function."""
    if type(capability) is PrepareTools:
        preparing = copy.copy(capability)
        preparing.prepare_func = partial(prepare_tools, capability.prepare_tools)
        return preparing
    if type(capability) is ProcessHistory:
        processing = copy.copy(capability)
        processing.processor = _recorded_processor(capability)
        return processing
    if type(capability) is HandleDeferredToolCalls and not _takes_a_token(capability.handler):
        handling = copy.copy(capability)
        handling.handler = partial(_handle_deferred, capability)
        return handling
    return capability


def _takes_a_token(handler: Callable[..., Any]) -> bool:
    try:
        inspect.signature(handler).bind("ctx", "requests")
    except TypeError:
        return True
    return False


async def _handle_deferred(
    capability: AbstractCapability[Any], ctx: RunContext[Any], requests: DeferredToolRequests
) -> DeferredToolResults | None:
    async def work() -> Any:
        results = await capability.handle_deferred_tool_calls(ctx, requests=requests)
        if results:  # or a plain result could be read back as one of the framework's own
            own = ToolReturn | ToolReturnPart | Exception
            calls: Any = {id: each if isinstance(each, own) else ToolReturn(each) for id, each in results.calls.items()}
            results = replace(results, calls=calls)
        return JSON_CODEC.dump(DeferredToolResults | None, results)

    recorded = await record("deferred calls", work)
    loaded: DeferredToolResults | None = JSON_CODEC.load(DeferredToolResults | None, recorded)
    return loaded


def _recorded_processor(capability: ProcessHistory[Any]) -> Callable[..., Awaitable[list[ModelMessage]]]:
    def dump(messages: list[ModelMessage]) -> list[Any]:
        dumped: list[Any] = ModelMessagesTypeAdapter.dump_python(messages, mode="json")
        return dumped

    async def process(ctx: RunContext[Any], messages: list[ModelMessage]) -> list[ModelMessage]:
        async def work() -> Any:
            """A message that is passed on as it was is recorded by its place, or the journal would grow as a square."""
            given, before = copy.deepcopy(messages), dump(messages)
            places = {id(message): place for place, message in enumerate(given)}
            made = await capability.process_history(ctx, list(given))
            found = ((places.get(id(message)), dumped) for message, dumped in zip(made, dump(made), strict=True))
            return [place if place is not None and before[place] == dumped else dumped for place, dumped in found]

        run = run_of(ctx)
        run.said += messages[run.processed :]
        recorded = await record("process history", work)
        run.processed = len(recorded)
        load = ModelMessagesTypeAdapter.validate_python
        return [messages[each] if isinstance(each, int) else load([each])[0] for each in recorded]

    return process


def _recorded_prompt(function: Callable[..., Any]) -> Callable[..., Any]:
    """It keeps the function's name and parameters, by which the framework knows it."""

    @wraps(function, updated=())
    async def recorded(*args: Any) -> Any:
        async def work() -> Any:
            made = await call_function(function, *args)
            return JSON_CODEC.dump(InstructionPart, made) if isinstance(made, InstructionPart) else made

        made = await record("instructions", work)
        return JSON_CODEC.load(InstructionPart, made) if isinstance(made, dict) else made

    return recorded


# The framework has no public way to an agent's instructions and validators. What follows uses its private names.


def output_validators(agent: AbstractAgent[Any, Any]) -> list[Callable[..., Any]]:
    if isinstance(agent, WrapperAgent):
        return output_validators(agent.wrapped)
    return [each.function for each in agent._output_validators] if isinstance(agent, Agent) else []


def prompt_functions(agent: AbstractAgent[Any, Any]) -> list[Callable[..., Any]]:
    if isinstance(agent, WrapperAgent):
        return prompt_functions(agent.wrapped)
    if not isinstance(agent, Agent):
        return []
    found = [each.instruction for each in agent._instructions] + [
        each.function for each in agent._system_prompt_functions
    ]
    return [each for each in found if callable(each)]


def with_recorded_prompts(agent: AbstractAgent[Any, Any]) -> AbstractAgent[Any, Any]:
    """A shallow copy, if it has such functions."""
    if not prompt_functions(agent):
        return agent
    agent = copy.copy(agent)
    if isinstance(agent, WrapperAgent):
        agent.wrapped = with_recorded_prompts(agent.wrapped)
    elif isinstance(agent, Agent):

        def recorded(runner: Any) -> Any:
            return replace(runner, function=_recorded_prompt(runner.function))

        agent._instructions = [
            replace(each, instruction=_recorded_prompt(each.instruction)) if callable(each.instruction) else each
            for each in agent._instructions
        ]
        agent._system_prompt_functions = [recorded(each) for each in agent._system_prompt_functions]
        dynamic = agent._system_prompt_dynamic_functions
        agent._system_prompt_dynamic_functions = {name: recorded(each) for name, each in dynamic.items()}
    return agent
