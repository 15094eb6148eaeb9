"""The user's checkpointer is read in a recorded step and written at the end. The graph runs on a fresh one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    copy_checkpoint,
)

from protolink_bus.adapters.langgraph.values import decode, encode
from protolink_bus.data.ids import under_tenant
from protolink_bus.errors import UsageError
from protolink_bus.functions import call_function
from protolink_bus.run.run import Run

_WRITER = "protolink_write"


def saver_of(graph: Any) -> BaseCheckpointSaver[Any] | None:
    if not isinstance(saver := graph.checkpointer, BaseCheckpointSaver):
        return None
    for name, channel in graph.channels.items():
        if isinstance(channel, DeltaChannel):
            raise UsageError(
                f"The DeltaChannel {name!r} needs a checkpoint of every superstep, and a wrapped graph writes one."
                " Compile the graph without its checkpointer: a session_id keeps its messages."
            )
    return saver


def thread_of(run: Run, remembers: bool) -> str:
    """A child sees its root's session id, and takes no turn in that session."""
    context = run.context
    is_in_session = remembers and context.in_conversation and context.parent_run_id is None
    return under_tenant(context.tenant, context.session_id) if is_in_session and context.session_id else run.task_id


class FreshSaver(BaseCheckpointSaver[Any]):
    """Holds the newest checkpoint of the graph, and of each subgraph that keeps its state between runs."""

    def __init__(self, theirs: BaseCheckpointSaver[Any], run: Run, thread: str) -> None:
        super().__init__(serde=theirs.serde)
        self._theirs, self._run, self._thread = theirs, run, thread
        self._seeds: dict[str, Any] = {}
        """As they were recorded, since the graph changes the checkpoint that it is given."""
        self._newest: dict[str, CheckpointTuple] = {}

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._theirs.get_next_version(current, channel)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace = config["configurable"].get("checkpoint_ns", "")
        if namespace not in self._seeds:
            self._seeds[namespace] = await self._run.record("checkpoint", partial(self._read, namespace), namespace)
        return self._newest.get(namespace) or self._seed(namespace)

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, new_versions: Any
    ) -> RunnableConfig:
        namespace = config["configurable"].get("checkpoint_ns", "")
        self._newest[namespace] = self._tuple(namespace, checkpoint, metadata)
        return self._newest[namespace].config

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """The journal has them."""

    async def write_back(self) -> None:
        await self._run.step("checkpoint", self._write, idempotent=True)

    async def write_unfinished(self) -> None:
        """Counters and limits must outlive a failed turn. Its messages may lack results, and come with the next."""
        if newest := self._newest.get(""):
            checkpoint, seed = copy_checkpoint(newest.checkpoint), self._seed("")
            for part in ("channel_values", "channel_versions"):
                checkpoint[part].pop("messages", None)
                if seed and "messages" in seed.checkpoint[part]:
                    checkpoint[part]["messages"] = seed.checkpoint[part]["messages"]
            self._newest[""] = newest._replace(checkpoint=checkpoint)
            await self.write_back()

    async def _read(self, namespace: str) -> Any:
        found = await self._ask("get_tuple", self._config(namespace))
        return found and encode([found.checkpoint, found.metadata])

    async def _write(self) -> None:
        writer = self._run.idempotency_key
        for namespace, newest in sorted(self._newest.items(), reverse=True):  # the graph's own is last
            found = await self._ask("get_tuple", self._config(namespace))
            if found and found.metadata.get(_WRITER) == writer:
                continue  # before a crash
            seed = self._seed(namespace)
            old = seed.checkpoint["channel_versions"] if seed else {}
            new = {name: each for name, each in newest.checkpoint["channel_versions"].items() if old.get(name) != each}
            parent = seed.config if seed else self._config(namespace)
            await self._ask("put", parent, newest.checkpoint, {**newest.metadata, _WRITER: writer}, new)

    async def _ask(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self._theirs, f"a{method}")(*args)
        except NotImplementedError:  # SqliteSaver and PostgresSaver are sync only
            return await call_function(getattr(self._theirs, method), *args)

    def _seed(self, namespace: str) -> CheckpointTuple | None:
        recorded = self._seeds.get(namespace)
        return self._tuple(namespace, *decode(recorded)) if recorded else None

    def _config(self, namespace: str, **more: str) -> RunnableConfig:
        return {"configurable": {"thread_id": self._thread, "checkpoint_ns": namespace, **more}}

    def _tuple(self, namespace: str, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> CheckpointTuple:
        return CheckpointTuple(self._config(namespace, checkpoint_id=checkpoint["id"]), checkpoint, metadata, None, [])
