"""One turn of a conversation: the answer as it streams, and a line for each tool call and delegation."""

from rich.console import Group

from protolink_bus import RunEvent
from protolink_cli.terminal.output import styled
from protolink_cli.terminal.tree import TreeView


class ChatView(TreeView):
    """What streams is only a preview. The stored answer is printed in its place, so a lost token loses nothing."""

    def __init__(self, task_id: str) -> None:
        super().__init__()
        self._task_id, self._draft = task_id, ""
        self._holder = task_id

    def show(self, event: RunEvent) -> None:
        own = event.task_id == self._task_id
        if own and event.payload.get("answers"):
            self._holder = event.payload["child_id"]
        own = own or event.task_id == self._holder
        if own and event.type == "llm.stream":
            draft = self._draft if event.payload["offset"] else ""
            self._draft = (draft + event.payload["text"])[-self._console.width * self._console.height :]
        elif own and event.type.endswith((".started", ".completed", ".failed")):
            self._draft = ""
        if not (own and event.type in ("task.status", "llm.call.completed")):
            super().show(event)

    def _under_way(self) -> Group:
        if not self._draft:
            return super()._under_way()
        return Group(*styled(self._draft).wrap(self._console, self._console.width)[2 - self._console.height :])
