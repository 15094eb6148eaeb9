"""The one HTML page of the web app: as served, or bundled into a file that needs no server."""

import base64
import hashlib
import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from .blueprint import catalog
from .blueprint.validate import screen_document

WEB = Path(__file__).parent / "web"
_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
SERVED_POLICY = (
    f"{_POLICY}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-ancestors 'none'"
)
_RELATIVE_IMPORT = re.compile(r"""(\bfrom |\bimport\(|^import )"(\.\.?/[^"]+)\"""", re.MULTILINE)


def served_page(features: Sequence[str], document: Any = None) -> str:
    head = [
        '<link rel="icon" href="/static/icon.svg">',
        '<link rel="stylesheet" href="/style.css">',
        '<script type="module" src="/static/main.js"></script>',
    ]
    return _page(head, features=features, document=document, snapshot=None, served=True)


def static_page(snapshot: Any = None, document: Any = None) -> str:
    """The whole app as one HTML text. Views read `snapshot`, a JSON value, and the editor opens on `document`."""
    css = stylesheet()
    # Each module stays a module, as a data URL. Those have no folder, so an import map stands in for relative paths.
    modules = {f"web/{name}": _data_url("text/javascript", _with_mapped_imports(name)) for name in _files("*.js")}
    imports, start = json.dumps({"imports": modules}), 'import "web/main.js";'
    scripts = f"data: {policy_hash(imports)} {policy_hash(start)}"
    policy = f"{_POLICY}; script-src {scripts}; style-src {policy_hash(css)}; img-src data:"
    head = [
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f'<link rel="icon" href="{_data_url("image/svg+xml", (WEB / "icon.svg").read_text("utf-8"))}">',
        f"<style>{css}</style>",
        f'<script type="importmap">{imports}</script>',
        f'<script type="module">{start}</script>',
    ]
    return _page(head, features=[], document=document, snapshot=snapshot, served=False)


def stylesheet() -> str:
    """Every sheet in one: the design system first, so that a view's own can build on it."""
    names = sorted(_files("*.css"), key=lambda name: not name.startswith("ui/"))
    return "\n".join((WEB / name).read_text("utf-8") for name in names)


def _page(head: list[str], document: Any, **boot: Any) -> str:
    boot |= {"catalog": catalog(), "document": None if document is None else screen_document(document)}
    data = json.dumps(boot, allow_nan=False).replace("<", "\\u003c")  # so that no text can close the element
    return Template((WEB / "index.html").read_text("utf-8")).substitute(head="\n".join(head), boot=data)


def _files(pattern: str) -> list[str]:
    return sorted(path.relative_to(WEB).as_posix() for path in WEB.rglob(pattern))


def _with_mapped_imports(name: str) -> str:
    folder = posixpath.dirname(f"web/{name}")
    source = (WEB / name).read_text("utf-8")
    return _RELATIVE_IMPORT.sub(lambda match: f'{match[1]}"{posixpath.normpath(f"{folder}/{match[2]}")}"', source)


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"


def policy_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
