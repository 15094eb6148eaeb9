"""The options that switch on traces, the run store and logs."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from protolink_bus import EventSink
from protolink_bus.telemetry import OTLP, Exporter, Langfuse, LangSmith, Log, RunStore, TraceFile

_LEVELS = ("debug", "info", "warning", "error", "off")
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def add_sink_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("telemetry and logs").add_argument
    add("--otlp", metavar="URL", help="send traces to this collector over HTTP ($OTEL_EXPORTER_OTLP_ENDPOINT)")
    add("--langfuse", action="store_true", help="send traces to Langfuse, with the $LANGFUSE_* keys")
    add("--langsmith", action="store_true", help="send traces to LangSmith, with $LANGSMITH_API_KEY")
    add("--trace-file", metavar="FILE", help="append spans to this JSON Lines file")
    add("--capture-payloads", action="store_true", help=f"put prompts, arguments and results in traces (${_CAPTURE})")
    add("--run-store", metavar="FILE", help="archive ended tasks in this SQLite file")
    add("--log-level", type=str.lower, choices=_LEVELS, help="log from this level up, and log tasks' progress too")
    add("--log-file", metavar="FILE", help="log to this file, not to stderr")
    add("--log-format", choices=("text", "json"), help="default text")


def exporters(args: Namespace, present: Sequence[EventSink] = ()) -> list[Exporter]:
    """Those that the flags and the environment ask for. The environment adds none to a collector that is `present`."""
    capture = args.capture_payloads or os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
    found: list[Exporter] = []
    if args.otlp or OTLP.configured():
        collector = OTLP(args.otlp, capture_payloads=capture)
        if args.otlp or not any(isinstance(each, OTLP) and each.url == collector.url for each in present):
            found.append(collector)
    if args.langfuse:
        found.append(Langfuse(capture_payloads=capture))
    if args.langsmith:
        found.append(LangSmith(capture_payloads=capture))
    if args.trace_file:
        found.append(TraceFile(args.trace_file, capture_payloads=capture))
    if args.run_store:
        found.append(RunStore(args.run_store))
    return found


def chosen_log(args: Namespace) -> Log | None:
    if args.log_level or args.log_file or args.log_format:
        return Log(args.log_file, level=args.log_level or "info", format=args.log_format or "text")
    return None
