"""A small project to try the assistant on."""

from pathlib import Path

FILE = "inventory.py"
REQUEST = f"Add the missing docstrings to {FILE}"
SOURCE = '''\
"""What the shop has in stock."""


def is_sold_out(item):
    return item.quantity == 0


def total_value(items):
    return sum(item.price * item.quantity for item in items)


def add_delivery(item, quantity):
    item.quantity += quantity
'''
REPORT = '''\
"""Prints what the stock is worth."""

from types import SimpleNamespace

from inventory import is_sold_out, total_value


def show_report(items):
    for item in items:
        print(item.name, "sold out" if is_sold_out(item) else item.quantity)
    print("Total:", total_value(items))


if __name__ == "__main__":
    show_report([SimpleNamespace(name="tea", price=4, quantity=3), SimpleNamespace(name="jam", price=6, quantity=0)])
'''


def fill(folder: Path) -> None:
    (folder / FILE).write_text(SOURCE)
    (folder / "report.py").write_text(REPORT)
