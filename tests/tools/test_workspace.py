import json
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus.errors import OutcomeUnknownError, ToolError, UsageError
from protolink_bus.tools import ToolSource, Workspace
from protolink_bus.tools.textfile import TextFile, split_lines


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/src").mkdir(parents=True)
    (tmp_path / "root/src/a.py").write_text("def add(a, b):\n    return a + b\n")
    return tmp_path / "root"


@pytest.fixture
def use(root):
    tools = {tool.name: tool for tool in Workspace(root).tools}

    async def use(name, **args):
        return await tools[name].call(tools[name].validate(args))

    use.write = tools["write_file"]
    return use


async def test_it_is_a_source_of_four_tools(root):
    workspace = Workspace(root)
    assert isinstance(workspace, ToolSource)
    async with workspace.open() as tools:
        assert [(tool.name, tool.capabilities, tool.idempotent) for tool in tools] == [
            ("read_file", ("files.read",), True),
            ("write_file", ("files.write",), False),
            ("list_directory", ("files.read",), True),
            ("search_in_files", ("files.read",), True),
        ]
    with pytest.raises(UsageError, match="not a folder"):
        Workspace(root / "missing")


async def test_write_list_search_and_read(use):
    assert await use("write_file", path="new/b.py", content="x = 1\ny = Add(x)\n") == {"path": "new/b.py", "lines": 2}
    assert (await use("list_directory"))["entries"] == ["new/", "src/"]
    assert await use("read_file", path="new/b.py") == "1\tx = 1\n2\ty = Add(x)"
    assert (await use("search_in_files", pattern="add("))["matches"] == [
        {"path": "new/b.py", "line": 2, "text": "y = Add(x)"},
        {"path": "src/a.py", "line": 1, "text": "def add(a, b):"},
    ]
    assert len((await use("search_in_files", pattern="add(", glob=""))["matches"]) == 2
    globs = [{"glob": glob} for glob in ("b.py", "new/**/*.py", "./new/*", "b.{js,py}")]
    for narrower in {"pattern": "Add("}, {"path": "new/b.py"}, *globs:
        found = await use("search_in_files", **{"pattern": "add("} | narrower)
        assert [match["path"] for match in found["matches"]] == ["new/b.py"]


@pytest.mark.parametrize(
    "path",
    ["../out/secret", "src/../../out/secret", "{out}/secret", "file", "folder/secret", "folder/new", "dangling",
     "../root-twin/secret", "loop/../file"],
)  # fmt: skip
async def test_no_path_leaves_the_root(use, root, path):
    out = root.parent / "out"
    out.mkdir()
    (out / "secret").write_text("hidden")
    for name, target in {"file": out / "secret", "folder": out, "dangling": out / "new", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    path = path.format(out=out)
    for name, more in {
        "read_file": {},
        "list_directory": {},
        "write_file": {"content": "x"},
        "search_in_files": {"pattern": "hidden"},
    }.items():
        with pytest.raises(ToolError, match="outside the workspace"):
            await use(name, path=path, **more)
    with pytest.raises(ToolError, match="outside the workspace"):
        use.write.preview(path=path, content="x")
    assert (await use("search_in_files", pattern="hidden"))["matches"] == []
    assert {file.name: file.read_text() for file in out.iterdir()} == {"secret": "hidden"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_a_write_keeps_the_mode_newlines_and_bom(use, root, encoding, newline):
    file = root / "run.sh"
    file.write_bytes(f"\ufeffé{newline}b{newline}".encode(encoding))
    file.chmod(0o751)
    assert await use("read_file", path="run.sh") == "1\té\n2\tb"
    assert use.write.preview(path="run.sh", content="é\nc\n").endswith("@@\n é\n-b\n+c\n")
    await use("write_file", path="run.sh", content="é\nc\n")
    assert file.read_bytes() == f"\ufeffé{newline}c{newline}".encode(encoding)
    assert file.stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize(
    ("old", "content", "new"),
    [
        (b"a\r\nb\r\n", "c\nb", b"c\r\nb\r\n"),
        (b"a\r\nb", "c\nb\n", b"c\r\nb"),
        (b"a\r\nb", "a\nb\n", b"a\r\nb\r\n"),
        (b"a\nb", "a\nb\nc\n", b"a\nb\nc\n"),
        (b"a\nb\n", "c", b"c"),
        (b"a\nb\n", "", b""),
    ],
)
async def test_an_edit_elsewhere_leaves_the_end_of_the_file_alone(use, root, old, content, new):
    (root / "f").write_bytes(old)
    await use("write_file", path="f", content=content)
    assert (root / "f").read_bytes() == new


async def test_line_numbers_are_not_written_into_a_file(use, root):
    before = (root / "src/a.py").read_text()
    with pytest.raises(ToolError, match="line numbers"):
        await use("write_file", path="src/a.py", content=await use("read_file", path="src/a.py"))
    assert (root / "src/a.py").read_text() == before
    for table in "1\ta\n2\tb\n", "1\ta\n2\tc\n":
        await use("write_file", path="ids.tsv", content=table)
        assert (root / "ids.tsv").read_text() == table


@settings(derandomize=True, deadline=None)
@given(st.text("ab \r\n\x0c\u2028"))
def test_writing_back_what_was_read_changes_nothing(text):
    as_read = "".join(line + "\n" * bool(ending) for line, ending in split_lines(text))
    assert TextFile(text).rewritten(as_read).text == text


@pytest.mark.parametrize("data", ["café".encode("latin-1"), b"\x00\x01", "cafe".encode("utf-16-le")])
async def test_a_file_that_cannot_be_decoded_is_named_and_left_alone(use, root, data):
    (root / "odd").write_bytes(data)
    with pytest.raises(ToolError, match=r"read 'odd'.*UTF-8"):
        await use("read_file", path="odd")
    with pytest.raises(ToolError, match=r"write 'odd'.*UTF-8"):
        await use("write_file", path="odd", content="x")
    assert (await use("search_in_files", pattern="caf"))["unreadable"] == ["odd"]
    assert (root / "odd").read_bytes() == data


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("src", "", "it is a folder"),
        ("new/", "", "name of a folder"),
        ("src/a.py/b", "", "Not a directory"),
        ("pipe", "", "not a regular file"),
        ("locked", "", "read-only"),
        (".git/config", "", "Git"),
        ("a\0b", "", "null"),
        ("big", "x" * 1_000_001, "limit is 1,000,000"),
    ],
    ids=range(8),
)
async def test_a_refused_write_says_why(use, root, path, content, cause):
    os.mkfifo(root / "pipe")
    (root / "locked").touch(0o444)
    with pytest.raises(ToolError, match=cause) as caught:
        await use("write_file", path=path, content=content)
    assert str(root) not in str(caught.value)


async def test_a_failed_write_leaves_the_old_file(use, root, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ToolError, match="No space"):
        await use("write_file", path="src/a.py", content="")
    assert [file.read_text()[:7] for file in (root / "src").iterdir()] == ["def add"]


@pytest.mark.parametrize("path", ["src/a.py", "new.py"])
def test_the_preview_is_a_patch_that_makes_the_write(use, root, path):
    content = "def add(a, b):\n    return b + a"
    subprocess.run(["git", "apply"], input=use.write.preview(path=path, content=content).encode(), cwd=root, check=True)
    assert (root / path).read_text() == content


def test_a_preview_of_very_many_changes_replaces_the_whole_file(use, root):
    (root / "f").write_text("".join(f"{n}\n" for n in range(10_000)))
    content = "".join(f"{n if n % 2 else -n}\n" for n in range(10_000))
    patch = use.write.preview(path="f", content=content)
    assert "\n " not in patch
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=root, check=True)
    assert (root / "f").read_text() == content


async def test_an_interrupted_write_is_settled_only_if_the_file_holds_its_text(use):
    with pytest.raises(OutcomeUnknownError):
        use.write.reconcile(path="b", content="x")
    assert await use("write_file", path="b", content="x") == use.write.reconcile(path="b", content="x")


async def test_long_results_say_that_they_were_cut(use, root):
    (root / "long").write_text(("x" * 1000 + "\n") * 250)
    first = await use("read_file", path="long")
    assert first.endswith("[The file has 250 lines. Read on with start_line=90.]")
    assert (await use("read_file", path="long", start_line=90)).startswith("90\tx")
    found = await use("search_in_files", pattern="xx")
    assert (len(found["matches"]), found["truncated"]) == (200, True)
    os.truncate(root / "long", 10_000_001)
    with pytest.raises(ToolError, match="limit is 10,000,000"):
        await use("read_file", path="long")


async def test_search_leaves_out_hidden_files_and_packages(use, root):
    for name in ".env", ".git/config", "node_modules/x.js", "env/pyvenv.cfg", "kept":
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("needle")
    found = await use("search_in_files", pattern="needle")
    assert json.dumps(found["matches"]) == '[{"path": "kept", "line": 1, "text": "needle"}]'
