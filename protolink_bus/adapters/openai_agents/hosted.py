"""A hosted MCP server, which the provider calls. Only its requests for approval reach the task."""

from dataclasses import replace

from agents import (
    HostedMCPTool,
    MCPToolApprovalFunctionResult,
    MCPToolApprovalRequest,
)

from protolink_bus.adapters import Options
from protolink_bus.adapters.openai_agents import callbacks
from protolink_bus.adapters.openai_agents.arguments import Args
from protolink_bus.adapters.openai_agents.messages import parse_arguments
from protolink_bus.errors import DeniedError
from protolink_bus.run.run import current_run


class _Approver:
    """Puts a hosted MCP server's requests for approval before the policy and the inbox."""

    def __init__(self, tool: HostedMCPTool, options: Options) -> None:
        self._own, self._options = tool.on_approval_request, options

    async def __call__(self, request: MCPToolApprovalRequest) -> MCPToolApprovalFunctionResult:
        data = request.data
        if self._own:
            verdict = await callbacks.step(f"on_approval_request {data.name}", request.ctx_wrapper, self._own, request)
            if not verdict["approve"]:
                return {"approve": False, "reason": verdict.get("reason", "")}
        tool = self._options.tool(data.server_label, _leave, needs_approval=self._own is None)
        try:
            await current_run().call_tool(
                f"{data.server_label}.{data.name}", parse_arguments(data.arguments) or {"input": data.arguments}, tool
            )
        except DeniedError as error:
            return {"approve": False, "reason": str(error)}
        return {"approve": True}


async def _leave(_: Args) -> str:
    return "The provider may make this call."


def with_approver(tool: HostedMCPTool, options: Options) -> HostedMCPTool:
    if isinstance(tool.on_approval_request, _Approver):
        return tool
    return replace(tool, on_approval_request=_Approver(tool, options))
