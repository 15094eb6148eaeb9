"""One JSON-RPC request and its responses, over HTTP or WebSocket, in 1.0 or 0.3."""

from typing import Any

import msgspec

from protolink_bridges.a2a import legacy, protojson
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.operations import METHODS, STREAMING


class Exchange:
    id: str | int | float | None = None
    method: str
    params: Any
    legacy = False
    is_legacy_stream = False
    """Whether it names a streaming method of 0.3, be that served or not."""

    def read(self, data: bytes) -> None:
        frame = protojson.decode(data)
        if not isinstance(frame, dict):
            raise A2AError(Reason.INVALID_REQUEST, "A request is one JSON object.")
        if type(frame.get("id")) in (str, int, float):
            self.id = frame["id"]
        if self.id is None or frame.get("jsonrpc") != "2.0" or not isinstance(frame.get("method"), str):
            raise A2AError(Reason.INVALID_REQUEST, 'A request needs "jsonrpc": "2.0", an id and a method.')
        self.method, self.params = frame["method"], {} if frame.get("params") is None else frame["params"]
        self.is_legacy_stream = legacy.METHODS.get(self.method) in STREAMING

    def upgrade(self) -> None:
        """Take the request for one of 0.3."""
        if self.method in METHODS:
            raise A2AError(Reason.VERSION_NOT_SUPPORTED, f"{self.method} belongs to A2A 1.0. Send A2A-Version: 1.0.")
        if self.method in legacy.METHODS:
            self.legacy, self.method = True, legacy.METHODS[self.method]
            self.params = legacy.upgrade_params(self.method, self.params)

    def result(self, value: Any) -> bytes:
        if self.legacy:
            value = legacy.downgrade_result(self.method, msgspec.to_builtins(value))
        return self.frame(result=value)

    def error(self, error: A2AError) -> bytes:
        return self.frame(error=error.for_rpc())

    def frame(self, **fields: Any) -> bytes:
        return protojson.encode({"jsonrpc": "2.0", "id": self.id, **fields})
