"""Four agents that join a running code assistant. Their cards are all that it needs to use them."""

import os
import subprocess
import sys

from protolink_bus import Agent, CapabilityPolicy, MockLLM
from protolink_bus.errors import ToolError

if not (WORKSPACE := os.environ.get("CODE_WORKSPACE")):
    sys.exit("Set CODE_WORKSPACE to the folder that the code assistant works in.")


def writer(name, description, prompt):
    offline = MockLLM([f"The scripted {name} cannot read code. Set LLM_PROVIDER to give it a model."])
    return Agent(name, description, llm=os.environ.get("LLM_PROVIDER") or offline, system_prompt=prompt, delegates=[])


reviewer = writer("reviewer", "Reviews a diff that is put in its prompt.", "List the faults, the gravest first.")
documentation = writer("documentation", "Writes the docs for code that is put in its prompt.", "Answer in Markdown.")

# Tests and a commit's hooks are the workspace's own code, so a person approves both.
policy = CapabilityPolicy({"code.run": "require_approval", "git.write": "require_approval"})
test_runner = Agent("test-runner", "Runs the workspace's tests.", policy=policy)
git = Agent("git", "Shows and commits the workspace's changes.", policy=policy)


def run(*command):
    done = subprocess.run(
        command, cwd=WORKSPACE, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=600
    )
    return done.returncode == 0, done.stdout + done.stderr


def run_git(*arguments):
    worked, output = run("git", *arguments)
    if not worked:
        raise ToolError(output)
    return output


@test_runner.tool(capabilities=["code.run"])
def run_tests() -> dict[str, bool | str]:
    """Run pytest, and give the end of its output."""
    passed, output = run(sys.executable, "-m", "pytest", "-q")
    return {"passed": passed, "output": output[-4000:]}


@git.tool(idempotent=True)
def diff() -> str:
    """The changes to tracked files since the last commit."""
    return run_git("diff", "--no-ext-diff", "--no-textconv", "HEAD", "--", ".")


@git.tool(capabilities=["git.write"], preview=diff)
def commit(message: str) -> str:
    """Commit the changes to tracked files."""
    return run_git("commit", f"--message={message}", "--", ".")
