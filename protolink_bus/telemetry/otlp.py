"""Traces by OTLP over HTTP: to any collector, to Langfuse or to LangSmith."""

import asyncio
import base64
import importlib
import os
import re
import ssl
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import TypedDict, Unpack
from urllib.parse import unquote, urlsplit

from protolink_bus.background import log
from protolink_bus.data.ids import now
from protolink_bus.errors import UsageError
from protolink_bus.http_rules import proxy_for, retry_after
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History
from protolink_bus.scrubbing import hide
from protolink_bus.telemetry.exporter import Exporter, ExportError
from protolink_bus.telemetry.long_waits import ended_long_before
from protolink_bus.telemetry.spans import Span, spans_of

TIMEOUT = 10.0
_BAD_DATA = (400, 413, 422)
"""Sending the same again would not help. After any other refusal, such as a wrong key, the tasks are kept."""


class Options(TypedDict, total=False):
    capture_payloads: bool
    service_name: str | None
    agents: Collection[str] | None


class OTLP(Exporter):
    """`endpoint` is a collector's base URL, or ends in `/v1/traces`. Without it, the `OTEL_*` variables say where.

    Prompts, arguments, results and error messages are sent only with `capture_payloads`.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        capture_payloads: bool = False,
        service_name: str | None = None,
        agents: Collection[str] | None = None,
    ) -> None:
        super().__init__(agents)
        configured = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _traces_url(
            os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
        )
        self.url = _traces_url(endpoint) if endpoint else configured
        self._host = _checked_host(self.url)
        # The variables' credentials are for the variables' collector, and go to no other.
        self._from_environment = self.url == configured
        given = (_pairs(_variable("HEADERS")) if self._from_environment else {}) | dict(headers or {})
        self._headers = {name: value.strip() for name, value in given.items()}
        for name, value in self._headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):  # not shown, since it may hold the key
                raise UsageError(
                    "A header's name is malformed. OTEL_EXPORTER_OTLP_HEADERS takes name=value,name=value."
                )
            if not value.isprintable():
                raise UsageError(f"The header {name!r} has a character that HTTP cannot carry.")
        if "@" in urlsplit(self.url).netloc and "authorization" in map(str.lower, self._headers):
            raise UsageError(f"{self._host} is given both a user in its URL and an Authorization header. Keep one.")
        hide(self, urls=[self.url], named=self._headers)
        self.capture_payloads = capture_payloads
        self._delivered: set[bytes] = set()
        """Digests of the requests that were taken, of a batch that has failed since."""
        self._resource = {"service.name": "protolink-bus", **_pairs(os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""))}
        if service_name := service_name or os.environ.get("OTEL_SERVICE_NAME"):
            self._resource["service.name"] = service_name

    @staticmethod
    def configured() -> bool:
        """Whether the `OTEL_*` variables ask for traces, in a way that this can send."""
        wanted = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _variable("ENDPOINT") else "")
        if "otlp" not in wanted.lower() or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return False
        if _variable("PROTOCOL") == "grpc":
            log().warning("no traces are sent: OTLP over gRPC is not supported. Use http/protobuf, on port 4318")
            return False
        return True

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        tls = await asyncio.to_thread(self._prepare)
        import aiohttp

        async with aiohttp.ClientSession(
            headers={**self._headers, "Content-Type": "application/x-protobuf"},
            timeout=aiohttp.ClientTimeout(TIMEOUT),
            connector=aiohttp.TCPConnector(ssl=tls),
            proxy=proxy_for(self.url),
        ) as self._session:
            yield

    def _prepare(self) -> ssl.SSLContext:
        for module in "aiohttp", "protolink_bus.telemetry.protobuf":
            importlib.import_module(module)
        authorities, certificate, key = (
            self._from_environment and _variable(name) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
        )
        try:
            tls = ssl.create_default_context(cafile=authorities or None)
            if certificate:
                tls.load_cert_chain(certificate, key or None)
        except OSError as error:
            raise UsageError(f"A certificate that OTEL_EXPORTER_OTLP_* names cannot be loaded: {error}.") from None
        return tls

    async def _completed(self, tasks: list[History], mesh: Mesh) -> list[History]:
        """What was sent long before its parent may have been dropped, so it goes again."""
        again = [each for task in tasks for each in await ended_long_before(task, mesh.journals)]
        return list({each.task_id: each for each in tasks + again if self._covers(each.agent)}.values())

    async def _write(self, tasks: Sequence[History]) -> None:
        import aiohttp

        for body in await asyncio.to_thread(self._bodies, tasks):
            # Under a rate limit, a large batch that began anew each time would never get through.
            if (digest := blake2b(body).digest()) in self._delivered:
                continue
            try:
                async with self._session.post(self.url, data=body, allow_redirects=False) as response:
                    status = response.status
            except (aiohttp.ClientError, TimeoutError) as error:
                raise ExportError(f"{self._host} cannot be reached ({type(error).__name__}).") from None
            if status in _BAD_DATA:
                log().error("a collector refused spans for good", host=self._host, status=status)
            elif status >= 300:
                raise ExportError(f"{self._host} answered {status}.", retry_after(response.headers))
            self._delivered.add(digest)
        self._delivered.clear()

    def _bodies(self, tasks: Sequence[History]) -> list[bytes]:
        from protolink_bus.telemetry.protobuf import requests

        spans = (span for task in tasks for span in spans_of(task, self.capture_payloads and self._is_own(task.agent)))
        return list(requests(self._adapted(spans), self._resource))

    def _adapted(self, spans: Iterator[Span]) -> Iterator[Span]:
        return spans


class Langfuse(OTLP):
    """The defaults are `LANGFUSE_PUBLIC_KEY`, `LANGFUSE_SECRET_KEY`, and `LANGFUSE_BASE_URL` or `LANGFUSE_HOST`."""

    def __init__(
        self,
        *,
        public_key: str | None = None,
        secret_key: str | None = None,
        host: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        host = host or os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST")
        login = f"{_key(public_key, 'LANGFUSE_PUBLIC_KEY')}:{_key(secret_key, 'LANGFUSE_SECRET_KEY')}"
        headers = {
            "Authorization": f"Basic {base64.b64encode(login.encode()).decode()}",
            "x-langfuse-ingestion-version": "4",
        }
        url = f"{(host or 'https://cloud.langfuse.com').rstrip('/')}/api/public/otel"
        hide(self, secret_key)
        super().__init__(url, headers=headers, **options)


class LangSmith(OTLP):
    """The defaults are `LANGSMITH_API_KEY`, `LANGSMITH_PROJECT` and `LANGSMITH_ENDPOINT`."""

    def __init__(
        self,
        *,
        api_key: str | None = None,
        project_name: str | None = None,
        host: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        headers = {"x-api-key": _key(api_key, "LANGSMITH_API_KEY")}
        if project_name := project_name or os.environ.get("LANGSMITH_PROJECT"):
            headers["Langsmith-Project"] = project_name
        host = host or os.environ.get("LANGSMITH_ENDPOINT") or "https://api.smith.langchain.com"
        super().__init__(f"{host.rstrip('/')}/otel", headers=headers, **options)

    def _adapted(self, spans: Iterator[Span]) -> Iterator[Span]:
        # LangSmith refuses runs that began over a day ago. The horizon is on the hour, so that a retry is alike.
        horizon = now().replace(minute=0, second=0, microsecond=0) - timedelta(hours=20)
        for span in spans:
            operation = str(span.attributes.get("gen_ai.operation.name"))
            span.attributes["langsmith.span.kind"] = {"chat": "llm", "execute_tool": "tool"}.get(operation, "chain")
            if session := span.attributes.get("session.id"):
                span.attributes["langsmith.metadata.session_id"] = session
            if span.start < horizon:
                span.attributes["langsmith.metadata.started_at"] = span.start.isoformat()
                span.attributes["langsmith.metadata.ended_at"] = span.end.isoformat()
                span.start, span.end = _drawn_in(span.start, horizon), _drawn_in(span.end, horizon)
                for note in span.events:
                    note.time = _drawn_in(note.time, horizon)
            yield span


def _drawn_in(time: datetime, horizon: datetime) -> datetime:
    """A time before the horizon, moved close to it. Order is kept, and three years fit in three hours."""
    return horizon - (horizon - time) / 10_000 if time < horizon else time


def _key(given: str | None, variable: str) -> str:
    if not (key := (given or os.environ.get(variable, "")).strip()):
        raise UsageError(f"Sending traces needs a key: set {variable}.")
    return key


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _pairs(text: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in text.split(","))
    return {unquote(name.strip()): unquote(value.strip()) for name, equals, value in pairs if equals}


def _traces_url(base: str) -> str:
    address, mark, query = base.strip().partition("?")
    return f"{address.rstrip('/').removesuffix('/v1/traces')}/v1/traces{mark}{query}"


def _checked_host(url: str) -> str:
    """What messages call the collector, since the rest of its URL may hold a key."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise UsageError("A collector's address is a URL such as http://localhost:4318.")
