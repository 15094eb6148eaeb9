"""Copies of the user's agents for one run, in which all that acts or decides is a step."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from agents import Agent, Handoff, Model, ModelProvider, RunConfig, RunContextWrapper, Tool, handoff

from protolink_bus.adapters import Options
from protolink_bus.adapters.openai_agents import callbacks, survey
from protolink_bus.adapters.openai_agents.callbacks import recorded
from protolink_bus.adapters.openai_agents.errors import fatal
from protolink_bus.adapters.openai_agents.mcp_servers import RecordedListings
from protolink_bus.adapters.openai_agents.models import DurableModel, DurableProvider
from protolink_bus.adapters.openai_agents.tools import durable_tool, is_from_mcp
from protolink_bus.adapters.openai_agents.transcript import Transcript
from protolink_bus.errors import UsageError


class Copies:
    """Only the task's own run has a `transcript`. Those that its tools and callbacks start have none."""

    def __init__(self, options: Options, transcript: Transcript | None) -> None:
        self._options, self._transcript = options, transcript
        self._agents: dict[int, Agent[Any]] = {}

    def run_options(self, given: Mapping[str, Any], provider: ModelProvider) -> dict[str, Any]:
        config = given.get("run_config") or {}
        config = RunConfig(**{"model_provider": provider, **config}) if isinstance(config, dict) else copy(config)
        if config.input_queue is not None:
            raise UsageError("A wrapped agent takes no input_queue, as a resume would not get its messages again.")
        config.model_provider = DurableProvider(config.model_provider, self._options, self._transcript)
        config.model = self._model(config.model)
        config.model_settings = config.model_settings and callbacks.with_recorded_retries(config.model_settings)
        config.input_guardrails = callbacks.guardrails(config.input_guardrails)
        config.output_guardrails = callbacks.guardrails(config.output_guardrails)
        handlers = {kind: recorded(f"on {kind}", each) for kind, each in (given.get("error_handlers") or {}).items()}
        return {**given, "run_config": config, "error_handlers": handlers or None}

    def agent(self, given: Agent[Any]) -> Agent[Any]:
        """The targets of its hand-offs are copied only when they take over, and once, so they may form circles."""
        given = callbacks.original(given)
        if id(given) not in self._agents:
            self._agents[id(given)] = self._copy(given)
        if self._transcript:
            self._transcript.speaker = given.name
        return self._agents[id(given)]

    def _copy(self, given: Agent[Any]) -> Agent[Any]:
        survey.check_agent(given)
        made = copy(given)
        setattr(made, callbacks.ORIGINAL, given)
        made.model = self._model(given.model)
        made.model_settings = callbacks.with_recorded_retries(given.model_settings)
        made.handoffs = [self._handoff(each) for each in given.handoffs]
        made.input_guardrails = callbacks.guardrails(given.input_guardrails)
        made.output_guardrails = callbacks.guardrails(given.output_guardrails)
        if callable(given.instructions):
            instructions = recorded("instructions", given.instructions)
            made.instructions = lambda context, agent: instructions(context, agent)  # the SDK counts its parameters
        if callable(given.prompt):
            made.prompt = recorded("prompt", given.prompt)
        if callable(given.tool_use_behavior):
            made.tool_use_behavior = recorded("tool_use_behavior", given.tool_use_behavior)
        self._give_tools(made, given)
        return made

    def _give_tools(self, made: Agent[Any], given: Agent[Any]) -> None:
        # The SDK adds the agent's approval policy to an MCP tool as it lists them, so those are wrapped after that.
        made.tools = [each if is_from_mcp(each) else self._tool(each) for each in given.tools]

        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Tool]:
            return [self._tool(each) for each in await type(made).get_all_tools(made, context)]

        vars(made)["get_all_tools"] = get_all_tools
        if given.mcp_servers:
            vars(made)["get_mcp_tools"] = RecordedListings(made, self._options).get_mcp_tools

    def _tool(self, given: Tool) -> Tool:
        return durable_tool(given, self._options, self._transcript)

    def _model(self, given: Model | str | None) -> Model | str | None:
        """A name stays one, since the SDK picks default settings by it."""
        return DurableModel(given, self._options, self._transcript) if isinstance(given, Model) else given

    def _handoff(self, given: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        target = survey.target_of(given)
        made = handoff(given) if isinstance(given, Agent) else copy(given)
        invoke, on_failure = made.on_invoke_handoff, made.failure_error_function

        async def notify(context: RunContextWrapper[Any], arguments: str) -> None:
            if await invoke(context, arguments) is not target:
                raise UsageError(f"{made.tool_name!r} gave another agent than its own. Build such a Handoff by hand.")

        async def take_over(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            if target is None:  # an agent cannot be recorded, so it is asked for again
                return self.agent(await _same_agent(made.tool_name, await invoke(context, arguments)))
            if target is not given:
                await callbacks.step(made.tool_name, context, notify, context, arguments)
            return self.agent(target)

        async def fail(context: RunContextWrapper[Any], error: Exception) -> Any:
            if on_failure is None or fatal(error):
                raise error
            return await callbacks.call(on_failure, context, error)

        made.on_invoke_handoff, made.failure_error_function = take_over, on_failure and fail
        made.is_enabled = callbacks.condition(made.tool_name, made.is_enabled)
        return made


async def _same_agent(name: str, agent: Agent[Any]) -> Agent[Any]:
    """The step is known by the agent's name, so a resume that is given another stops."""
    await callbacks.step(f"{name} to {agent.name}", None, lambda: None)
    return agent
