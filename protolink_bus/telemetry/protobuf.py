"""Spans as the bodies of OTLP requests. Importing this is slow."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2 as pb

from protolink_bus.telemetry.spans import Span

REQUEST_BYTES = 2**19
"""A request is closed once it is past this. A proxy such as nginx takes only 1 MiB by default."""

_KINDS = {"internal": pb.Span.SPAN_KIND_INTERNAL, "client": pb.Span.SPAN_KIND_CLIENT}


def requests(spans: Iterable[Span], resource: Mapping[str, str]) -> Iterator[bytes]:
    batch: list[pb.Span] = []
    size = 0
    for span in map(_span, spans):
        batch.append(span)
        if (size := size + span.ByteSize()) > REQUEST_BYTES:
            yield _request(batch, resource)
            batch, size = [], 0
    if batch:
        yield _request(batch, resource)


def _request(spans: list[pb.Span], resource: Mapping[str, str]) -> bytes:
    scoped = pb.ScopeSpans(scope=InstrumentationScope(name="protolink_bus"), spans=spans)
    grouped = pb.ResourceSpans(resource=Resource(attributes=_attributes(resource)), scope_spans=[scoped])
    return ExportTraceServiceRequest(resource_spans=[grouped]).SerializeToString()


def _span(span: Span) -> pb.Span:
    return pb.Span(
        trace_id=bytes.fromhex(span.trace_id),
        span_id=bytes.fromhex(span.span_id),
        parent_span_id=bytes.fromhex(span.parent_span_id or ""),
        name=span.name,
        kind=_KINDS[span.kind],
        start_time_unix_nano=_nanoseconds(span.start),
        end_time_unix_nano=_nanoseconds(span.end),
        attributes=_attributes(span.attributes),
        events=[
            pb.Span.Event(time_unix_nano=_nanoseconds(n.time), name=n.name, attributes=_attributes(n.attributes))
            for n in span.events
        ],
        status=pb.Status(code=pb.Status.STATUS_CODE_ERROR, message=span.error) if span.error else None,
    )


def _attributes(values: Mapping[str, str | int]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(string_value=value) if isinstance(value, str) else AnyValue(int_value=value))
        for key, value in values.items()
    ]


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000
