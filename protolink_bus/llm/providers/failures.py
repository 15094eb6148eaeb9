"""What a provider's error means: wait, change the request, or give up."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from protolink_bus.errors import ModelError
from protolink_bus.llm.errors import (
    ContextOverflowError,
    SchemaUnsupportedError,
    ToolsUnsupportedError,
    UnparsedCallError,
)

# Providers agree on neither codes nor statuses for these, so the words decide. The first match wins.
_KINDS: dict[type[ModelError], str] = {
    UnparsedCallError: r"tool_use_failed|(error|failed to) pars(e|ing) (tool call|input at)",
    ContextOverflowError: r"context_length_exceeded|exceed_context_size|prompt is too long"
    r"|maximum (context|prompt|model) length|exceeds? (the )?(available |maximum |model's )?context"
    r"|(greater|longer) than the (model's )?context length|context length of only|input token count.{0,40}exceeds",
    ToolsUnsupportedError: r"does not support (tools|tool calling|function calling)|enable-auto-tool-choice"
    r"|requires --jinja|support tool use|(tool|function) calling`? is not (supported|enabled)|tools are not supported",
    SchemaUnsupportedError: r"response_format|output_config|text\.format|json.schema|grammar|structured output",
}
_CLIENT_FAULT = r"invalid_request|invalid_prompt|authentication|permission|not_found|request_too_large|billing"


class StreamError(Exception):
    """An error that arrived as an ordinary event."""

    def __init__(self, body: Any) -> None:
        self.body = body


def to_model_error(error: Exception, source: str, address: str, secrets: list[str]) -> ModelError:
    """Translate an error from any of the three SDKs, or from the HTTP clients beneath them."""
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", 0)
    body = getattr(error, "body", None) or getattr(error, "error", None)
    if body is None and status >= 300:
        body = getattr(response, "text", "")
    if body is None:
        # An HTTP client's own message may quote a header, so only its kind is passed on.
        cause = type(error.__cause__ or error).__name__
        return ModelError(f"The connection to {source} at {address} failed ({cause}). Is it up?", retryable=True)

    detail, whole = _innermost(body), str(body)
    if status < 300:
        code = detail.get("code") if isinstance(detail, dict) else None
        status = code if isinstance(code, int) and 400 <= code < 600 else 0
    said = str(detail.get("message") or detail if isinstance(detail, dict) else detail)
    for secret in secrets:
        said = said.replace(secret, "[hidden]")
    message = f"{source} at {address} answered {status or 'with an error'}: {said[:1000]}"

    if status in (0, 400, 404, 413, 422, 500):
        for kind, words in _KINDS.items():
            if re.search(words, whole, re.IGNORECASE):
                return kind(message)
    retryable = status in (408, 409, 429) or status >= 500 if status else not re.search(_CLIENT_FAULT, whole)
    if not retryable or "insufficient_quota" in whole:
        return ModelError(message)
    return ModelError(message, retryable=True, retry_after=_retry_after(getattr(response, "headers", {}), whole))


def _innermost(body: Any) -> Any:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    return _innermost(body["error"]) if isinstance(body, dict) and body.get("error") else body


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    in_body = re.search(r"retryDelay\W+([\d.]+)s", body)  # Gemini
    value = headers.get("retry-after") or (in_body[1] if in_body else "")
    try:
        seconds = float(headers["retry-after-ms"]) / 1000 if "retry-after-ms" in headers else float(value)
    except ValueError:
        date = parsedate_tz(value)
        seconds = mktime_tz(date) - time.time() if date else math.nan
    return max(seconds, 0.0) if math.isfinite(seconds) else None
