"""Submit tasks, follow them, and answer what they ask."""

import asyncio
import getpass
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from contextvars import Context
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypedDict, TypeVar, Unpack, cast, overload

from protolink_bus.approvals import ApprovalHandler, decide
from protolink_bus.background import Background
from protolink_bus.client import answers, erasure, events, listing, outputs, streaming
from protolink_bus.client.erasure import Erasure
from protolink_bus.client.retry import retry
from protolink_bus.client.schedules import list_schedules
from protolink_bus.client.submit import Results, as_task, prepare, submit
from protolink_bus.data.card import Addressee, AgentCard, name_of
from protolink_bus.data.context import RunContext, check_tenant, merged
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import under_tenant
from protolink_bus.data.requests import Answer, ApprovalRequest, InboxRequest, Verdict
from protolink_bus.data.schedules import Schedule
from protolink_bus.data.task import Task, TaskState, TaskSummary, check_state
from protolink_bus.data.values import to_json
from protolink_bus.data.wire import Cancel, IfBusy
from protolink_bus.errors import ConflictError, NotFoundError, UsageError, WaitTimeoutError, suggest
from protolink_bus.memory import access
from protolink_bus.memory.conversations import Conversation, Turn
from protolink_bus.mesh import Mesh, depth, status
from protolink_bus.mesh.inbox import is_request_id
from protolink_bus.mesh.subjects import PLAIN, SIGNALS
from protolink_bus.options import Schema, Seconds, check_known, check_seconds
from protolink_bus.settings import Settings, SettingsBesideUrl
from protolink_bus.storage import Storage
from protolink_bus.storage.jetstream import JetStreamStorage

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
_UNSET: Any = object()
CANCEL_WAIT = 5.0


Answered = str | InboxRequest | Task
"""A request, or a task with only one such request open, or the id of either."""


class ClientOptions(SettingsBesideUrl, total=False):
    """The keywords of `AgentClient`."""

    approval_handler: ApprovalHandler | None
    name: str | None


class SubmitOptions(TypedDict, total=False):
    context: RunContext | None
    if_busy: IfBusy
    delay: Seconds | None


class SendOptions(SubmitOptions, total=False):
    """The keywords of `send_task`."""

    timeout: float | None


class AgentClient:
    """Use it with `async with`. The other keyword arguments are `Settings`.

    An `approval_handler` answers the approvals of the tasks that this client waits for. `name` goes on its answers.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        approval_handler: ApprovalHandler | None = None,
        name: str | None = None,
        **settings: Unpack[SettingsBesideUrl],
    ) -> None:
        check_known("A client", settings.keys() & {"transport", "a2a"}, ())
        self.settings = Settings.load(url=url, **settings)
        self._approval_handler = approval_handler
        self._name = name
        self._mesh: Mesh | None = None

    async def __aenter__(self) -> Self:
        self._mesh = mesh = await Mesh.connect(self.settings)
        self._background, self._results = Background(Context()), Results(mesh)
        await self._results.open(self._background)
        return self

    async def __aexit__(self, *_: object) -> None:
        mesh, self._mesh = self.mesh, None
        await self._background.close()
        await mesh.bus.close()

    @property
    def mesh(self) -> Mesh:
        if self._mesh is None:
            raise UsageError("The client is not open: use `async with AgentClient(url) as client`.")
        return self._mesh

    @property
    def connected(self) -> bool:
        return self._mesh is not None and self._mesh.bus.is_working

    async def watch_connection(self) -> NoReturn:
        """For a program that runs for ever: raises the cause once the server has refused it for `outage_timeout`."""
        raise await self.mesh.bus.faults.fatal()

    # Tasks

    async def submit(
        self,
        agent: Addressee,
        task: Task | str,
        *,
        context: RunContext | None = None,
        if_busy: IfBusy = "queue",
        delay: Seconds | None = None,
    ) -> str:
        """Store a task, or a prompt, and give its id. Under a tenant, that id is made from the tenant and the task's.

        `if_busy` is for a conversation that has a turn under way. With `delay`, the task is queued that much later.
        """
        task, new = prepare(task, context)
        await submit(self.mesh, name_of(agent), task, new, None, if_busy, delay)
        return task.id

    async def send_task(
        self,
        agent: Addressee,
        task: Task | str,
        *,
        context: RunContext | None = None,
        timeout: float | None = None,
        if_busy: IfBusy = "queue",
        delay: Seconds | None = None,
    ) -> Task:
        """`submit`, then `wait`."""
        if timeout is not None or delay is not None:
            task_id = await self.submit(agent, task, context=context, if_busy=if_busy, delay=delay)
            return await self.wait(task_id, timeout=timeout)
        mesh, agent = self.mesh, name_of(agent)
        task, new = prepare(task, context)
        heard = self._results.expect(task.id)
        if await submit(mesh, agent, task, new, self._results.caller, if_busy) and (outcome := await heard):
            return outcome.applied(task, agent)
        return await self.wait(task.id)

    @overload
    async def ask(
        self, agent: Addressee, task: Task | str, *, output: Schema | None = None, **options: Unpack[SendOptions]
    ) -> Any: ...
    @overload
    async def ask(
        self, agent: Addressee, task: Task | str, *, output: "TypeForm[T]", **options: Unpack[SendOptions]
    ) -> T: ...
    async def ask(
        self, agent: Addressee, task: Task | str, *, output: Any = None, **options: Unpack[SendOptions]
    ) -> Any:
        """The result of `send_task`. Raises `TaskFailedError` or `InputRequiredError` if there is none.

        A model is told to answer as `output`, a type or a JSON Schema. Another result raises `InvalidOutputError`.
        """
        if output is None:
            return (await self.send_task(agent, task, **options)).raise_for_state().result
        declared = await outputs.declare(output)
        ended = await self.send_task(agent, outputs.asking_for(task, declared), **options)
        return await outputs.read(ended.raise_for_state(), declared)

    async def stream(
        self,
        agent: Addressee,
        task: Task | str,
        *,
        until_end: bool = False,
        drafts: bool = False,
        **options: Unpack[SubmitOptions],
    ) -> AsyncGenerator[str, None]:
        """`ask`, with the answer as text in pieces. The other keyword arguments are `submit`'s.

        What a model says before it calls a tool comes first, as a paragraph. If other text is replaced once it has been
        given, that raises `AnswerReplacedError`. `until_end` waits for people too. `drafts` also gives the tokens that
        a handler or a tool may yet change. To leave the stream does not cancel the task.
        """

        async def goes_on(waiting: Task) -> bool:
            while waiting.requests and await self._decide(waiting):
                waiting = await self.get_task(waiting.id)
            return until_end or not waiting.requests

        task = as_task(task)
        task_id = under_tenant(merged(task.context, options.get("context")).tenant, task.id)
        answer = streaming.AnswerText(task_id, drafts)
        async with self.watch(task_id) as heard:
            await self.submit(agent, task, **options)
            async with aclosing(streaming.follow(heard, answer.tokens, self.get_task, goes_on)) as items:
                async for item in items:
                    if text := answer.see(item.raise_for_state() if isinstance(item, Task) else item):
                        yield text

    async def wait(self, task_id: str, *, timeout: float | None = None, until_end: bool = False) -> Task:
        """The task, once it has ended or, unless `until_end`, once it or a descendant needs a person."""
        try:
            async with asyncio.timeout(timeout) as limit, aclosing(status.changes(self.mesh, task_id)) as changes:
                async for task in changes:
                    if status.is_over(task) or (task.requests and not await self._decide(task) and not until_end):
                        return task
        except TimeoutError:
            if not limit.expired():
                raise
        raise WaitTimeoutError(f"Task {task_id} has not ended after {timeout:g} s. It goes on.")

    async def _decide(self, task: Task) -> bool:
        """Whether the approval handler answered any of the task's requests."""
        if self._approval_handler is None:
            return False
        answered = False
        for request in task.requests:
            if isinstance(request, ApprovalRequest) and (
                answer := await decide(self._approval_handler, request, self._who())
            ):
                answered = True
                with suppress(ConflictError):
                    await self.mesh.inbox.answer(request, await answers.checked(request, answer))
        return answered

    async def get_task(self, task_id: str) -> Task:
        """Return the task as it is now, without waiting for it."""
        return await status.get_task(self.mesh, task_id)

    async def get_tree(self, task_id: str) -> list[Task]:
        """The task, then its descendants in the order in which they began."""
        return await status.get_tree(self.mesh, task_id)

    async def cancel_task(self, task_id: str, reason: str | None = None) -> Task:
        """Cancel a task with its descendants, and give it back. Raises `ConflictError` if it ended otherwise."""
        task = await self.get_task(task_id)
        if not task.state.ended:
            await self.mesh.cancels.send(task.agent or "", Cancel(task_id, reason and reason[:10_000]))
            try:
                task = await self.wait(task_id, timeout=CANCEL_WAIT, until_end=True)
            except (
                WaitTimeoutError
            ):  # it is slow to clean up, or its worker has died, and the cancel is stored all the same
                task = await self.get_task(task_id)
            if task.state is TaskState.CANCELED:  # there may be no worker to tell its caller or its parent
                self._results.resolve(task_id, None)
                await status.wake_parent(self.mesh, task_id)
        if task.state.ended and task.state is not TaskState.CANCELED:
            raise ConflictError(f"Task {task_id} is {task.state} already, so it cannot be canceled.")
        return task

    async def retry(self, task_id: str, *, from_step: str | None = None, repeat_effects: bool = False) -> str:
        """Submit an ended task again, and give the new task's id. It reuses the steps recorded throughout the tree.

        It does again the step that went wrong, or all from `from_step`: a step's name, its key, or an event's cursor.
        Before it repeats an effect it asks for approval, unless `repeat_effects`. If the task has been retried before,
        this continues the newest attempt.
        """
        return await retry(self.mesh, task_id, from_step, repeat_effects)

    async def delete_task(self, task_id: str) -> None:
        """Remove an ended task with its descendants, or raise `ConflictError`.

        Its id stays taken until it would have expired. The turn that it has added to a conversation stays.
        """
        await erasure.delete_task(self.mesh, task_id)

    async def erase(
        self,
        *,
        tenant: str | None = None,
        agent: Addressee | None = None,
        session_id: str | None = None,
        timeout: Seconds = 30,
    ) -> Erasure:
        """Cancel and remove all tasks of a tenant, or of one agent's conversation, and what agents remember of them.

        It waits for tasks to end until none has for `timeout`, and then reports what is left. It is safe to repeat.
        """
        name = None if agent is None else name_of(agent)
        return await erasure.erase(self.mesh, tenant, name, session_id, check_seconds("timeout", timeout))

    async def list_tasks(
        self,
        *,
        agent: str | None = None,
        state: str | None = None,
        session_id: str | None = None,
        tenant: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        search: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        children: bool = False,
        limit: int | None = 50,
        before: str | None = None,
        stop: Callable[[TaskSummary], bool] = lambda row: False,
    ) -> list[TaskSummary]:
        """Root tasks, or with `children` all, newest first. `search` reads ids and titles, `metadata` contexts.

        `stop` bounds a search. It sees each task before the filters do, and the list ends before the first it picks.
        """
        check_state(state)
        wanted = listing.matching(session_id, since, until, search, metadata, tenant)
        found: list[TaskSummary] = []
        async with aclosing(listing.summaries(self.mesh, agent, children, before, since, wanted, stop)) as rows:
            while (limit is None or len(found) < limit) and (row := await anext(rows, None)):
                found += [row] if state in (None, row.state) else []
        return found

    # Events

    def events(self, task_id: str, *, after: str | None = None, follow: bool = True) -> AsyncGenerator[RunEvent, None]:
        """Every stored event of a task and its descendants, once, with the live tokens between them.

        It ends when they all have, or without `follow` at what is stored now. `after` is an event's `cursor`.
        """
        return events.of_tree(self.mesh, task_id, after, follow)

    def watch(self, task_id: str, *, after: str | None = None) -> AbstractAsyncContextManager[AsyncIterator[RunEvent]]:
        """`events` that listens from the start of its block. Submit or answer inside it, and no token is missed."""
        return events.watch(self.mesh, task_id, after, follow=True)

    def live_events(self, *, agent: str | None = None, type: str | None = None) -> AsyncGenerator[RunEvent, None]:
        """The mesh's events from now on, as far as they arrive. `type` may end in `.*`."""
        return events.live(self.mesh, agent, type)

    async def stored_events(self, *, after: str | None = None, follow: bool = True) -> AsyncGenerator[RunEvent, None]:
        """Every stored event of the mesh, in the order stored."""
        async with aclosing(events.of_mesh(self.mesh, after, follow)) as stream:
            async for event in stream:
                if event is not None:
                    yield event

    def consume(
        self, name: str, *, types: Collection[str] | None = None, follow: bool = True
    ) -> AsyncGenerator[RunEvent, None]:
        """Every stored event of the mesh, from where the consumer of this name left off.

        An event counts as handled when the next is asked for, so after a crash the last few come again.
        """
        return events.consume(self.mesh, name, types, follow)

    async def consumers(self) -> dict[str, str]:
        """The named consumers with their cursors. No task expires before they all have read it."""
        return await self.mesh.cursors.all()

    async def remove_consumer(self, name: str) -> None:
        """Delete a named consumer, so that tasks can expire without it having read them."""
        await self.mesh.cursors.remove(name)

    # People

    async def inbox(
        self, task_id: str | None = None, *, group: str | None = None, tenant: str | None = None
    ) -> list[InboxRequest]:
        """The open approvals, questions and unknown outcomes of the mesh, or of one task and its descendants.

        With `group`, only the approvals that are this group's now.
        """
        check_tenant(tenant)
        found = await self.mesh.inbox.requests(task_id, tenant)
        return [each for each in found if group is None or (isinstance(each, ApprovalRequest) and each.group == group)]

    async def approvals(
        self, task_id: str | None = None, *, group: str | None = None, tenant: str | None = None
    ) -> list[ApprovalRequest]:
        """Like `inbox`, but returns only the approval requests."""
        found = await self.inbox(task_id, group=group, tenant=tenant)
        return [each for each in found if isinstance(each, ApprovalRequest)]

    async def approve(
        self,
        request_id: Answered,
        *,
        args: Mapping[str, Any] | None = None,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        """Like each way to answer, it raises `ConflictError` if another answer came first.

        `args` changes those of a tool's arguments that it names. The others stay as the request shows them.
        """
        await self._answer(request_id, "approval", "approve" if args is None else "edit", args, reason, by)

    async def deny(self, request_id: Answered, *, reason: str | None = None, by: str | None = None) -> None:
        """Refuse an approval request. The action does not run, and raises `DeniedError` in its task."""
        await self._answer(request_id, "approval", "deny", None, reason, by)

    async def reply(self, id: Answered, answer: Any, *, by: str | None = None) -> None:
        """Answer a question, given its id or that of a task with only one open."""
        await self._answer(id, "question", "reply", answer, None, by)

    async def settle(
        self,
        id: Answered,
        *,
        retry: bool = False,
        result: Any = _UNSET,
        fail: str | bool = False,
        by: str | None = None,
    ) -> None:
        """Say what became of an interrupted action: run it again, take this as its result, or fail it."""
        if retry + (result is not _UNSET) + bool(fail) != 1:
            raise UsageError("Settle with exactly one of retry, result and fail.")
        verdict: Verdict = "retry" if retry else "fail" if fail else "result"
        reason = fail if isinstance(fail, str) else None
        await self._answer(id, "outcome", verdict, result if verdict == "result" else None, reason, by)

    async def _answer(
        self, id: Answered, kind: str, verdict: Verdict, value: Any, reason: str | None, by: str | None
    ) -> None:
        request = await self._request(cast(str, getattr(id, "id", id)), kind)
        answer = Answer(request.id, request.digest, verdict, to_json(value, "The answer"), reason, by or self._who())
        await self.mesh.inbox.answer(request, await answers.checked(request, answer))

    async def _request(self, id: str, kind: str) -> InboxRequest:
        if is_request_id(id):
            return await self.mesh.inbox.find(id)
        found = [each for each in (await self.get_task(id)).requests if each.kind == kind]
        if len(found) > 1:
            raise UsageError(f"Task {id} has several open. Name one: {', '.join(each.id for each in found)}.")
        if not found:
            raise NotFoundError(f"Task {id} has no open {kind}.")
        return found[0]

    def _who(self) -> str:
        with suppress(OSError, KeyError):  # a container's user may have no name
            return self._name or self.settings.user or getpass.getuser()
        return "unknown"

    # Memory

    def storage(self, namespace: str, *, ttl: float | None = None) -> Storage:
        """A key-value store on the bus, shared by all who name this namespace. It works while the client is open."""
        return JetStreamStorage.shared(self.mesh, namespace, ttl)

    async def list_conversations(self, agent: Addressee, *, tenant: str | None = None) -> list[Conversation]:
        """An agent's conversations, the most recently used first. Without `tenant`, those of no tenant."""
        return await access.list_conversations(self.mesh, name_of(agent), tenant)

    async def export_conversation(
        self, agent: Addressee, session_id: str, *, delegates: bool = False, tenant: str | None = None
    ) -> list[Turn]:
        """Every turn with its messages, also those that the model now sees only as a summary.

        `delegates` adds the turns that delegates and a flow's members remember, each with its `agent`.
        """
        return await access.export_conversation(self.mesh, name_of(agent), session_id, delegates, tenant)

    async def delete_conversation(self, agent: Addressee, session_id: str, *, tenant: str | None = None) -> None:
        """Remove its turns and `run.state.conversation`, and its delegates'. Journals stay until they expire."""
        await access.delete_conversation(self.mesh, name_of(agent), session_id, tenant)

    # Agents

    async def discover(
        self,
        *,
        name: str | None = None,
        role: str | None = None,
        tags: Collection[str] = (),
        skill: str | None = None,
        down: bool = False,
        hidden: bool = False,
    ) -> list[AgentCard]:
        """The agents that are up and fit every filter. `down` and `hidden` add those down or not advertised."""
        return [
            card
            for card in (await self.mesh.registry.cards()).values()
            if (down or card.replicas)
            and (hidden or card.advertised)
            and name in (None, card.name)
            and role in (None, card.role)
            and all(tag in card.tags for tag in ([tags] if isinstance(tags, str) else tags))
            and (skill is None or any(each.id == skill for each in card.skills))
        ]

    async def get_agent_card(self, name: str) -> AgentCard:
        """Return an agent's card. Raises `NotFoundError` if the agent is not registered."""
        cards = await self.mesh.registry.cards()
        if name not in cards:
            raise NotFoundError(f"No agent named {name[:200]!r} is registered.{suggest(name[:200], cards)}")
        return cards[name]

    async def queue_depth(self, agent: str) -> int:
        """How many tasks wait for a worker of this agent, with those that a dead one had taken."""
        return await depth.queue_depth(self.mesh, agent)

    async def schedules(self, agent: Addressee | None = None) -> list[Schedule]:
        """The schedules of the mesh, or of one agent, with their next and last runs."""
        return await list_schedules(self.mesh, None if agent is None else name_of(agent))

    async def remove_agent(self, name: str) -> None:
        """Take an agent that is down out of the registry. Its tasks are kept, and run if it is ever served again."""
        if replicas := (await self.get_agent_card(name)).replicas:
            raise ConflictError(f"Agent {name!r} is up. Stop its workers first: {', '.join(replicas)}.")
        if any([(await self.mesh.queues.backlog(name, lane)).pulls for lane in (PLAIN, SIGNALS)]):
            raise ConflictError(f"Agent {name!r} is up: a worker reads its queue. Stop that first.")
        await self.mesh.registry.remove(name)
        await self.mesh.queues.remove(name)
