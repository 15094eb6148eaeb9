"""The coder has no model, and four tools that cannot leave the workspace. Each write needs a person's approval."""

import os

from protolink_bus import Agent, CapabilityPolicy
from protolink_bus.errors import UsageError
from protolink_bus.tools import Workspace

if not (folder := os.environ.get("CODE_WORKSPACE")):
    raise UsageError("Set CODE_WORKSPACE to the folder that the coder may work in.")

coder = Agent(
    "coder",
    "Lists, searches, reads and writes the files of the workspace.",
    tools=[Workspace(folder)],
    policy=CapabilityPolicy({"files.read": "allow", "files.write": "require_approval"}, default_effect="deny"),
)
