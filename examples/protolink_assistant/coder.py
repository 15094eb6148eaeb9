"""The coder has no model, and four tools that cannot leave the workspace. Each write needs a person's approval."""

import os
from typing import Any

from protolink_bus import Agent, CapabilityPolicy, RunAction, RunContext
from protolink_bus.errors import DeniedError, UsageError
from protolink_bus.tools import Workspace

if not (folder := os.environ.get("CODE_WORKSPACE")):
    raise UsageError("Set CODE_WORKSPACE to the folder that the coder may work in.")

workspace = Workspace(folder)


class ThisWorkspaceOnly(CapabilityPolicy):
    """A task that was meant for another folder must not be carried out in this one."""

    def evaluate(self, action: RunAction, context: RunContext) -> Any:
        if context.workspace_uri not in (None, workspace.root.as_uri()):
            raise DeniedError(f"This coder does not work in {context.workspace_uri}.")
        return super().evaluate(action, context)


coder = Agent(
    "coder",
    "Lists, searches, reads and writes the files of the workspace.",
    tools=[workspace],
    policy=ThisWorkspaceOnly({"files.read": "allow", "files.write": "require_approval"}, default_effect="deny"),
)
