"""`BlockingClient`'s methods as a type checker sees them. Each takes its signature from `AgentClient`'s.

A new method is one line here, and a new option none. `tests/types` fails until it has that line.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
    from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

    from typing_extensions import TypeForm

    from protolink_bus.client.client import AgentClient, SendOptions
    from protolink_bus.data.card import Addressee
    from protolink_bus.data.task import Task
    from protolink_bus.mesh import Mesh
    from protolink_bus.options import Schema
    from protolink_bus.settings import Settings
    from protolink_bus.storage import Storage

    P = ParamSpec("P")
    T = TypeVar("T")
    T_co = TypeVar("T_co", covariant=True)

    class _Method(Protocol[P, T_co]):
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...

    def _awaited(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> _Method[P, T]: ...
    def _iterated(method: Callable[Concatenate[Any, P], AsyncIterator[T]]) -> _Method[P, Iterator[T]]: ...

    class BlockingStorage:
        get = _awaited(Storage.get)
        put = _awaited(Storage.put)
        delete = _awaited(Storage.delete)
        keys = _awaited(Storage.keys)

    class BlockingMethods:
        settings: Settings
        mesh: Mesh
        connected: bool

        watch_connection = _awaited(AgentClient.watch_connection)
        submit = _awaited(AgentClient.submit)
        send_task = _awaited(AgentClient.send_task)
        stream = _iterated(AgentClient.stream)
        wait = _awaited(AgentClient.wait)
        get_task = _awaited(AgentClient.get_task)
        get_tree = _awaited(AgentClient.get_tree)
        cancel_task = _awaited(AgentClient.cancel_task)
        retry = _awaited(AgentClient.retry)
        delete_task = _awaited(AgentClient.delete_task)
        erase = _awaited(AgentClient.erase)
        list_tasks = _awaited(AgentClient.list_tasks)
        events = _iterated(AgentClient.events)
        live_events = _iterated(AgentClient.live_events)
        stored_events = _iterated(AgentClient.stored_events)
        consume = _iterated(AgentClient.consume)
        consumers = _awaited(AgentClient.consumers)
        remove_consumer = _awaited(AgentClient.remove_consumer)
        inbox = _awaited(AgentClient.inbox)
        approvals = _awaited(AgentClient.approvals)
        approve = _awaited(AgentClient.approve)
        deny = _awaited(AgentClient.deny)
        reply = _awaited(AgentClient.reply)
        settle = _awaited(AgentClient.settle)
        list_conversations = _awaited(AgentClient.list_conversations)
        export_conversation = _awaited(AgentClient.export_conversation)
        delete_conversation = _awaited(AgentClient.delete_conversation)
        discover = _awaited(AgentClient.discover)
        get_agent_card = _awaited(AgentClient.get_agent_card)
        queue_depth = _awaited(AgentClient.queue_depth)
        schedules = _awaited(AgentClient.schedules)
        remove_agent = _awaited(AgentClient.remove_agent)

        # A ParamSpec cannot carry overloads.
        @overload
        def ask(
            self, agent: Addressee, task: Task | str, *, output: Schema | None = None, **options: Unpack[SendOptions]
        ) -> Any: ...
        @overload
        def ask(
            self, agent: Addressee, task: Task | str, *, output: TypeForm[T], **options: Unpack[SendOptions]
        ) -> T: ...
        def ask(
            self, agent: Addressee, task: Task | str, *, output: Any = None, **options: Unpack[SendOptions]
        ) -> Any: ...

else:
    BlockingStorage = BlockingMethods = object
