"""gRPC, on a port of its own. A request's `tenant` names the agent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc
import msgspec
from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from protolink_bridges.a2a.errors import DOMAIN, A2AError, Reason
from protolink_bridges.inbound.auth import KEY_HEADER
from protolink_bridges.inbound.service import Service
from protolink_bus.addresses import with_port
from protolink_bus.errors import UsageError

DEFINITION = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"]


@asynccontextmanager
async def serve(
    service: Service, host: str, port: int, tls: tuple[str, str] | None, grace: float
) -> AsyncIterator[int]:
    """Gives the port that it listens on."""
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", service.max_body), ("grpc.so_reuseport", 0)])
    methods = {each.name: _handler(service, each) for each in DEFINITION.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(DEFINITION.full_name, methods)])
    try:
        if tls:
            certificate, key = (Path(each).read_bytes() for each in tls)
            port = server.add_secure_port(with_port(host, port), grpc.ssl_server_credentials([(key, certificate)]))
        else:
            port = server.add_insecure_port(with_port(host, port))
    except RuntimeError:
        raise UsageError(f"The bridge cannot listen for gRPC on {with_port(host, port)}. Is the port taken?") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace)


def _handler(service: Service, method: MethodDescriptor) -> Any:
    request_class: Any = message_factory.GetMessageClass(method.input_type)
    response_class = message_factory.GetMessageClass(method.output_type)

    def write(value: Any) -> Any:
        return json_format.ParseDict(msgspec.to_builtins(value), response_class(), ignore_unknown_fields=True)

    async def read(data: bytes, context: Any) -> tuple[Any, ...]:
        sent = dict(context.invocation_metadata())
        peer = context.peer().rpartition(":")[0]
        caller = await service.identify(sent.get("authorization"), sent.get(KEY_HEADER.lower()), peer)
        service.is_legacy(sent.get("a2a-version") or "1.0")  # the service's name says as much
        try:
            request = request_class.FromString(data)
            return method.name, json_format.MessageToDict(request), request.tenant, caller
        except DecodeError:
            raise A2AError(Reason.PARSE_ERROR, f"The request is not a {request_class.__name__}.") from None
        except (json_format.Error, ValueError) as error:
            raise A2AError(Reason.INVALID_PARAMS, f"The request has no JSON form: {error}") from None

    async def unary(request: Any, context: Any) -> Any:
        try:
            return write(await service.perform(*await read(request, context)))
        except Exception as error:
            await _abort(context, service.refusal(error))

    async def streaming(request: Any, context: Any) -> None:
        try:
            async with service.stream(*await read(request, context)) as updates:
                async for update in updates:
                    await context.write(write(update))
        except Exception as error:
            if not context.done():
                await _abort(context, service.refusal(error))

    codecs = None, response_class.SerializeToString  # gRPC would report a request that it cannot read as our failure
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming, *codecs)
    return grpc.unary_unary_rpc_method_handler(unary, *codecs)


async def _abort(context: Any, error: A2AError) -> None:
    code = grpc.StatusCode[error.reason.grpc]
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason.name, domain=DOMAIN))
    await context.abort(code, str(error), (("grpc-status-details-bin", status.SerializeToString()),))
