"""Bringing an index in line with its sources."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from protolink_bus.background import log
from protolink_bus.functions import call_function
from protolink_bus.knowledge.embedders import Embedder, embed
from protolink_bus.knowledge.passages import Passage, cut
from protolink_bus.knowledge.sources import Document, KnowledgeError, Source, documents, fetch, fingerprint
from protolink_bus.knowledge.store import Store
from protolink_bus.tools.readable import read
from protolink_bus.tools.textfile import UnreadableError

_RULES = "rules 2"
"""Stands for how a document becomes passages and terms. What was indexed by other rules is indexed again, and
replicas with other rules do not share an index."""
_DOCUMENTS_A_BATCH = 200
_PASSAGES_A_BATCH = 32
_PROBE = "A change of embedding model shows in the vector of this sentence."


@dataclass
class IndexReport:
    """How many documents were indexed, unchanged and removed. `skipped` maps unreadable ones to the reason."""

    indexed: int = 0
    unchanged: int = 0
    removed: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


class Indexer:
    def __init__(
        self,
        name: str,
        sources: Sequence[Source],
        path: Path | None,
        embedder: Embedder | None,
        on_progress: Callable[[str, int, int], Any] | None,
    ) -> None:
        self._name, self._sources, self._path = name, sources, path
        self._embedder, self._on_progress = embedder, on_progress

    async def run(self, store: Store) -> IndexReport:
        found = await asyncio.to_thread(self._documents)
        listing = f"{await asyncio.to_thread(fingerprint, self._sources)} {_RULES}"
        probe = (await embed(self._embedder, [_PROBE]))[0] if self._embedder else b""
        known, gone = await asyncio.to_thread(store.claim, listing, probe, {each.name for each in found})
        report = IndexReport(removed=gone)
        total = len(found)
        await self._progress("reading", done := 0, total)
        while done < total:
            batch = found[done : done + _DOCUMENTS_A_BATCH]
            if isinstance(url := batch[0].origin, str):
                try:
                    batch[0] = replace(batch[0], origin=await fetch(url))
                except UnreadableError as error:
                    if batch[0].name not in known:
                        raise KnowledgeError(f"Cannot index {batch[0].name}: {error}.") from None
                    if not known[batch[0].name].endswith(_RULES):
                        await asyncio.to_thread(store.renew_terms, batch[0].name)
                    report.skipped[batch[0].name] = f"{error}; the copy indexed before stays"
                    await self._progress("reading", done := done + 1, total)
                    continue
            done += await asyncio.to_thread(self._index_batch, store, batch, known, report)
            await self._progress("reading", done, total)
        await asyncio.to_thread(self._warn, report, total)
        if self._embedder:
            await self._embed_passages(store, self._embedder, probe)
        return report

    def _documents(self) -> list[Document]:
        found: dict[object, Document] = {}
        for source in self._sources:
            for each in documents(source):
                identity = os.path.abspath(each.origin) if isinstance(each.origin, Path) else (each.name, each.origin)
                if identity not in found or not each.in_folder:
                    found[identity] = each
        for suffix in ("", "-journal", "-wal", "-shm") if self._path else ():
            found.pop(os.path.abspath(f"{self._path}{suffix}"), None)
        for name, count in Counter(each.name for each in found.values()).most_common(1):
            if count > 1:
                raise KnowledgeError(f"Two different knowledge sources are named {name!r}.")
        return list(found.values())

    def _index_batch(self, store: Store, batch: list[Document], known: dict[str, str], report: IndexReport) -> int:
        """Index documents up to the next URL or a few megabytes, and say how many that was."""
        changed: dict[str, tuple[str, list[Passage]]] = {}
        spoilt = []
        count = size = 0
        for each in batch:
            if isinstance(each.origin, str) or size > 5_000_000:
                break
            count += 1
            try:
                content = each.load()
                digest = f"{hashlib.sha256(content.data).hexdigest()} {content.media_type} {content.charset} {_RULES}"
                if known.get(each.name) == digest:
                    report.unchanged += 1
                    continue
                size += len(content.data)
                document = read(content.data, content.media_type, content.charset)
                if not (passages := list(cut(each.name, document))):
                    hint = "; a page that scripts fill in cannot be read" if document.kind == "html" else ""
                    raise UnreadableError(f"it has no text{hint}")
                changed[each.name] = digest, passages
                if document.kind == "pdf" and (blank := sum(not page.strip() for page in document.pages)):
                    report.skipped[each.name] = (
                        f"{blank} of its pages have no text, and may be scans; the rest is indexed"
                    )
            except UnreadableError as error:
                if not each.in_folder:
                    raise KnowledgeError(f"Cannot index {each.name}: {error}.") from None
                report.skipped[each.name] = str(error)
                spoilt += [each.name] if each.name in known else []
        store.replace(changed, spoilt)
        report.indexed += len(changed)
        report.removed += len(spoilt)
        return count

    async def _embed_passages(self, store: Store, embedder: Embedder, probe: bytes) -> None:
        keys = await asyncio.to_thread(store.unembedded)
        for start in range(0, len(keys), _PASSAGES_A_BATCH):
            batch = keys[start : start + _PASSAGES_A_BATCH]
            if texts := await asyncio.to_thread(store.texts, batch):
                vectors = await embed(embedder, list(texts.values()), like=probe)
                await asyncio.to_thread(store.put_vectors, dict(zip(texts, vectors, strict=True)))
            await self._progress("embedding", start + len(batch), len(keys))

    async def _progress(self, stage: str, done: int, total: int) -> None:
        if self._on_progress:
            await call_function(self._on_progress, stage, done, total)

    def _warn(self, report: IndexReport, total: int) -> None:
        for source, reason in report.skipped.items():
            log().warning("a document is not indexed", knowledge=self._name, source=source, cause=reason)
        if not total:
            log().warning("there are no documents to index", knowledge=self._name)
