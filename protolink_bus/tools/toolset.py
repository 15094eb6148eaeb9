"""The tools that an agent has while it is served, some of which may come and go."""

from collections.abc import Callable, Collection, Iterable, Sequence

from protolink_bus.background import log
from protolink_bus.tools.tool import Tool


class ChangingTools(list[Tool]):
    """What a `ToolSource` yields if its tools may change. It changes the list in place, then calls `on_change`."""

    on_change: Callable[[], None] | None = None

    def stand_in(self, name: str, capabilities: Sequence[str]) -> Tool | None:
        """For a call that was requested under an earlier list: a tool that takes it up, if it was one of these."""
        raise NotImplementedError


class Toolset(dict[str, Tool]):
    def __init__(self, tools: dict[str, Tool], reserved: Collection[str]) -> None:
        super().__init__(tools)
        self._reserved = reserved
        self._sources: list[tuple[ChangingTools, set[str]]] = []
        """Each with the names that it has here."""
        self.on_change: Callable[[], None] | None = None

    def follow(self, source: ChangingTools) -> None:
        """Keep up with a source whose present tools have been added."""
        names = {each.name for each in source}
        self._sources.append((source, names))
        source.on_change = lambda: self._replace(names, source)

    def _replace(self, names: set[str], tools: Iterable[Tool]) -> None:
        listed = {each.name: each for each in tools}
        for name in names - listed.keys():
            del self[name]
        for name in listed.keys() - names:
            if name in self or name in self._reserved:  # a server must not take over the calls of another's tool
                log().warning("a new tool is left out, since its name is taken", tool=name)
                del listed[name]
        self.update(listed)
        names.clear()
        names.update(listed)
        if self.on_change:
            self.on_change()

    def for_request(self, name: str, capabilities: Sequence[str]) -> Tool | None:
        """The tool for a call that a task has requested before it waited, whatever a source lists now."""
        owners = [source for source, names in self._sources if name in names or name not in self]
        return next(filter(None, (each.stand_in(name, capabilities) for each in owners)), self.get(name))
