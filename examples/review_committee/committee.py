"""A researcher, two inspectors who work at once, and a summarizer. None of them knows of the others."""

import asyncio
import json
import os
import sys

from protolink_bus import Agent, MockLLM, ProtolinkError
from protolink_bus.flows import Parallel, Pipeline

REQUEST = "Review this: def find(db,name): return db.execute(f\"select * from users where name='{name}'\")"


def member(name, description, offline):
    return Agent(name, description, llm=os.environ.get("LLM_PROVIDER") or MockLLM([offline]), delegates=[])


def sum_up(messages):
    """The committee's output is a JSON object, with each inspector's findings under its name."""
    findings = json.loads(messages[-1].content.partition("\n")[2])
    return "\n".join(f"{name}: {finding}" for name, finding in findings.items())


researcher = member("researcher", "Explains what a piece of code does.", "It builds a query from a caller's text.")
security = member("security", "Finds security flaws in code.", "The query is open to SQL injection.")
formatting = member("format", "Finds faults of style and layout in code.", "A space is missing after a comma.")
summarizer = member("summarizer", "Turns reviewers' findings into one short report.", sum_up)

review = Pipeline(
    [researcher, Parallel([security, formatting]), summarizer], name="review", description="Reviews a piece of code."
)

if __name__ == "__main__":
    try:
        print(asyncio.run(review.execute(" ".join(sys.argv[1:]) or REQUEST)).raise_for_state().result)
    except ProtolinkError as error:
        sys.exit(str(error))
