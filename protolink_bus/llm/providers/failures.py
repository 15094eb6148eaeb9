"""What a provider's error means: wait, change the request, or give up."""

import json
import re
from collections.abc import Mapping
from typing import Any, cast

from protolink_bus.errors import ModelError
from protolink_bus.http_rules import retry_after
from protolink_bus.llm.errors import (
    ContextOverflowError,
    SchemaUnsupportedError,
    ToolsUnsupportedError,
    UnparsedCallError,
)
from protolink_bus.scrubbing import Scrubber

# Providers agree on neither codes nor statuses for these, so the words decide. The first match wins.
# An overflow in other words costs a few more calls: see `inference/asking.py`.
_KINDS: dict[type[ModelError], str] = {
    UnparsedCallError: r"tool_use_failed|(error|failed to) pars(e|ing) (tool call|input at)",
    ContextOverflowError: r"context_length_exceeded|exceed_context_size|prompt is too long"
    r"|maximum (context|prompt|model) length|exceeds? (the )?(available |maximum |model's )?context"
    r"|(greater|longer) than the (model's )?context length|context length of only|input token count.{0,40}exceeds",
    ToolsUnsupportedError: r"does not support (tools|tool calling|function calling)|enable-auto-tool-choice"
    r"|requires --jinja|support tool use|(tool|function) calling`? is not (supported|enabled)|tools are not supported",
    SchemaUnsupportedError: r"response_format|output_config|text\.format|json.schema|grammar|structured output",
}
# An error in a stream may have a name in place of a status. A fault of the request has too many names to list.
_PASSING = re.compile(
    r"server|internal|api_error|overload|capacity|busy|unavailable|time.?out|deadline|stream|connect|network|unknown",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate.?limit|too.?many.?requests|throttl|resource_exhausted", re.IGNORECASE)
# A gateway may quote a token of its own.
_TOKEN = re.compile(r"\beyJ[\w-]+\.[\w.-]+|\bya29\.[\w.-]+|(?<=Bearer )[\w.~+/=-]{16,}")
_NO_NAMES = ("", "error", "none", "null")
_LARGER_THAN_THE_RATE = "Request too large"  # OpenAI's 429 for more tokens than a minute allows


class StreamError(Exception):
    """An error that arrived as an ordinary event."""

    def __init__(self, body: Any) -> None:
        self.body = body


def raise_if_error(event: Any) -> dict[str, Any]:
    """The event, unless it is an error in one of the forms that servers give one."""
    if isinstance(event, list) or "error" in (event.get("type"), event.get("object")):
        raise StreamError(event)
    for holder in event, event.get("response"), event.get("x_groq"), *(event.get("choices") or ())[:1]:
        if isinstance(holder, dict) and holder.get("error"):
            raise StreamError(holder["error"])
    if event.get("type") == "response.failed":
        raise StreamError("the response failed")
    return cast(dict[str, Any], event)


def to_model_error(error: Exception, source: str, address: str, secrets: list[str]) -> ModelError:
    """Translate an error from either SDK, or from the HTTP client beneath them."""
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", 0)
    body = getattr(error, "body", None)
    if body is None and status >= 300:
        body = _json_or_text(getattr(response, "text", ""))
    if body is None:
        return _unanswered(error, source, address)

    detail, whole = _innermost(body), str(body)
    if status < 300:
        status = _status_in(detail) or _status_in(body)
    said = str(detail.get("message") or detail if isinstance(detail, dict) else detail)
    for secret in sorted(secrets, key=len, reverse=True):  # one may be a part of another
        said = said.replace(secret, "[hidden]")
    said = _TOKEN.sub("[hidden]", said)
    message = f"{source} at {address} answered {status or 'with an error'}: {said[:1000]}"

    kind = _kind(status, whole)
    is_passing = status in (408, 409, 429) or status >= 500 if status else _sounds_passing(detail)
    if kind is ModelError and is_passing and "insufficient_quota" not in whole:
        found = kind(message, retryable=True, retry_after=_retry_after(getattr(response, "headers", {}), whole))
    else:
        found = kind(message)
    found.status = status or None
    return found


def _unanswered(error: Exception, source: str, address: str) -> ModelError:
    cause = error.__cause__ or error
    if isinstance(error, OSError | json.JSONDecodeError | UnicodeError) or "request" in dir(error):
        # An HTTP client's own message may quote a header, so only its kind is passed on.
        return ModelError(
            f"The connection to {source} at {address} failed ({type(cause).__name__}). Is it up?", retryable=True
        )
    # A user's client logs in by itself. That may fail for now, or for want of a package or a setting.
    is_final = isinstance(error, ImportError | TypeError | ValueError)
    said = Scrubber()(f"{type(error).__name__}: {error}")[:1000]
    return ModelError(f"The client of {source} at {address} failed with {said}", retryable=not is_final)


def _kind(status: int, body: str) -> type[ModelError]:
    if status in (0, 400, 404, 413, 422, 500):
        for kind, words in _KINDS.items():
            if re.search(words, body, re.IGNORECASE):
                return kind
    return ContextOverflowError if status == 413 or (status == 429 and _LARGER_THAN_THE_RATE in body) else ModelError


def _status_in(detail: Any) -> int:
    for key in ("code", "status", "status_code", "http_status_code") if isinstance(detail, dict) else ():
        if re.fullmatch(r"[45]\d\d", str(detail.get(key))):
            return int(detail[key])
    return 429 if any(map(_RATE_LIMIT.search, _names(detail))) else 0


def _names(detail: Any) -> list[str]:
    given = [detail.get(key) for key in ("code", "type", "status", "error_type")] if isinstance(detail, dict) else []
    return [name for name in given if isinstance(name, str) and name.lower() not in _NO_NAMES]


def _sounds_passing(detail: Any) -> bool:
    """The most exact name decides. With none, nothing says that the request was at fault."""
    names = _names(detail)
    return not names or bool(_PASSING.search(names[0]))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text) or text
    except ValueError:
        return text


def _innermost(body: Any) -> Any:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    return _innermost(body["error"]) if isinstance(body, dict) and body.get("error") else body


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    if (seconds := retry_after(headers)) is not None:
        return seconds
    in_body = re.search(r"retryDelay\W+([\d.]+)s", body)  # Gemini
    return retry_after({"retry-after": in_body[1]}) if in_body else None
