"""The SDK's default runner, through which every `Runner.run` goes: also those of tools, guardrails and `as_tool`.

It is the only place where those can be seen. Outside a wrapped agent's task, it is the runner that was there before.
"""

import asyncio
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agents import Agent, AgentsException, ModelProvider, Runner, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from protolink_bus.adapters import Options
from protolink_bus.adapters.openai_agents.copies import Copies
from protolink_bus.adapters.openai_agents.errors import fatal
from protolink_bus.adapters.openai_agents.transcript import Transcript
from protolink_bus.errors import UsageError


@dataclass(frozen=True)
class Host:
    """The wrapped agent that the running code works for."""

    options: Options
    provider: ModelProvider
    """For models that are given by name, unless a run has its own."""
    loop: asyncio.AbstractEventLoop


_host: ContextVar[Host | None] = ContextVar("the wrapped agent", default=None)


class DurableRunner(AgentRunner):
    def __init__(self, plain: AgentRunner) -> None:
        self._plain = plain

    async def run(self, starting_agent: Agent[Any], input: Any, **given: Any) -> RunResult:
        if (host := _host.get()) is None:
            return await self._plain.run(starting_agent, input, **given)
        if asyncio.get_running_loop() is not host.loop:
            return await asyncio.wrap_future(_from_thread(host, starting_agent, input, given))
        return await self.run_durably(starting_agent, input, given, None)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **given: Any) -> RunResult:
        if (host := _host.get()) is None or _is_on_a_loop():  # where the SDK refuses it
            return self._plain.run_sync(starting_agent, input, **given)
        return _from_thread(host, starting_agent, input, given).result()

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **given: Any) -> RunResultStreaming:
        if _host.get() is not None:
            starting_agent, given = _copied(starting_agent, input, given, None)
        return self._plain.run_streamed(starting_agent, input, **given)

    async def run_durably(
        self, agent: Agent[Any], input: Any, given: Mapping[str, Any], transcript: Transcript | None
    ) -> RunResult:
        agent, options = _copied(agent, input, given, transcript)
        try:
            result = await self._plain.run(agent, input, **options)
        except AgentsException as error:
            if (ours := fatal(error)) is None:
                raise
        else:
            if result.interruptions or result.checkpoint_reason:
                raise UsageError(f"The run of {agent.name!r} has paused with a RunState, which a task cannot resume.")
            return result
        raise ours


@contextmanager
def hosting(host: Host) -> Iterator[DurableRunner]:
    if not isinstance(runner := get_default_agent_runner(), DurableRunner):
        set_default_agent_runner(runner := DurableRunner(runner))
    token = _host.set(host)
    try:
        yield runner
    finally:
        _host.reset(token)


def _copied(
    agent: Agent[Any], input: Any, given: Mapping[str, Any], transcript: Transcript | None
) -> tuple[Agent[Any], dict[str, Any]]:
    if isinstance(input, RunState):
        raise UsageError("A wrapped agent's task resumes by itself, and runs no RunState.")
    host = _host.get()
    assert host
    copies = Copies(host.options, transcript)
    return copies.agent(agent), copies.run_options(given, host.provider)


def _from_thread(host: Host, agent: Agent[Any], input: Any, given: Mapping[str, Any]) -> Future[RunResult]:
    """Steps are taken on the worker's loop."""
    return asyncio.run_coroutine_threadsafe(Runner.run(agent, input, **given), host.loop)


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
