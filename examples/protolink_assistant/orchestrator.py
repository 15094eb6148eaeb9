"""The orchestrator has a model and no tools: it gets everything done by the agents that are up."""

from protolink_assistant import scripted
from protolink_assistant.models import model_for
from protolink_bus import Agent

PROMPT = """\
You change code in a workspace that only the coder can reach. For each request:
1. Explore with the coder's list_directory and search_in_files.
2. Read each file that matters with read_file.
3. Ask the planner for a plan. It cannot read files, so put the request and the code in your prompt.
4. Write the whole new text of each file with write_file, without line numbers. A person approves each write.
   If one is denied, do not try it again unchanged. Never write a file that you have not seen whole.
5. Read the file back to check it.
6. Answer with a short report of what changed.
A question about the code needs only steps 1, 2 and 6. If other agents are listed, use them where they help."""

orchestrator = Agent(
    "orchestrator",
    "Carries out requests to read and change code.",
    llm=model_for("orchestrator", offline=scripted.orchestrate),
    system_prompt=PROMPT,
    max_iterations=60,
    role="orchestrator",
)
