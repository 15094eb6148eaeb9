"""Every page's Python runs, its commands exist, and its links lead somewhere."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest

from protolink_cli.commands import COMMANDS
from tests.cli.shell import Shell
from tests.docs import runner
from tests.docs.context import COMPILED_ONLY, PRELUDES

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for pattern in (
        "*.md",
        "docs/*.md",
        "docs/*/*.md",
        "deploy/*.md",
        "subjects/*.md",
        "examples/*.md",
        "examples/*/*.md",
    )
    for page in sorted(ROOT.glob(pattern))
]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Its Python, each block moved down to its own line numbers."""
    text = page.read_text()
    found = (each for each in FENCE.finditer(text) if each[1] == "python")
    return ["\n" * text.count("\n", 0, each.start(2)) + textwrap.dedent(each[2]) for each in found]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each_of([page for page in PAGES if blocks(page) and page.name != "tutorial.md"])  # which has its own test
def test_the_python_runs(page, tmp_path, nats, shared_server):
    pieces = [("prelude", PRELUDES.get(page.name, ""))]
    for block in blocks(page):
        runner.compiled(str(page), block)
        if re.search("^(async )?def test_", block, re.MULTILINE):
            (tmp_path / f"test_line_{len(block) - len(block.lstrip())}.py").write_text(block)
        elif not any(name == page.name and words in block for name, words in COMPILED_ONLY):
            block = re.sub(r"nats://(127.0.0.1|localhost):4222", nats["url"], block)
            pieces.append((str(page), re.sub(r"\bport=\d+", "port=0", block)))
    keys = {"ANTHROPIC_API_KEY": "unused", "OPENAI_API_KEY": "unused"}
    env = Shell(tmp_path, NATS_URL=nats["url"], PROTOLINK_NAMESPACE=nats["namespace"], **keys).env
    commands = [[runner.__file__, str(shared_server.port)]] + [["-m", "pytest"]] * any(tmp_path.glob("test_*.py"))
    for command in commands:
        options = {"cwd": tmp_path, "env": env, "input": json.dumps(pieces), "text": True, "timeout": 90}
        done = subprocess.run([sys.executable, *command], capture_output=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr


def test_each_exemption_is_of_one_block():
    for name, words in COMPILED_ONLY:
        assert sum(words in block for page in PAGES if page.name == name for block in blocks(page)) == 1, (name, words)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_of(PAGES)
def test_the_links_and_the_commands_exist(page):
    text, broken = page.read_text(), []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub("`[^`]*`", "", FENCE.sub("", text))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    for first, second in re.findall(r"(?:`|\$ )protolink-bus ([a-z]+)( [a-z]+\b)?", text, re.MULTILINE):
        has_members = any(each.startswith(f"{first} ") for each in COMMANDS)
        if first + second * has_members not in COMMANDS:
            broken.append(first + second)
    assert not broken
