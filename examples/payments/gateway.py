"""A stand-in for a payment provider. It pays each time that it is asked, and keeps its books in SQLite.

Run it to print the books.
"""

import os
import sqlite3
from contextlib import closing


def pay_back(order: str, cents: int, reference: str) -> int:
    with closing(_books()) as books, books:
        paid = books.execute("INSERT INTO refunds VALUES (NULL, ?, ?, ?) RETURNING receipt", (order, cents, reference))
        return int(paid.fetchall()[0]["receipt"])


def refunds() -> list[sqlite3.Row]:
    with closing(_books()) as books:
        return books.execute("SELECT * FROM refunds").fetchall()


def _books() -> sqlite3.Connection:
    books = sqlite3.connect(os.environ.get("PAYMENTS_BOOKS", "payments.db"))
    books.row_factory = sqlite3.Row
    books.execute("CREATE TABLE IF NOT EXISTS refunds (receipt INTEGER PRIMARY KEY, order_id, cents, reference)")
    return books


if __name__ == "__main__":
    for row in refunds():
        print(dict(row))
