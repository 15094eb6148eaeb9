"""What the pages' fragments take for granted, and the few blocks that are only compiled."""

CLIENT = """
from protolink_bus import *
client = await stack.enter_async_context(AgentClient())
async def serve(*agents):
    await stack.enter_async_context(Worker(*agents))
"""

PRELUDES = {
    "a2a-remote.md": "import os; os.environ['WEATHER_TOKEN'] = 'token'",
    "a2a.md": "from protolink_bus import *; planner, secret = Agent('planner', llm='mock'), 's' * 32",
    "blueprints.md": """
example = (root / "docs/blueprints.md").read_text().split("```json")[1].split("```")[0]
open("help_desk.studio.json", "w").write(example)
""",
    "conversations.md": CLIENT + "await serve(Agent('shop', llm='mock')); ann = RunContext(session_id='ann')",
    "doors.md": CLIENT + "await serve(Agent('triage', llm='mock'))",
    "flows.md": CLIENT
    + """
from protolink_bus.flows import *
await serve(*(Agent(name, llm="mock") for name in ("researcher", "security", "style", "summarizer")))
routes = {"long": "writer", "short": "editor"}
""",
    "knowledge.md": "import os, types; os.mkdir('docs'); model = types.SimpleNamespace(encode=lambda texts: [])",
    "models.md": """
from pydantic import BaseModel
from protolink_bus import *
class run:
    async def infer(prompt, output):
        return output(score=1, summary=prompt)
""",
    "storage.md": CLIENT + "await serve(Agent('chat', llm='mock')); agent = Agent('agent')",
    "studio.md": """
import shutil
shutil.copy(root / "studio/protolink_studio/blueprint/starter.json", "mesh.studio.json")
""",
    "telemetry.md": CLIENT
    + """
from protolink_bus.telemetry import RunStore
agent = Agent("agent", llm=MockLLM([lambda _: 1 / 0]))
async with Worker(agent, sinks=[RunStore("runs.db")]):
    await client.send_task("agent", "An invoice.")
""",
    "tenants.md": CLIENT,
    "tools.md": "import os; os.mkdir('project'); token = 'token'",
    "triggers.md": CLIENT + "review, greeter, medic, reporter = map(Agent, ('review', 'greeter', 'medic', 'reporter'))",
}

COMPILED_ONLY = {
    ("a2a-websocket.md", "ws_connect"): "tests/bridge/test_docs.py runs it against a bridge",
    ("doors.md", "mcp.Client("): "tests/bridge/test_docs.py runs it against a bridge",
    ("doors.md", "OpenAI("): "the same",
    ("events.md", 'client.consume("billing"'): "it never ends",
    ("telemetry.md", "await feed("): "it never ends, and needs a collector",
}
"""By page, and some words of the block."""
