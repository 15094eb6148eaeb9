"""Failed model calls that the runtime can do something about."""

from protolink_bus.errors import ModelError


class ContextOverflowError(ModelError):
    """The conversation is too long for the model's context window."""

    code = "context_overflow"


class RefusalError(ModelError):
    """The model, or a content filter in front of it, refused to answer."""


class HeldBackError(ModelError):
    """The model was skipped because another call hit its rate limit. A backup model can be asked meanwhile."""

    code = "held_back"


class ToolsUnsupportedError(ModelError):
    """The model or its server does not support native tool calling."""


class SchemaUnsupportedError(ModelError):
    """The server refuses to constrain its output to this schema."""


class UnparsedCallError(ModelError):
    """The server could not parse the tool call that its model wrote."""


def may_be_about_content(error: ModelError) -> bool:
    """Whether another request might be served. Some servers say 500 of a picture that they cannot fetch."""
    if error.retryable:
        return error.status == 500
    return error.status not in (401, 402, 429) and not isinstance(error, RefusalError)
