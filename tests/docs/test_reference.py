"""docs/reference/ says what the docstrings say, and leaves nothing public out."""

import importlib
import re

import pytest

from protolink_bus import ProtolinkError
from scripts.reference import FOLDER, MODULES, ROOT, Reference


@pytest.fixture(scope="module")
def reference():
    return Reference()


def test_the_pages_are_up_to_date(reference):
    written = {page.name: page.read_text() for page in FOLDER.iterdir()}
    stale = [name for name in written | reference.pages if written.get(name) != reference.pages.get(name)]
    assert not stale, "Run `make reference`."


def test_each_public_name_method_and_error_has_a_docstring(reference):
    assert not reference.undocumented


def test_what_python_finds_is_on_a_page(reference):
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", ()):
            assert f"[`{name}`](" in reference.pages[f"{module.__name__}.md"]
    errors = [ProtolinkError]
    for error in errors:
        errors += error.__subclasses__()
        if error.__module__.startswith("protolink_") and error.__name__[0] != "_":
            section = reference.pages["errors.md"].split(f"## {error.__name__}\n")[1].split("\n## ")[0]
            code, module = re.search("Code `(.*?)`. Import it from `(.*?)`", section).groups()
            assert (code, getattr(importlib.import_module(module), error.__name__)) == (error.code, error)


def test_each_module_that_the_guides_import_has_a_page():
    text = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    imported = set(re.findall(r"^from (protolink_(?:bus|bridges)[\w.]*) import", text, re.MULTILINE))
    assert imported - set(MODULES) == {"protolink_bus.errors"}


def test_missing_docstrings_are_found(tmp_path):
    (tmp_path / "protolink_bus").mkdir()
    (tmp_path / "protolink_bus/errors.py").write_text('class ProtolinkError(Exception):\n "Told."\n code = "a"')
    (tmp_path / "protolink_bus/deep.py").write_text("from .errors import ProtolinkError\nclass Lost(ProtolinkError): 1")
    (tmp_path / "protolink_bus/shop.py").write_text(
        '"Told."\n__all__ = ["Cart", "pay"]\ndef pay(): 1\ndef unlisted(): 1\n'
        'class Cart:\n "Told."\n def add(self): 1\n def _private(self): 1'
    )
    (tmp_path / "protolink_bus/__init__.py").touch()
    found = Reference({"protolink_bus": tmp_path}, ["protolink_bus.shop"]).undocumented
    assert found == {"protolink_bus.deep.Lost", "protolink_bus.shop.pay", "protolink_bus.shop.Cart.add"}
