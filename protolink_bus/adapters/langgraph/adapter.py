"""Runs the graph for one task: its input, its memory and its result."""

import asyncio
from contextlib import aclosing, suppress
from typing import Any

from langchain_core.runnables.config import merge_configs

from protolink_bus.adapters.langgraph import exchange, inner_graphs, inner_tools
from protolink_bus.adapters.langgraph.checkpoints import FreshSaver, saver_of, thread_of
from protolink_bus.adapters.langgraph.graphs import durable_copy, is_prebuilt
from protolink_bus.adapters.langgraph.messages import from_chat, identified, mark_saved, turn_of, unsaved
from protolink_bus.adapters.langgraph.names import check_names
from protolink_bus.adapters.langgraph.progress import Progress
from protolink_bus.adapters.options import Options
from protolink_bus.data.task import Task
from protolink_bus.errors import UsageError
from protolink_bus.run.run import OpenTurn, Run

_RUN_OPTIONS = ("config", "context", "debug", "print_mode")


class GraphAdapter:
    def __init__(self, theirs: Any, options: Options) -> None:
        if refused := [name for name in options.run_options if name not in _RUN_OPTIONS]:
            raise UsageError(f"A graph's run_options are {', '.join(_RUN_OPTIONS)}, and not {refused[0]}.")
        self._graph, self._options, self._is_prebuilt = durable_copy(theirs), options, is_prebuilt(theirs)
        self._saver = saver_of(theirs)
        self._inputs = exchange.input_keys(theirs)
        check_names(theirs, options)
        inner_graphs.install()
        inner_tools.install()

    async def answer(self, task: Task, run: Run) -> Any:
        run.vouch_for("langgraph", "langchain", "langchain_core")
        given, said = exchange.read_task(task, self._inputs)
        turn = await run.open_turn() if self._options.remember else OpenTurn()
        progress = Progress(run, self._options)
        graph, past, saver, kwargs = self._graph, turn.past, None, dict(self._options.run_options)
        thread = thread_of(run, self._options.remember)
        kwargs["config"] = merge_configs(kwargs.get("config"), {"configurable": {"thread_id": thread}})
        if self._options.deps:
            kwargs["context"] = self._options.make_deps(task, run)
        known = []
        if self._saver:
            saver = FreshSaver(self._saver, run, thread)
            graph, kwargs["durability"] = graph.copy({"checkpointer": saver}), "exit"
            if seed := await saver.aget_tuple(kwargs["config"]):
                past, known = unsaved(past), [*seed.checkpoint["channel_values"].get("messages", ())]
        if "messages" in self._inputs:
            earlier = identified([from_chat(each) for each in past], progress.new_ids("past"))
            new = identified([*given.get("messages", ()), *map(from_chat, said)], progress.new_ids("input"))
            given["messages"], known = [*earlier, *new], [*known, *earlier]
        state: dict[str, Any] = dict(given)
        try:
            with progress.current():
                async with aclosing(graph.astream(given, stream_mode="values", **kwargs)) as states:
                    async for newest in states:
                        state = newest
            result = exchange.result_of(state, graph.output_channels, self._is_prebuilt)
        except BaseException as error:
            turn.messages = turn_of(exchange.said_in(state, known, task), progress.calls, is_whole=False)
            if saver and isinstance(error, Exception | asyncio.CancelledError):
                with suppress(Exception):  # it is on record, and the graph's own error is the cause
                    await saver.write_unfinished()
            raise
        turn.messages = turn_of(exchange.said_in(state, known, task, result), progress.calls, is_whole=True)
        if saver:
            await saver.write_back()
            mark_saved(turn.messages)
        return result
