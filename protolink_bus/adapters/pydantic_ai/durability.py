"""The capability and the backend that make a task one of the framework's durable execution engines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CombinedCapability
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    BoundDurableOperation,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerId,
    JournalOperationNamer,
    ModelCompactMessagesId,
    ModelRequestId,
    ToolsetCallToolId,
    conversation_id_from_run_id,
    durable_unit_scope,
    record_durable_unit,
)
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset

from protolink_bus.adapters.pydantic_ai import deferred, models, outputs, tools, toolsets
from protolink_bus.adapters.pydantic_ai.state import run_of, state
from protolink_bus.run.run import current_run

Operation = DurableOperation[Any, Any, Any]


class _Bound(BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        operation, id, has_run = self._operation, self._operation.operation_id, False
        if isinstance(id, EventStreamHandlerId):  # the handler is ours, and wants only a model's tokens
            return None

        async def body(params: Any) -> Any:
            nonlocal has_run
            has_run = True
            with durable_unit_scope():
                return await operation.handler(params)

        async def work() -> Any:
            return operation.result_codec.dump(await body(params))

        try:
            if isinstance(id, ModelRequestId | ModelCompactMessagesId):
                return await models.call_model(operation, params, partial(body, params))
            if isinstance(id, ToolsetCallToolId):
                return await tools.call_tool(operation, params, body)
            name = JournalOperationNamer("").operation_name(id).removeprefix("__")
            return operation.result_codec.load(await current_run().record(name, work))
        finally:
            record_durable_unit(executed=has_run)  # so that a resume does not send the framework's spans again


class _Backend(DurableOperationBackend[dict[str, Any]]):
    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _Bound(operation)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


_RELAY = tools.Relay(id="protolink-bus")


class _WithRelay(WrapperAgent[Any, Any]):
    """The agent as the base class is shown it."""

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [_RELAY]

    @property
    def model(self) -> Any:
        return self.wrapped.model or "given to the run"


@dataclass
class _Toolsets(AbstractCapability[Any]):
    """Outermost, so that it also finds the tools that other capabilities add."""

    durable: AbstractToolset[Any] | None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return toolsets.rebuilt(toolset, self.durable) if state.get(None) else None


class Durability(BaseDurabilityCapability[Any]):
    """Makes an agent's model and tool calls steps, inside a wrapped agent's task. Anywhere else it does nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="protolink-bus", durable_unit_noun="step", durable_container_noun="task", codec=JSON_CODEC
    )

    def __init__(self) -> None:
        super().__init__(event_stream_handler=models.send_tokens, name="agent")

    @property
    def in_durable_context(self) -> bool:
        return state.get(None) is not None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Tokens stream inside the step, so the run need not."""
        return False

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend()

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        bound = super().for_agent(_WithRelay(agent))
        found: list[AbstractCapability[Any]] = []
        bound.apply(found.append)
        durability = next(each for each in found if isinstance(each, Durability))
        return CombinedCapability([_Toolsets(BaseDurabilityCapability.get_wrapper_toolset(durability, _RELAY)), bound])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> None:
        return None

    def get_wrapper_model(self, model: Model) -> Model | None:
        return models.streaming(model)

    def get_default_run_id(self) -> str | None:
        return str(current_run().uuid()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await super().before_run(ctx)
        if self.in_durable_context:  # no sooner, since a wait for the agent's `max_concurrency` is for other tasks
            current_run().vouch_for("pydantic_ai", "pydantic_graph")

    async def durable_sleep(self, seconds: float) -> None:
        await current_run().sleep(max(seconds, 0))

    def _register(self, request: ModelRequestContext) -> ModelRequestContext:
        """The base class takes only models that it knows, for engines whose steps run in another process."""
        inner = model = request.model
        while isinstance(inner, WrapperModel):
            if type(inner).__module__.startswith("pydantic_ai.durable_exec"):
                return request
            inner = inner.wrapped
        if self.in_durable_context and self.agent and model is not self.agent.model:
            self.register_model(f"model-{id(model)}", model)
        return request

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        return await super().wrap_model_request(ctx, request_context=self._register(request_context), handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().before_model_request(ctx, self._register(request_context))

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().prepare_model_request(ctx, self._register(request_context))

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any], handler: Any
    ) -> Any:
        if not self.in_durable_context:
            return await handler(args)
        around = tools.models_call.get()
        is_unapproved = ctx.tool_call_approved and call.tool_call_id in run_of(ctx).to_approve
        needs_approval = is_unapproved or bool(around and around.needs_approval)
        token = tools.models_call.set(tools.ModelsCall(call.args_as_dict(), needs_approval))
        try:
            return await handler(args)
        finally:
            tools.models_call.reset(token)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        return await deferred.resolve(ctx, requests) if self.in_durable_context else None

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        if not self.in_durable_context:
            return await handler(output)
        run_of(ctx).check_budget()
        return await outputs.process(ctx, output_context, output, handler)
