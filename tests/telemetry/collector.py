"""An OTLP receiver on loopback."""

import asyncio
import time
from types import SimpleNamespace

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    """`status` is what it answers; with None it never does. `busy` has each next answer's Retry-After, if any."""

    def __init__(self):
        self.status, self.spans, self.requests, self.raw = 200, [], [], b""
        self.busy, self.times = [], []

    async def receive(self, request):
        body = await request.read()
        self.requests.append(request)
        self.times.append(time.monotonic())
        if self.busy and (wait := self.busy.pop(0)):
            return web.Response(status=429, headers={"Retry-After": wait})
        if self.status is None:
            await asyncio.Future()
        if self.status == 200:
            self.raw += body
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.resource = _values(group.resource.attributes)
                self.spans += [
                    SimpleNamespace(
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        name=span.name,
                        start=span.start_time_unix_nano,
                        end=span.end_time_unix_nano,
                        attributes=_values(span.attributes),
                        events={event.name: _values(event.attributes) for event in span.events},
                        error=span.status.message,
                    )
                    for span in group.scope_spans[0].spans
                ]
        return web.Response(status=self.status)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def outline(self, parent=""):
        """The spans that hang from the root, nested, each level in the order of their starts."""
        children = sorted((span for span in self.spans if span.parent == parent), key=lambda span: span.start)
        return [(span.name, below) if (below := self.outline(span.id)) else span.name for span in children]
