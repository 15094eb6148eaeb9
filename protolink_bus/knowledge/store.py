"""The index in SQLite. Every method blocks, so call them off the event loop."""

import hashlib
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from protolink_bus.knowledge import terms
from protolink_bus.knowledge.embedders import alike
from protolink_bus.knowledge.passages import Passage
from protolink_bus.knowledge.sources import KnowledgeError
from protolink_bus.storage.base import FormatError
from protolink_bus.storage.sqlite_file import open_tables

FORMAT = 1
"""Covers the tables."""
_TABLES = (
    # Whose index this is: a digest of the listed sources, and the embedding model's vector of a fixed text.
    "CREATE TABLE {table}_owner AS SELECT '' AS listing, x'' AS probe",
    "CREATE TABLE {table}_documents (source TEXT PRIMARY KEY, digest TEXT NOT NULL)",
    """CREATE TABLE {table}_passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, text TEXT, source TEXT, citation TEXT, section TEXT)""",
    "CREATE INDEX {table}_by_source ON {table}_passages (source)",
    "CREATE TABLE {table}_vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
    f'CREATE VIRTUAL TABLE {{table}}_terms USING fts5(heading, text, tokenize = "{terms.TOKENIZER}")',
)
_FUSION_DEPTH = 50


class TakenError(Exception):
    """Since our claim, somebody with other sources or another embedding model has made one."""


class Store:
    def __init__(self, path: Path | None, namespace: str) -> None:
        self.path = path
        # Tables of its own keep one namespace's words out of another's ranking.
        self._t = f"knowledge_{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._matrix: tuple[object, list[int], Any] | None = None
        self._listing, self._probe = "", b""

    def claim(self, listing: str, probe: bytes, sources: Collection[str]) -> tuple[dict[str, str], int]:
        """Make the index ours, less other sources and another model's vectors. With no model, `probe` is empty.

        Gives the digests of the sources that stay, and how many went.
        """
        with self._transaction(write=True) as db:
            [(stored,)] = db.execute(f"SELECT probe FROM {self._t}_owner")
            if probe and not alike(probe, stored):
                db.execute(f"DELETE FROM {self._t}_vectors")
                stored = probe
            db.execute(f"UPDATE {self._t}_owner SET listing = ?, probe = ?", [listing, stored])
            self._listing, self._probe = listing, probe and stored
            digests = dict(db.execute(f"SELECT source, digest FROM {self._t}_documents"))
            self._remove(db, gone := digests.keys() - sources)
            return {source: digest for source, digest in digests.items() if source not in gone}, len(gone)

    def replace(self, changed: Mapping[str, tuple[str, Sequence[Passage]]], removed: Iterable[str]) -> None:
        """Put in each changed source's digest and passages, and take out the removed ones: all or nothing."""
        t = self._t
        with self._open(write=True) as db:
            vectors = {key: vector for source in changed for key, vector in self._vectors(db, source)}
            # All deletions come first: the full-text table flushes whenever a row id goes down.
            self._remove(db, [*removed, *changed])
            for source, (digest, passages) in changed.items():
                db.execute(f"INSERT INTO {t}_documents VALUES (?, ?)", [source, digest])
                for each in passages:
                    fields = [each.text, source, each.citation, each.section]
                    added = db.execute(f"INSERT INTO {t}_passages VALUES (NULL, ?, ?, ?, ?)", fields).lastrowid
                    self._put_terms(db, added, each.section, each.text)
                    if vector := vectors.get((each.section, each.text)):
                        db.execute(f"INSERT OR REPLACE INTO {t}_vectors VALUES (?, ?)", [added, vector])

    def renew_terms(self, source: str) -> None:
        """Index a source's stored passages again, by today's rules."""
        select = f"SELECT id, section, text FROM {self._t}_passages WHERE source = ?"
        with self._open(write=True) as db:
            for row in db.execute(select, [source]).fetchall():
                self._put_terms(db, *row)

    def _put_terms(self, db: sqlite3.Connection, key: int | None, section: str, text: str) -> None:
        insert = f"INSERT OR REPLACE INTO {self._t}_terms (rowid, heading, text) VALUES (?, ?, ?)"
        db.execute(insert, [key, terms.indexed(section), terms.indexed(text)])

    def _vectors(self, db: sqlite3.Connection, source: str) -> Iterator[tuple[tuple[str, str], bytes]]:
        """By section and text. Embedding costs money, so a passage that stays keeps its vector."""
        select = (
            f"SELECT section, text, vector FROM {self._t}_passages JOIN {self._t}_vectors USING (id) WHERE source = ?"
        )
        return (((section, text), vector) for section, text, vector in db.execute(select, [source]))

    def _remove(self, db: sqlite3.Connection, sources: Iterable[str]) -> None:
        for source in sources:
            for row in db.execute(f"SELECT id FROM {self._t}_passages WHERE source = ?", [source]).fetchall():
                for table in "terms", "vectors", "passages":
                    db.execute(f"DELETE FROM {self._t}_{table} WHERE rowid = ?", row)
            db.execute(f"DELETE FROM {self._t}_documents WHERE source = ?", [source])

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

    def unembedded(self) -> list[int]:
        with self._open() as db:
            rows = db.execute(f"SELECT id FROM {self._t}_passages WHERE id NOT IN (SELECT id FROM {self._t}_vectors)")
            return [key for (key,) in rows]

    def put_vectors(self, vectors: Mapping[int, bytes]) -> None:
        with self._open(write=True) as db:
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
        with self._transaction(write=write) as db:
            [(listing, probe)] = db.execute(f"SELECT listing, probe FROM {self._t}_owner")
            if listing != self._listing or self._probe not in (b"", probe):
                raise TakenError
            yield db

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._db = self._db or open_tables(self.path, self._t, _TABLES, FORMAT)
                with self._db:
                    if write:
                        self._matrix = None
                    self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield self._db
            except FormatError as error:
                raise KnowledgeError(str(error)) from None
            except (sqlite3.Error, OSError) as error:
                raise KnowledgeError(f"The knowledge index in {self.path or 'memory'} failed: {error}.") from None


def _fused(*rankings: list[int]) -> list[tuple[int, float]]:
    """Reciprocal rank fusion, which needs no common scale for the kinds of score."""
    scores: dict[int, float] = {}
    for ranking in rankings:
        for rank, key in enumerate(ranking, 1):
            scores[key] = scores.get(key, 0) + 1 / (60 + rank)
    return sorted(scores.items(), key=lambda item: -item[1])
