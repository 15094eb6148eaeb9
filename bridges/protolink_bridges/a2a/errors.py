"""A2A's errors, and how each binding spells them."""

from enum import Enum
from typing import Any

from protolink_bus.errors import ProtolinkError

DOMAIN = "a2a-protocol.org"


class Reason(Enum):
    """Its JSON-RPC code, HTTP status and gRPC status."""

    TASK_NOT_FOUND = -32001, 404, "NOT_FOUND"
    TASK_NOT_CANCELABLE = -32002, 400, "FAILED_PRECONDITION"
    UNSUPPORTED_OPERATION = -32004, 400, "FAILED_PRECONDITION"
    CONTENT_TYPE_NOT_SUPPORTED = -32005, 400, "INVALID_ARGUMENT"
    VERSION_NOT_SUPPORTED = -32009, 400, "FAILED_PRECONDITION"
    PARSE_ERROR = -32700, 400, "INVALID_ARGUMENT"
    INVALID_REQUEST = -32600, 400, "INVALID_ARGUMENT"
    METHOD_NOT_FOUND = -32601, 404, "UNIMPLEMENTED"
    INVALID_PARAMS = -32602, 400, "INVALID_ARGUMENT"
    INTERNAL_ERROR = -32603, 500, "INTERNAL"
    # A2A gives these no JSON-RPC code, so they share the generic one and keep their HTTP status.
    UNAUTHENTICATED = -32000, 401, "UNAUTHENTICATED"
    PERMISSION_DENIED = -32000, 403, "PERMISSION_DENIED"
    AGENT_NOT_FOUND = -32000, 404, "NOT_FOUND"
    TOO_LARGE = -32000, 413, "RESOURCE_EXHAUSTED"
    LIMIT_EXCEEDED = -32000, 429, "RESOURCE_EXHAUSTED"
    UNAVAILABLE = -32000, 503, "UNAVAILABLE"

    def __init__(self, rpc: int, http: int, grpc: str) -> None:
        self.rpc, self.http, self.grpc = rpc, http, grpc


class A2AError(ProtolinkError):
    """A request was refused. Its message is fit for the caller to read."""

    code = "a2a"

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def for_rpc(self) -> dict[str, Any]:
        return {"code": self.reason.rpc, "message": str(self), "data": self._details()}

    def for_rest(self) -> dict[str, Any]:
        return {"code": self.reason.http, "status": self.reason.grpc, "message": str(self), "details": self._details()}

    def _details(self) -> list[dict[str, Any]]:
        return [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": self.reason.name, "domain": DOMAIN}]
