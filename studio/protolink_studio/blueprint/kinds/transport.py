"""How an agent or a registry is reached. The bus needs none of the tuning, but files that have it must open."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator, model_validator

from ..fields import Count, EnvName, JsonObject, Section, Sparse, check_url, form

Transport = Literal["runtime", "http", "sse", "json-rpc", "sse-json-rpc", "websocket", "grpc"]
HTTP = ("http", "sse", "json-rpc", "sse-json-rpc")
SCHEMES = {"runtime": "runtime", "websocket": "ws", "grpc": "grpc"} | dict.fromkeys(HTTP, "http")
NETWORKED = (*HTTP, "websocket", "grpc")

_http = form("HTTP option", when={"transport": HTTP})
_grpc = form("gRPC option", when={"transport": ["grpc"]})
_Pairs = list[Annotated[tuple[str, str | int], Field(strict=False)]]


class TransportOptions(Sparse):
    timeout: Annotated[PositiveFloat | None, form("Timeout", when={"transport": NETWORKED})] = None
    backend: Annotated[Literal["starlette", "fastapi"] | None, _http] = None
    validate_schema: Annotated[bool | None, _http] = None
    access_log: Annotated[bool | None, _http] = None
    log_level: Annotated[Literal["critical", "error", "warning", "info", "debug", "trace"] | None, _http] = None
    channel_options: Annotated[_Pairs | None, _grpc] = None
    server_options: Annotated[_Pairs | None, _grpc] = None
    maximum_concurrent_rpcs: Annotated[Count | None, _grpc] = None
    graceful_shutdown_timeout: Annotated[NonNegativeFloat | None, _grpc] = None
    enable_health: Annotated[bool | None, _grpc] = None
    enable_reflection: Annotated[bool | None, _grpc] = None

    @classmethod
    def prepare(cls, data: JsonObject) -> JsonObject:
        return {key: value for key, value in data.items() if key not in ("url", "config") and value is not None}


class Limits(Sparse):
    max_request_bytes: Count = 16 << 20
    max_response_bytes: Count = 16 << 20
    max_event_bytes: Count = 4 << 20
    max_concurrent_requests: Count = 100
    max_concurrent_streams: Count = 100


class Retry(Sparse):
    max_attempts: Count = 1
    initial_backoff: NonNegativeFloat = 0.1
    max_backoff: NonNegativeFloat = 2
    jitter: NonNegativeFloat = 0.1
    retryable_methods: list[str] = Field(default=[])

    @model_validator(mode="after")
    def _backoff_grows(self) -> Self:
        if self.max_backoff < self.initial_backoff:
            raise ValueError("max_backoff must not be below initial_backoff")
        return self


class TransportConfig(Sparse):
    limits: Limits = Limits()
    retry: Retry = Retry()
    keepalive_interval: PositiveFloat | None = 20
    keepalive_timeout: PositiveFloat = 20
    shutdown_timeout: PositiveFloat = 5
    idempotency_ttl: PositiveFloat = 300
    idempotency_cache_size: Count = 1024
    collect_metrics: bool = True


class Address(Section):
    transport: Transport = "runtime"
    url: str = ""

    @field_validator("url")
    @classmethod
    def _fits_transport(cls, url: str, info: ValidationInfo) -> str:
        return check_url(url, [SCHEMES[info.data["transport"]]]) if "transport" in info.data else url


class Reachable(Address):
    """The fields that agents and registries share."""

    transport: Annotated[Transport, form("Transport", "With runtime, it is on the bus only.", group="Network")] = (
        "runtime"
    )
    url: Annotated[str, form("URL", group="Network", derived="runtime://{slug}")] = ""
    credentials_env: Annotated[
        EnvName | None,
        form(
            "Credentials variable",
            "Holds its token for agents that ask for one.",
            group="Network",
            when={"transport": NETWORKED},
        ),
    ] = None
    transport_options: Annotated[TransportOptions, form("Transport options", group="Network", widget="json")] = (
        TransportOptions()
    )
    transport_config: Annotated[TransportConfig, form("Transport tuning", group="Network", widget="json")] = (
        TransportConfig()
    )

    @classmethod
    def prepare(cls, data: JsonObject) -> JsonObject:
        """The HTTP options may also stand directly in the config, and then win."""
        names = ("timeout", "backend", "validate_schema", "access_log", "log_level")
        direct = {name: value for name in names if (value := data.pop(name, None)) not in (None, "")}
        if direct and isinstance(options := data.get("transport_options", {}), dict):
            data["transport_options"] = options | direct
        return data

    @field_validator("credentials_env")
    @classmethod
    def _needs_network(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and info.data.get("transport") == "runtime":
            raise ValueError("the runtime transport sends no credentials")
        return name

    @field_validator("transport_options")
    @classmethod
    def _options_fit(cls, options: TransportOptions, info: ValidationInfo) -> Any:
        foreign = sorted(key for key in options.model_fields_set if not options.applies(key, info.data))
        if foreign and "transport" in info.data:
            raise ValueError(f"the {info.data['transport']} transport has no option {', '.join(foreign)}")
        return options
