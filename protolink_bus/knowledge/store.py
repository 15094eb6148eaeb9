"""The index in SQLite. Every method blocks, so call them off the event loop."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from protolink_bus.knowledge import terms
from protolink_bus.knowledge.passages import Passage
from protolink_bus.knowledge.sources import KnowledgeError

# Part of the tables' names. Raise it when the tables, the passages or the terms change, and indexes are built anew.
FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS {t}_documents (source TEXT PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS {t}_passages (
    id INTEGER PRIMARY KEY AUTOINCREMENT, text TEXT, source TEXT, citation TEXT, section TEXT);
CREATE INDEX IF NOT EXISTS {t}_by_source ON {t}_passages (source);
CREATE TABLE IF NOT EXISTS {t}_vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE VIRTUAL TABLE IF NOT EXISTS {t}_terms USING fts5(heading, text, tokenize = "{tokenizer}");
"""
_FUSION_DEPTH = 50
PROBE_ID = 0  # The vector of a fixed text, by which a change of model is noticed. Passages count from 1.


class Store:
    def __init__(self, path: Path | None, namespace: str) -> None:
        self.path = path
        # Tables of its own keep one namespace's words out of another's ranking.
        self._t = f"knowledge{FORMAT}_{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._matrix: tuple[object, list[int], Any] | None = None

    def digests(self) -> dict[str, str]:
        with self._open() as db:
            return dict(db.execute(f"SELECT source, digest FROM {self._t}_documents"))

    def replace(self, changed: Mapping[str, tuple[str, Sequence[Passage]]], removed: Iterable[str] = ()) -> None:
        """Put in each changed source's digest and passages, and take out the removed ones: all or nothing."""
        t = self._t
        with self._open(write=True) as db:
            # All deletions come first: the full-text table flushes whenever a row id goes down.
            for source in [*removed, *changed]:
                for row in db.execute(f"SELECT id FROM {t}_passages WHERE source = ?", [source]).fetchall():
                    for table in "terms", "vectors", "passages":
                        db.execute(f"DELETE FROM {t}_{table} WHERE rowid = ?", row)
                db.execute(f"DELETE FROM {t}_documents WHERE source = ?", [source])
            for source, (digest, passages) in changed.items():
                db.execute(f"INSERT INTO {t}_documents VALUES (?, ?)", [source, digest])
                for each in passages:
                    fields = [each.text, source, each.citation, each.section]
                    added = db.execute(f"INSERT INTO {t}_passages VALUES (NULL, ?, ?, ?, ?)", fields).lastrowid
                    db.execute(
                        f"INSERT INTO {t}_terms (rowid, heading, text) VALUES (?, ?, ?)",
                        [added, terms.indexed(each.section), terms.indexed(each.text)],
                    )

    def search(self, query: str, k: int, vector: bytes | None, min_similarity: float) -> list[Passage]:
        """By words, and with a `vector` by meaning too. One transaction, as another process may be indexing."""
        expression = terms.match_expression(query)
        depth = max(k, _FUSION_DEPTH) if vector else k
        words = f"{self._t}_terms"
        match = f"SELECT rowid, -bm25({words}) FROM {words} WHERE {words} MATCH ? ORDER BY 2 DESC, 1 LIMIT ?"
        select = f"SELECT text, source, citation, section, ? FROM {self._t}_passages WHERE id = ?"
        with self._open() as db:
            scores = db.execute(match, [expression, depth]).fetchall() if expression else []
            if vector:
                scores = _fused([key for key, _ in scores], self._nearest(db, vector, depth, min_similarity))
            return [Passage(*db.execute(select, [score, key]).fetchone()) for key, score in scores[:k]]

    def probe(self) -> bytes:
        with self._open() as db:
            row = db.execute(f"SELECT vector FROM {self._t}_vectors WHERE id = ?", [PROBE_ID]).fetchone()
        return row[0] if row else b""

    def unembedded(self) -> list[int]:
        with self._open() as db:
            rows = db.execute(f"SELECT id FROM {self._t}_passages WHERE id NOT IN (SELECT id FROM {self._t}_vectors)")
            return [key for (key,) in rows]

    def put_vectors(self, vectors: Mapping[int, bytes], *, afresh: bool = False) -> None:
        with self._open(write=True) as db:
            if afresh:
                db.execute(f"DELETE FROM {self._t}_vectors")
            db.executemany(f"INSERT OR REPLACE INTO {self._t}_vectors VALUES (?, ?)", vectors.items())

    def texts(self, keys: Sequence[int]) -> dict[int, str]:
        marks = ",".join("?" * len(keys))
        select = f"SELECT id, ltrim(section || ' ' || text) FROM {self._t}_passages WHERE id IN ({marks})"
        with self._open() as db:
            return dict(db.execute(select, keys))

    def _nearest(self, db: sqlite3.Connection, vector: bytes, limit: int, min_similarity: float) -> list[int]:
        import numpy

        version = db.execute("PRAGMA data_version").fetchone()  # It changes when another process writes.
        if not self._matrix or self._matrix[0] != version:
            t = self._t
            rows = db.execute(f"SELECT id, vector FROM {t}_vectors JOIN {t}_passages USING (id)").fetchall()
            self._matrix = version, [row[0] for row in rows], numpy.frombuffer(b"".join(row[1] for row in rows), "<f4")
        _, keys, matrix = self._matrix
        wanted = numpy.frombuffer(vector, "<f4")
        if matrix.size != len(keys) * wanted.size:
            raise KnowledgeError("The embedding model has changed since the index was built: index it again.")
        similarity = matrix.reshape(len(keys), wanted.size) @ wanted
        return [keys[at] for at in numpy.argsort(-similarity)[:limit] if similarity[at] >= min_similarity]

    def close(self) -> None:
        """Let go of the file until the next use. An index in memory stays."""
        with self._lock:
            if self._db and self.path:
                self._db.close()
                self._db = self._matrix = None

    @contextmanager
    def _open(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._db = self._db or self._connect()
                with self._db:
                    if write:
                        self._matrix = None
                    self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield self._db
            except (sqlite3.Error, OSError) as error:
                raise KnowledgeError(f"The knowledge index in {self.path or 'memory'} failed: {error}.") from None

    def _connect(self) -> sqlite3.Connection:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self.path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False)
        db.executescript(f"BEGIN IMMEDIATE; {_TABLES.format(t=self._t, tokenizer=terms.TOKENIZER)} COMMIT;")
        return db


def _fused(*rankings: list[int]) -> list[tuple[int, float]]:
    """Reciprocal rank fusion, which needs no common scale for the kinds of score."""
    scores: dict[int, float] = {}
    for ranking in rankings:
        for rank, key in enumerate(ranking, 1):
            scores[key] = scores.get(key, 0) + 1 / (60 + rank)
    return sorted(scores.items(), key=lambda item: -item[1])
