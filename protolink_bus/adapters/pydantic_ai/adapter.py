"""A task as one run of the agent, with its conversation before it and after it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import cached_property, wraps
from typing import Any

from pydantic_ai import Agent, capture_run_messages
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.durable_exec import BaseDurabilityCapability, replay_scope
from pydantic_ai.messages import ModelMessage, SystemPromptPart

from protolink_bus.adapters.options import Options
from protolink_bus.adapters.pydantic_ai import callbacks, messages, outputs, toolsets
from protolink_bus.adapters.pydantic_ai.durability import Durability
from protolink_bus.adapters.pydantic_ai.state import AgentRun, State, state
from protolink_bus.adapters.pydantic_ai.subagents import agents_in
from protolink_bus.data.task import Task
from protolink_bus.errors import UsageError
from protolink_bus.inference.opening import opening
from protolink_bus.run.run import Run
from protolink_bus.threads import pool

Theirs = AbstractAgent[Any, Any]

_REFUSED = {
    "user_prompt": "The task is the prompt.",
    "message_history": "A task's session_id keeps the history.",
    "conversation": "A task's session_id keeps the history.",
    "run_id": "Each task has its own.",
    "deps": "Give wrap deps=lambda task, run: value.",
    "usage": "Every task would add to the same one. Give wrap a budget.",
    "deferred_tool_results": "Deferred calls are answered in the inbox.",
    "cancellation_token": "Cancel the task.",
    "timeout": "Its clock would begin again on each resume. Give wrap a budget.",
}


class PydanticAgent:
    def __init__(self, agent: Theirs, options: Options) -> None:
        self._agent, self._options = agent, options
        for name in _REFUSED.keys() & options.run_options.keys():
            raise UsageError(f"run_options takes no {name}. {_REFUSED[name]}")
        engine = BaseDurabilityCapability.from_agent(agent)
        if engine and not isinstance(engine, Durability):
            raise UsageError(f"The agent runs on {engine.engine_name}. Take that capability off, and wrap it then.")
        with _with_durability(agent):  # which refuses the capabilities that cannot be durable
            self._check_names()
        Agent.iter = _iter  # type: ignore[method-assign,assignment]

    def _check_names(self) -> None:
        given, agents = self._options.run_options, self._find_agents()
        sets = [*given.get("toolsets", ()), *(toolset for agent in agents for toolset in agent.toolsets)]
        names = [name for toolset in sets for name in toolsets.tool_names(toolset)]
        names += outputs.functions([given.get("output_type"), *(agent.output_type for agent in agents)])
        capabilities = [each for agent in agents for each in _leaves(agent.root_capability)]
        if None not in names and "capabilities" not in given and not any(map(toolsets.may_add_tools, capabilities)):
            self._options.check_names([name for name in names if name])

    def _find_agents(self) -> list[Theirs]:
        return agents_in(self._agent, dict(self._options.run_options), self._options.deps)

    @cached_property
    def _agents(self) -> list[Theirs]:
        """Looked for again at the first task, when the user's modules have run to their end."""
        return self._find_agents()

    async def answer(self, task: Task, run: Run) -> Any:
        turn = await run.open_turn() if self._options.remember else None
        *earlier, prompt = opening(task)
        history = messages.to_history([*(turn.past if turn else ()), *earlier])
        deps, given = self._options.make_deps(task, run), dict(self._options.run_options)
        own, run_id = State(self._options, streams=given.pop("stream", True)), str(run.uuid())
        agent_run = own.runs[run_id] = AgentRun()
        if history and not any(isinstance(part, SystemPromptPart) for each in history for part in each.parts):
            # The framework gives its system prompt only to a run with no history.
            given["capabilities"] = [ReinjectSystemPrompt(), *given.get("capabilities", ())]
        given |= {"message_history": history, "deps": deps, "run_id": run_id, "infer_name": False}
        with self._durably(own, deps), capture_run_messages() as latest:
            try:
                agent = callbacks.with_recorded_prompts(self._agent)
                result = await agent.run(messages.user_content(prompt), **given)
            except Exception:
                agent_run.check_budget()
                raise
            finally:
                if turn and (run.context.session_id or run.context.memory):
                    said = _said(agent_run, run_id, latest)
                    turn.messages = [*earlier, *(messages.to_turn(said) or [prompt])]
        agent_run.check_budget()
        return result.output

    @contextmanager
    def _durably(self, own: State, deps: Any) -> Iterator[None]:
        """All of it lives in context variables, so other users of these agents see none of it."""
        with ExitStack() as stack:
            stack.callback(state.reset, state.set(own))
            stack.enter_context(replay_scope())
            # The runtime knows the threads of an executor, and waits for one before it repeats an effect.
            stack.enter_context(self._agent.using_thread_executor(pool))
            for agent in {id(each): each for each in (*self._agents, *agents_in(deps))}.values():
                stack.enter_context(_with_durability(agent))
            yield


_plain_iter = Agent.iter


@wraps(_plain_iter)
def _iter(agent: Agent[Any, Any], *args: Any, **kwargs: Any) -> Any:
    """An agent that is made or imported inside a tool cannot be found beforehand, and must not escape the policy."""
    running = _plain_iter(agent, *args, **kwargs)
    if state.get(None) is None or any(
        isinstance(each, Durability) for each in _leaves(agent.effective_root_capability)
    ):
        return running

    @asynccontextmanager
    async def durably() -> AsyncIterator[Any]:
        with _with_durability(agent):
            async with running as agent_run:
                yield agent_run

    return durably()


def _said(run: AgentRun, run_id: str, latest: Sequence[ModelMessage]) -> list[ModelMessage]:
    return [each for each in (*run.said, *latest[run.processed :]) if each.run_id == run_id]


def _leaves(capability: AbstractCapability[Any]) -> list[AbstractCapability[Any]]:
    leaves: list[AbstractCapability[Any]] = []
    capability.apply(leaves.append)
    return leaves


def _with_durability(agent: Theirs) -> AbstractContextManager[None]:
    own = agent.effective_root_capability.capabilities
    capabilities = [_with_recorded_functions(each) for each in own]
    if not any(isinstance(each, BaseDurabilityCapability) for each in _leaves(agent.effective_root_capability)):
        capabilities.append(Durability())
    elif all(one is other for one, other in zip(own, capabilities, strict=True)):
        return nullcontext()
    return agent.override(capabilities=capabilities)


def _with_recorded_functions(branch: AbstractCapability[Any]) -> AbstractCapability[Any]:
    """The same object if nothing in it changes, since the framework binds any other again."""
    if all(callbacks.recorded_capability(each) is each for each in _leaves(branch)):
        return branch
    return branch.visit_and_replace(callbacks.recorded_capability) or branch
