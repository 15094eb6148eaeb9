"""Which of its agent's tools a model is offered in one call."""

from msgspec.structs import replace

from protolink_bus.agent import RESERVED
from protolink_bus.llm import Reply, Request
from protolink_bus.run.run import Run

DELEGATING = ("agent.delegate",)


def permitted(run: Run, request: Request) -> Request:
    """Without the tools that the context denies. Should the model call one all the same, that call is denied."""
    if not run.context.limits:
        return request

    def is_denied(name: str) -> bool:
        capabilities = DELEGATING if name in RESERVED else run._capabilities_of(name)
        return capabilities is not None and run._is_denied(capabilities)

    return replace(request, tools=tuple(each for each in request.tools if not is_denied(each.name)))


def refuse_withdrawn(reply: Reply, whole: Request, sent: Request) -> Reply:
    """No policy knows that `before_model` took a tool away, so a call of it must end here."""
    withdrawn = {each.name for each in whole.tools} - {each.name for each in sent.tools}
    for call in reply.message.tool_calls:
        if call.name in withdrawn:
            problem = f"There is no tool {call.name!r}, so none of your calls ran. Use only the tools that you have."
            return replace(reply, message=replace(reply.message, tool_calls=(), native=None), problem=problem)
    return reply
