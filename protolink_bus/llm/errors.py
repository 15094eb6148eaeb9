"""Failed model calls that the runtime can do something about."""

from protolink_bus.errors import ModelError


class ContextOverflowError(ModelError):
    """The conversation does not fit the model's context window. A shorter one may."""

    code = "context_overflow"


class RefusalError(ModelError):
    """The model, or a filter before it, would not answer."""


class HeldBackError(ModelError):
    """The model was not called: another call has met its rate limit, and a backup can be asked meanwhile."""

    code = "held_back"


class ToolsUnsupportedError(ModelError):
    """The model or its server takes no native tools."""


class SchemaUnsupportedError(ModelError):
    """The server will not constrain its output to this schema."""


class UnparsedCallError(ModelError):
    """The server could not read the tool call that its model wrote."""


def may_be_about_content(error: ModelError) -> bool:
    """Whether another request might be served. Some servers say 500 of a picture that they cannot fetch."""
    if error.retryable:
        return error.status == 500
    return error.status not in (401, 402, 429) and not isinstance(error, RefusalError)
