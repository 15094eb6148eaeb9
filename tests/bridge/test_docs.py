"""The examples in the docs, run as they are printed."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

from protolink_bus import Agent, MockLLM

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_curl_and_websocket_examples_work(shell, bridge_process):
    assert "Serving showcase" in shell.start("serve", ROOT / "examples/a2a_agent/agent.py").stdout.readline()
    place = bridge_process().url.removeprefix("http://")

    def run(program, code):
        command = [program, "-c", code.replace("127.0.0.1:8000", place)]
        return subprocess.run(
            command, env=shell.env | {"no_proxy": "*"}, capture_output=True, text=True, check=True
        ).stdout

    card, sent, streamed = (run("sh", each) for each in blocks("a2a.md", "bash"))
    assert json.loads(card)["name"] == "showcase"
    assert json.loads(sent)["task"]["artifacts"][0]["parts"] == [{"text": "Hello"}]
    assert '"parts":[{"data":42}]' in streamed and "TASK_STATE_COMPLETED" in streamed

    *_, artifact, end = run(sys.executable, *blocks("a2a-websocket.md", "python")).splitlines()
    assert "{'text': 'Hello'}" in artifact and "TASK_STATE_COMPLETED" in end


async def test_the_examples_of_the_doors_work(serve, shell, bridge_process):
    await serve(Agent("triage", llm=MockLLM(["How can I help?"])))
    place = (await asyncio.to_thread(bridge_process, "--mcp", "--openai")).url.removeprefix("http://")
    for code in blocks("doors.md", "python")[1:]:
        command = [sys.executable, "-c", code.replace("127.0.0.1:8000", place)]
        output = await asyncio.to_thread(subprocess.check_output, command, env=shell.env | {"no_proxy": "*"}, text=True)
        assert output.strip() == "How can I help?"
