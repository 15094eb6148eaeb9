"""A copy of a compiled graph, in which steps stand in for the nodes and the routers."""

from functools import partial
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.graph import add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from protolink_bus.adapters.langgraph import nodes
from protolink_bus.adapters.langgraph.progress import without_fatal
from protolink_bus.adapters.langgraph.tools import durable_tool_node
from protolink_bus.adapters.langgraph.values import note_classes
from protolink_bus.errors import UsageError

_PREBUILT = ("langchain.agents.factory", "langgraph.prebuilt.")


def durable_copy(graph: Any, is_root: bool = True) -> Any:
    _check(graph)
    for schema in graph.builder.schemas:
        note_classes(schema)
    are_callbacks, message_keys = is_prebuilt(graph), _message_keys(graph)
    copies = {}
    for name, node in graph.nodes.items():
        # A node's cache may hit on a resume where it had missed, and the steps would differ.
        changes: dict[str, Any] = {"writers": [*map(_with_recorded_router, node.writers)], "cache_policy": None}
        if name != START:
            changes["bound"] = nodes.Node(_work(name, node.bound, are_callbacks), message_keys)
            changes["retry_policy"] = node.retry_policy and [*map(without_fatal, node.retry_policy)]
        copies[name] = node.copy(changes)
    keeps_state = graph.checkpointer is True and not is_root
    checkpointer = None if is_root else keeps_state
    return graph.copy({"nodes": copies, "checkpointer": checkpointer, "cache": None})


def is_durable(graph: Any) -> bool:
    return any(isinstance(node.bound, nodes.Node) for node in graph.nodes.values())


def may_be_inner(graph: Any) -> bool:
    """Whether a graph that the user's code runs can be replaced by a durable copy, which has no checkpointer."""
    return isinstance(graph, CompiledStateGraph) and not isinstance(graph.checkpointer, BaseCheckpointSaver)


def is_prebuilt(graph: Any) -> bool:
    """Then its nodes are the framework's own, or hooks that it was given."""
    return any(_is_the_frameworks(node.bound) for node in graph.nodes.values() if not isinstance(node.bound, ToolNode))


def _is_the_frameworks(runnable: Any) -> bool:
    return str(getattr(getattr(runnable, "func", None), "__module__", "")).startswith(_PREBUILT)


def _check(graph: Any) -> None:
    if not isinstance(graph, CompiledStateGraph):
        raise UsageError("wrap takes a compiled StateGraph. It cannot see inside an @entrypoint or a bare Pregel.")
    if isinstance(graph.output_channels, str):
        raise UsageError("The graph's state must have keys: use a TypedDict, a dataclass or a pydantic model.")
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise UsageError(
            "A wrapped graph cannot stop at interrupt_before or interrupt_after. Call interrupt() in a node, or name"
            " the node or the tool in tool_capabilities, with a policy that requires approval."
        )


def _work(name: str, bound: Any, is_callback: bool) -> nodes.Work:
    if isinstance(bound, Pregel):
        return partial(nodes.pass_through, durable_copy(bound, is_root=False))
    if isinstance(bound, ToolNode):
        return partial(nodes.pass_through, durable_tool_node(bound))
    if _is_approval_hook(bound):
        return partial(nodes.find_approvals, name, bound)
    return partial(nodes.record if is_callback else nodes.take_step, name, bound)


def _is_approval_hook(bound: Any) -> bool:
    """It goes by names, as the package langchain need not be installed."""
    hook = getattr(bound, "func", None)
    classes = (each.__name__ for each in type(getattr(hook, "__self__", None)).__mro__)
    return "HumanInTheLoopMiddleware" in classes and getattr(hook, "__name__", "") == "after_model"


def _with_recorded_router(writer: Any) -> Any:
    """The writer of a conditional edge is a method of its branch. The framework's routers read only the state."""
    branch: Any = getattr(getattr(writer, "func", None), "__self__", None)
    if not hasattr(branch, "path") or _is_the_frameworks(branch.path):
        return writer
    return branch._replace(path=nodes.Router(branch.path)).run(**writer.kwargs)


def _message_keys(graph: Any) -> frozenset[str]:
    reducers = {name: getattr(channel, "operator", None) for name, channel in graph.channels.items()}
    unwrapped = add_messages, getattr(add_messages(format="langchain-openai"), "func", None)  # type: ignore[call-arg]
    return frozenset(name for name, each in reducers.items() if each and getattr(each, "func", each) in unwrapped)
