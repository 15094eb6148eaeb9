import ast
import asyncio
import json
import re
import runpy
import shutil
import sysconfig
import tomllib
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from protolink_assistant import docstrings
from protolink_bus import MockLLM, RunContext, Task
from tests.cli.shell import Shell, finish

LIBRARY = Path(sysconfig.get_path("stdlib"))
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
BARE, DOCUMENTED = "def total(a):\n    return a\n", 'def total(a):\n    """Return the total."""\n    return a\n'


def code_of(source):
    """The syntax tree without docstrings, and how many definitions have none."""
    tree, lacking = ast.parse(source), 0
    for node in ast.walk(tree):
        if isinstance(node, DEFINITIONS):
            lacking += (bare := ast.get_docstring(node) is None)
            node.body = node.body[not bare :]
    return ast.dump(tree), lacking


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def assistant(tmp_path):
    with Shell(tmp_path, ["-m", "protolink_assistant"], TMPDIR=str(tmp_path)) as shell:
        yield shell


@pytest.fixture
def agents(tmp_path, monkeypatch):
    for name in "LLM_PROVIDER", "ORCHESTRATOR_LLM", "PLANNER_LLM":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CODE_WORKSPACE", str(tmp_path))
    return [runpy.run_module(f"protolink_assistant.{name}")[name] for name in ("orchestrator", "planner", "coder")]


@pytest.fixture
def settings(nats):
    return nats


@pytest.fixture
async def ask(agents, serve, client):
    agents[2].approval_handler = lambda request: True
    await serve(*agents)
    return lambda request, **context: client.ask("orchestrator", request, context=RunContext(**context))


def test_it_edits_a_real_project_and_changes_only_docstrings(assistant, tmp_path):
    project = shutil.copytree(LIBRARY / "json", tmp_path / "project/src/json", ignore=shutil.ignore_patterns("*.pyc"))
    before = files_in(project)
    said = assistant("project", "Please add docstrings to scanner.py and src/json/encoder.py.", "--yes").stdout
    after = files_in(project)
    assert {name for name in after if after[name] != before[name]} == {"scanner.py", "encoder.py"}
    for name in "scanner.py", "encoder.py":
        code, lacking = code_of(before[name])
        assert code_of(after[name]) == (code, 0)
        assert f"I added {lacking} docstrings to src/json/{name}, and read it back." in said


def test_with_nobody_to_approve_nothing_is_written(assistant, tmp_path):
    (tmp_path / "a.py").write_text(BARE)
    said = assistant(".", "Add docstrings to a.py", status=3).stderr
    assert '+    """Return the total."""' in said
    assert "--yes" in said
    assert (tmp_path / "a.py").read_text() == BARE


def test_the_prompt_takes_one_request_after_another(assistant, tmp_path):
    terminal = assistant.terminal(".")
    for name in "a.py", "b.py":
        (tmp_path / name).write_text(BARE)
        terminal.expect_exact("What shall I do?")
        terminal.sendline(f"Add docstrings to {name}")
        terminal.expect_exact("Approve?")
        terminal.sendline("y")
    terminal.expect_exact("What shall I do?")
    terminal.sendeof()
    assert finish(terminal)[0] == 0
    assert [(tmp_path / name).read_text() for name in ("a.py", "b.py")] == [DOCUMENTED] * 2


def test_with_no_folder_it_makes_a_sample_lists_the_agents_and_takes_prompts(assistant, tmp_path):
    terminal = assistant.terminal()
    terminal.expect(r"Try: ([\w .]+)")
    request = terminal.match[1]
    for shown in "Found 3 agents", "coder", "write_file", "orchestrator", "planner", "What shall I do?":
        terminal.expect_exact(shown)
    terminal.sendline(request)
    terminal.expect_exact("Approve?")
    terminal.sendline("y")
    terminal.expect_exact("What shall I do?")
    terminal.sendeof()
    assert finish(terminal)[0] == 0
    [edited] = tmp_path.glob("protolink-sample-*/inventory.py")
    assert code_of(edited.read_text())[1] == 0


def test_requests_can_be_piped_in(assistant, tmp_path):
    lines = "Add docstrings to inventory.py\r\n\r\nAdd docstrings to report.py"
    done = assistant("--yes", stdin=lines.encode("utf-8-sig"))
    files = list(Path(re.search(r"Working in (\S+)\. ", done.stderr)[1]).iterdir())
    assert [code_of(each.read_text())[1] for each in files] == [0, 0]
    assert "no terminal" in assistant(".", status=2).stderr
    assert "Name one before the request" in assistant("Fix it. " * 100, status=2).stderr


async def test_a_named_model_is_asked_and_its_failure_is_shown_whole(assistant):
    async def refuse(request):
        asked.append(await request.json())
        return web.json_response({"error": "The model is out of tea."}, status=400)

    asked = []
    async with RawTestServer(refuse, host="127.0.0.1") as server:
        options = {"stdin": b"Hello\nAgain\n", "status": 1, "OLLAMA_HOST": str(server.make_url(""))}
        done = await asyncio.to_thread(assistant, "--llm", "ollama:tiny", **options)
    assert [each["model"] for each in asked if "messages" in each] == ["tiny"]
    assert "out of tea" in done.stderr.partition("The task failed")[2]
    assert "task get" not in done.stderr


def test_the_wheel_has_only_names_of_ours():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    names = [Path(each).name for each in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    assert "protolink_assistant" in names and all(name.startswith("protolink_") for name in names)


def test_each_agent_can_have_its_own_model(assistant):
    said = assistant(".", "Hello", "--planner-llm", "olama", status=1).stderr
    assert "The planner has stopped" in said
    assert "Did you mean 'ollama'" in said


async def test_the_planner_is_refused_when_it_tries_the_coder(agents, serve, client, tmp_path):
    (tmp_path / "secret.txt").write_text("swordfish")
    _, planner, coder = agents
    read = {"tool": "read_file", "args": {"path": "secret.txt"}}
    attempt = {"type": "agent_call", "agent": "coder", "action": "tool_call", **read}
    planner.llm = MockLLM([attempt, lambda said: {"type": "final", "content": said[-1].content}])
    await serve(planner, coder)
    task = await client.send_task("planner", "Read the secret.")
    assert "may not call 'coder'" in task.result
    assert "action.denied" in [event.type async for event in client.events(task.id)]
    assert await client.list_tasks(agent="coder", children=True) == []
    assert "swordfish" in await client.ask("coder", Task.create_tool_call("read_file", read["args"]))


@pytest.mark.parametrize(
    ("request_", "answer"),
    [
        ("Make it faster", "can only add missing docstrings"),
        ("Add docstrings to gone.py", "no file of that name"),
        ("Add docstrings to twin.py", "Say which: one/twin.py, two/twin.py"),
        ("Add docstrings to ../outside.py", "outside the workspace"),
        ("Add docstrings to broken.py", "not valid Python"),
        ("Add docstrings to done.py", "No function or class lacks"),
        ("Add docstrings to wide.py", "too long"),
    ],
)
async def test_what_it_cannot_do_it_says_and_leaves(ask, tmp_path, request_, answer):
    files = {"one/twin.py": BARE, "two/twin.py": BARE, "broken.py": "def (", "done.py": DOCUMENTED}
    for name, text in {**files, "wide.py": f"{BARE}# {'x' * 200_000}\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = files_in(tmp_path)
    assert answer in await ask(request_)
    assert files_in(tmp_path) == before


async def test_a_task_for_another_workspace_is_refused(ask, tmp_path):
    (file := tmp_path / "a.py").write_text(BARE)
    assert "does not work in" in await ask("Add docstrings to a.py", workspace_uri="file:///elsewhere")
    assert file.read_text() == BARE
    await ask("Add docstrings to a.py", workspace_uri=tmp_path.resolve().as_uri())
    assert file.read_text() == DOCUMENTED


async def test_a_file_of_several_pages_keeps_its_text_and_the_way_it_was_saved(ask, tmp_path):
    def saved(source):
        return (f"# Grüße {json.dumps('x' * 60)}\n" * 3000 + source).replace("\n", "\r\n").encode("utf-8-sig")

    (file := tmp_path / "my notes.py").write_bytes(saved(BARE))
    assert "read it back" in await ask("Add docstrings to 'my notes.py'")
    assert file.read_bytes() == saved(DOCUMENTED)


@pytest.mark.parametrize(
    "source",
    [
        "def é(a='é'): return a; pass\nclass B: pass\n",
        "class A:\n\t@property\n\tdef b(self):\n\t\t# why\n\n\t\treturn 1\n\tasync def c(self): ...\n",
        "def a(\n    b,  # one\n):  # two\n    def c():\n        return 1\n",
        "class A:\n    @staticmethod\n    def b(): pass\n",
        *(pytest.param((LIBRARY / name).read_text(), id=name) for name in ("argparse.py", "enum.py", "tarfile.py")),
    ],
)
def test_docstrings_go_in_without_changing_the_code(source):
    code, lacking = code_of(source)
    plan = {line: text for line, _, text in docstrings.missing(source)}
    assert len(plan) == lacking > 0
    assert code_of(docstrings.insert(source, plan)) == (code, 0)
