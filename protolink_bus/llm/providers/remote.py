"""What the adapters for model servers share: address, key, client and the course of one call."""

import asyncio
import inspect
import os
import threading
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Unpack
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from protolink_bus.errors import ModelError, UsageError
from protolink_bus.llm.base import LLM, OnToken, Options, check_names
from protolink_bus.llm.chat import ChatMessage, Meter, Reply, Request
from protolink_bus.llm.errors import SchemaUnsupportedError, UnparsedCallError
from protolink_bus.llm.pause import shared_pause
from protolink_bus.llm.per_loop import PerLoop
from protolink_bus.llm.providers import logins
from protolink_bus.llm.providers.draft import BAD_CALL, Draft
from protolink_bus.llm.providers.failures import raise_if_error, to_model_error
from protolink_bus.llm.providers.history import ANY_CALL_ID, portable, wire_name
from protolink_bus.options import check_seconds
from protolink_bus.scrubbing import hide

Json = dict[str, Any]

CONNECT_TIMEOUT = 5.0
NO_KEY = "none"
"""Sent in place of a key, since an SDK that is given none sends the one in its own environment variable."""

_CLIENT_SECRETS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")

_importing = threading.Lock()


class Service(Struct, frozen=True):
    """A provider's defaults."""

    url: str | None = None
    key_variables: tuple[str, ...] = ()
    model: str = ""
    context_window: int | None = None
    url_variable: str = ""


class RemoteOptions(Options, total=False):
    base_url: str | None
    api_key: str | None
    headers: Mapping[str, str] | None
    timeout: float
    """The longest silence from the server, in seconds."""
    client: Any
    """An async client of the provider's SDK, with its own address and login."""


class RemoteLLM(LLM):
    """A model behind an HTTP API. Every call is streamed, so there is one way to read a reply and to cancel it."""

    service: Service
    sdk = ""
    """The package whose client objects `client=` accepts."""
    call_id = ANY_CALL_ID

    def __init__(self, model: str | None = None, **options: Unpack[RemoteOptions]) -> None:
        check_names(self.provider, options, RemoteOptions)
        own_url = os.environ.get(self.service.url_variable) or self.service.url
        self._client = options.pop("client", None)
        if self._client is not None:
            self._check_client(options)
            options["base_url"] = str(self._client.base_url)
            hide(self, *self._client_secrets())
            logins.watch(self._client)
        url = options.pop("base_url", None) or own_url
        if not url:
            raise UsageError(f"{self.provider} needs a base_url.")
        self.base_url = self._checked_url(url)
        parts = urlsplit(self.base_url)
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._at_home = own_url is not None and (url == own_url or urlsplit(own_url)[:2] == parts[:2])

        from_environment = next(filter(None, map(os.environ.get, self.service.key_variables)), "")
        self._key = (options.pop("api_key", None) or (from_environment if self._at_home else "")).strip()
        self._headers = {name: str(value).strip() for name, value in (options.pop("headers", None) or {}).items()}
        for name, value in {**self._headers, "api_key": self._key}.items():
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"The {name} for {self.provider} has a character that an HTTP header cannot hold.")
        hide(self, self._key, urls=[self.base_url], named=self._headers)
        words = [self._key, parts.password or "", *" ".join(self._headers.values()).split()]
        self._secrets = [word for word in words if len(word) > 3 and word != "Bearer"]

        self._has_timeout = "timeout" in options
        self.timeout = check_seconds("timeout", options.pop("timeout", 600.0))
        self.context_window = self.service.context_window if self._at_home else None
        self._clients = PerLoop(lambda: asyncio.ensure_future(asyncio.to_thread(self._connect_alone)))
        common: Options = options
        super().__init__(model or self.service.model, **common)
        if not self.model:
            raise UsageError(f'{self.provider} has no default model. Name one: create_llm("{self.provider}:MODEL").')
        tools = self.model_params.get("tools", [])
        if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
            raise UsageError("model_params takes tools as a list of the API's own dicts. Give functions to the Agent.")
        self._pause = shared_pause((self.base_url, self.model, self._key, *self._headers.items(), id(self._client)))

    @property
    def source(self) -> str:
        return f"{self.provider}:{self.model}"

    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        hosted = self._at_home and self._address.startswith("https:") and self.service.key_variables
        if hosted and not (self._key or self._headers or self._client):
            raise ModelError(f"{self.provider} needs a key: set {self.service.key_variables[0]}, or pass api_key.")
        client = self._client or await asyncio.shield(self._clients.get())
        sent = portable(request, self.call_id)
        try:
            reply = await self._call(client, sent, on_token)
        except SchemaUnsupportedError:
            if sent.output_schema is None:
                raise
            # The prompt states the schema too, and the answer is validated either way.
            reply = await self._call(client, replace(sent, output_schema=None), on_token)
        names = {wire_name(tool.name): tool.name for tool in request.tools}
        for call in reply.message.tool_calls:
            call.name = names.get(call.name, call.name)
        return reply

    async def aclose(self) -> None:
        if (client := self._clients.pop()) is not None:
            await self._close(await client)

    async def _close(self, client: Any) -> None:
        await client.close()

    async def _call(self, client: Any, request: Request, on_token: OnToken | None) -> Reply:
        body = self._body(request)
        draft = Draft(on_token, frozenset(tool.name for tool in request.tools), request.meter or Meter())
        try:
            with logins.one_call():
                async with aclosing(self._translated(self._events(client, body))) as events:
                    await self._read(events, body, draft)
        except UnparsedCallError:
            draft.stopped, draft.problem = True, BAD_CALL
        except (LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"{self.source} at {self._address} sent a reply that its API does not define.") from error
        return draft.reply(self.source)

    async def _translated(self, events: AsyncGenerator[Json]) -> AsyncGenerator[Json]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
        except Exception as error:
            # The original is not chained, because a server may quote the key back.
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> ModelError:
        return to_model_error(error, self.source, self._address, self._secrets + self._client_secrets() + logins.sent())

    def _client_secrets(self) -> list[str]:
        """As they are now: a client may renew them."""
        held = [getattr(self._client, name, None) for name in _CLIENT_SECRETS]
        return [each for each in held if isinstance(each, str) and len(each) > 3]

    def _check_client(self, options: RemoteOptions) -> None:
        if not self.sdk:
            raise UsageError(f"{self.provider} takes no client. Give it base_url, api_key or headers.")
        is_of_sdk = any(each.__module__.partition(".")[0] == self.sdk for each in type(self._client).__mro__)
        if not (is_of_sdk and inspect.iscoroutinefunction(getattr(self._client, "post", None))):
            given = self._client.__name__ if isinstance(self._client, type) else type(self._client).__name__
            raise UsageError(
                f"The client for {self.provider} must be an instance of one of the {self.sdk} package's Async clients, "
                f"not {'the class' if isinstance(self._client, type) else 'a'} {given}."
            )
        for name in "base_url", "api_key":
            if options.get(name):
                raise UsageError(f"A client has its own {name}: set it there, not beside it.")

    def _connect_alone(self) -> Any:
        with _importing:  # Two threads that import the same packages can each get the other's half-made module.
            return self._connect()

    def _native(self, message: ChatMessage) -> Json:
        """What this model asked to have back with the message. Any other model would refuse it."""
        return (message.native or {}).get(self.source) or {}

    def _params(self, output_cap: str) -> Json:
        """`model_params`, with `max_tokens` under this API's name for it."""
        return {output_cap if name == "max_tokens" else name: value for name, value in self.model_params.items()}

    def _with_own_tools(self, tools: list[Json]) -> list[Json]:
        """Those in `model_params` too, such as a search that the server runs. APIs take each name once."""
        names = {tool.get("function", tool)["name"] for tool in tools}
        own = self.model_params.get("tools", ())
        return tools + [tool for tool in own if tool.get("function", tool).get("name") not in names]

    def _checked_url(self, url: str) -> str:
        with suppress(ValueError):
            url = self._tidy_url(url.strip().rstrip("/"))
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url
        raise UsageError(f"The base_url for {self.provider} must look like http://HOST:PORT or https://HOST/PATH.")

    def _tidy_url(self, url: str) -> str:
        return url

    def _sdk_options(self, sdk: Any, headers_variable: str, *private_headers: str) -> Json:
        """The client's arguments for the openai and anthropic SDKs, which are built alike."""
        headers: Json = {}
        if not (self._at_home and self.provider == sdk.__name__):
            # The SDK would add its vendor's headers from the environment, wherever the request goes.
            ambient = [line.partition(":")[0].strip() for line in os.environ.get(headers_variable, "").splitlines()]
            headers = dict.fromkeys(filter(None, [*ambient, *private_headers]), sdk.omit)
        given = {"Authorization": f"Bearer {self._key or NO_KEY}"} if "authorization" in map(str.lower, headers) else {}
        return {
            "base_url": self.base_url,
            "api_key": self._key or NO_KEY,
            "default_headers": headers | given | self._headers,
            "timeout": sdk.Timeout(self.timeout, connect=CONNECT_TIMEOUT),
            "http_client": sdk.DefaultAsyncHttpxClient(follow_redirects=False),
        }

    async def _post(
        self, client: Any, stream_class: Any, path: str, body: Json, read: Callable[[Any], Any], options: Json
    ) -> AsyncGenerator[Json]:
        """Stream through the openai or anthropic SDK. Plain dicts keep every field, and cost less than its models."""
        options = options | {"max_retries": 0, "follow_redirects": False}
        if self._client is not None:
            options |= {"headers": self._headers} | ({"timeout": self.timeout} if self._has_timeout else {})
        posted = client.post(path, body=body, options=options, cast_to=object, stream=True, stream_cls=stream_class)
        async with await posted as stream:
            if stream.response.headers.get("content-type", "").startswith("application/json"):
                await stream.response.aread()
                yield raise_if_error(stream.response.json())
                return
            async with aclosing(read(stream)) as events:
                async for event in events:
                    if event:
                        yield raise_if_error(event)

    @abstractmethod
    def _connect(self) -> Any:
        """Import the SDK and make its client. It runs in a thread."""

    @abstractmethod
    def _body(self, request: Request) -> Json: ...

    @abstractmethod
    def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]: ...

    @abstractmethod
    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None: ...
