"""The planner has a model, but no tools and no delegates, so it cannot reach a file."""

from protolink_assistant import scripted
from protolink_assistant.models import model_for
from protolink_bus import Agent

planner = Agent(
    "planner",
    "Plans an edit. Give it the request and the code, as it cannot read files.",
    llm=model_for("planner", offline=scripted.plan),
    system_prompt="Answer with the smallest exact edits that meet the request: the lines, and their new text.",
    delegates=[],
)
