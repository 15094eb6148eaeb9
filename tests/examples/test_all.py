"""Each example is explained, and says in a line what is wrong with its surroundings."""

import asyncio
import socket
from pathlib import Path

import pytest
from aiohttp import web

from tests import web_server
from tests.cli.shell import Shell

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_each_has_a_readme_that_the_index_links():
    folders = {path.parent for pattern in ("*/*.py", "*/*.js") for path in EXAMPLES.glob(pattern)}
    index = (EXAMPLES / "README.md").read_text()
    assert folders
    assert not [each for each in folders if not (each / "README.md").exists() or f"({each.name}/README" not in index]


@pytest.mark.parametrize(
    "example, variable",
    [
        ("joining/colleagues", "CODE_WORKSPACE"),
        ("bring_your_own/pydantic_ai_agent", "OPENAI_API_KEY"),
        ("bring_your_own/openai_agents_agent", "OPENAI_API_KEY"),
        ("bring_your_own/langgraph_agent", "OPENAI_API_KEY"),
    ],
)
def test_a_missing_variable_is_named(example, variable, tmp_path):
    shell = Shell(tmp_path, [EXAMPLES / f"{example}.py"], **{variable: ""})
    assert shell(status=1).stderr.startswith(f"Set {variable}")


@pytest.mark.parametrize(
    "example",
    [
        "review_committee/committee",
        "writer_checker/writing",
        "support_router/support",
        "vacation/vacation",
        "usage_totals/usage",
    ],
)
async def test_a_model_that_fails_is_reported(example, tmp_path):
    async def refuse(request):
        return web.json_response({"error": "model 'absent' not found"}, status=404)

    async with web_server.serve(refuse) as server:
        shell = Shell(tmp_path, [EXAMPLES / f"{example}.py"], LLM_PROVIDER="ollama:absent", OLLAMA_HOST=server.url)
        assert "model 'absent' not found" in (await asyncio.to_thread(shell, status=1)).stderr


@pytest.mark.parametrize("example, argument", [("support_desk/app", 0), ("usage_totals/usage", "totals.json")])
def test_a_server_that_is_down_is_reported(example, argument, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        shell = Shell(tmp_path, [EXAMPLES / f"{example}.py"], NATS_URL=f"nats://{address}")
        assert address in shell(argument, status=1).stderr
