"""A set of sources, kept indexed and offered as a search tool."""

import asyncio
import importlib.util
import os
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from protolink_bus.background import log
from protolink_bus.errors import MissingExtraError, UsageError
from protolink_bus.knowledge.embedders import Embedder, embed
from protolink_bus.knowledge.indexer import Indexer, IndexReport
from protolink_bus.knowledge.passages import Passage
from protolink_bus.knowledge.sources import Source, Text
from protolink_bus.knowledge.store import Store, TakenError
from protolink_bus.tools.tool import Tool

MAX_K = 50
_MAX_QUERY_CHARS = 100_000


class Knowledge:
    """An index of files, folders, URLs and text, which an agent searches through the tool `search_<name>`.

    The index is in memory, or in the SQLite file `path` under `namespace` (by default the name). An `embedder` adds
    semantic search to keyword search. `on_progress(stage, done, total)` is called in the stages "reading" and
    "embedding".
    """

    def __init__(
        self,
        sources: Source | Sequence[Source],
        *,
        name: str = "knowledge",
        description: str = "",
        path: str | os.PathLike[str] | None = None,
        namespace: str | None = None,
        default_k: int = 5,
        context_max_chars: int = 12_000,
        embedder: Embedder | None = None,
        min_similarity: float = 0.3,
        on_progress: Callable[[str, int, int], Any] | None = None,
    ) -> None:
        self.sources: list[Source] = [sources] if isinstance(sources, str | os.PathLike | Text) else list(sources)
        if wrong := [each for each in self.sources if not isinstance(each, str | os.PathLike | Text)]:
            raise UsageError(f"A knowledge source is a path, a URL or a Text, not a {type(wrong[0]).__name__}.")
        if not re.fullmatch(r"[\w-]{1,100}", name):
            raise UsageError(f"A knowledge name has only letters, digits, - and _, unlike {name!r}.")
        if not 1 <= default_k <= MAX_K or context_max_chars < 1:
            raise UsageError(f"default_k must be from 1 to {MAX_K}, and context_max_chars at least 1.")
        if embedder and not importlib.util.find_spec("numpy"):
            raise MissingExtraError("Search with an embedder", "embeddings")
        self.name, self.description = name, description
        self.default_k, self.context_max_chars = default_k, context_max_chars
        self._embedder, self._min_similarity = embedder, min_similarity
        self._store = Store(Path(path).expanduser().absolute() if path else None, namespace or name)
        self._indexer = Indexer(name, self.sources, self._store.path, embedder, on_progress)
        self._indexing = asyncio.Lock()
        self._indexed = False
        self.tool = self._search_tool()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sequence[Tool]]:
        """Update the index. A worker calls this as it starts, so that a bad source fails then and not in a task."""
        try:
            await self.index()
            yield [self.tool]
        finally:
            await asyncio.to_thread(self._store.close)

    async def index(self) -> IndexReport:
        """Index what is new or changed, and drop what is gone. A listed source that cannot be read is an error."""
        async with self._indexing:
            return await self._index()

    async def search(self, query: str, k: int | None = None) -> list[Passage]:
        """Return the `k` best passages, best first. Builds the index first if that has not been done."""
        k = self.default_k if k is None else k
        if k < 1:
            raise UsageError(f"k must be at least 1, not {k}.")
        query = _ends(query.strip(), _MAX_QUERY_CHARS)
        vector = (await embed(self._embedder, [_ends(query, 2000)]))[0] if self._embedder and query else None
        while True:
            if not self._indexed:
                async with self._indexing:
                    if not self._indexed:
                        await self._index()
            store = self._store
            try:
                return await asyncio.to_thread(store.search, query, k, vector, self._min_similarity)
            except TakenError:
                await self._leave(store)

    async def _index(self) -> IndexReport:
        while True:
            store = self._store
            try:
                report = await self._indexer.run(store)
            except TakenError:
                await self._leave(store)
            if store is self._store:
                self._indexed = True
                return report

    async def _leave(self, store: Store) -> None:
        """Its passages may be ones that we must not see, and taking it back would start a tug of war."""
        if store is self._store:
            self._store, self._indexed = Store(None, self.name), False
            log().warning(
                "other sources or another embedder took the index over, so this one moves to memory",
                knowledge=self.name,
                path=str(store.path),
            )
        await asyncio.to_thread(store.close)

    def _search_tool(self) -> Tool:
        async def search(query: str, k: Annotated[int, Field(ge=1, le=MAX_K)] = self.default_k) -> list[dict[str, str]]:
            """
            Args:
                query: A question, or key words.
                k: The most passages to return.
            """
            found: list[dict[str, str]] = []
            room = self.context_max_chars
            for each in await self.search(query, k):
                if found and len(each.text) > room:
                    break
                text = each.text if len(each.text) <= room else each.text[: room - 1] + "…"
                found.append({"text": text, "source": each.source, "citation": each.citation})
                room -= len(text)
            return found

        return Tool(
            search,
            name=f"search_{self.name}",
            description=f"Search {self.name} for passages, and cite those that you use. {self.description}".strip(),
            capabilities=["knowledge.read", f"knowledge.{self.name}.read"],
            idempotent=True,
        )


def _ends(text: str, limit: int) -> str:
    """A long prompt has its question at one end or the other."""
    return text if len(text) <= limit else f"{text[: limit // 2]} {text[-limit // 2 :]}"
