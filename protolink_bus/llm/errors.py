"""Failed model calls that the runtime can do something about."""

from protolink_bus.errors import ModelError


class ContextOverflowError(ModelError):
    """The conversation does not fit the model's context window. A shorter one may."""

    code = "context_overflow"


class ToolsUnsupportedError(ModelError):
    """The model or its server takes no native tools."""


class SchemaUnsupportedError(ModelError):
    """The server will not constrain its output to this schema."""


class UnparsedCallError(ModelError):
    """The server could not read the tool call that its model wrote."""
