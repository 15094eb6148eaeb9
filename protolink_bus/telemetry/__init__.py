"""Traces, logs and the run store: sinks for `Worker(sinks=...)`, or for `feed`."""

from protolink_bus.background import log as get_logger
from protolink_bus.telemetry.exporter import Exporter, ExportError, feed
from protolink_bus.telemetry.logs import Log
from protolink_bus.telemetry.otlp import OTLP, Langfuse, LangSmith
from protolink_bus.telemetry.run_store import RunStore
from protolink_bus.telemetry.spans import Span
from protolink_bus.telemetry.trace_file import TraceFile

__all__ = [
    "OTLP",
    "ExportError",
    "Exporter",
    "LangSmith",
    "Langfuse",
    "Log",
    "RunStore",
    "Span",
    "TraceFile",
    "feed",
    "get_logger",
]
