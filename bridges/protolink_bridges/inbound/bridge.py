"""The server: its options, and the order in which its parts start and stop."""

import asyncio
import importlib
import socket
import ssl
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from typing import Any, NoReturn, Self, Unpack
from urllib.parse import urlsplit

from aiohttp import web

from protolink_bridges.inbound import app
from protolink_bridges.inbound.auth import JWT, Authenticator
from protolink_bridges.inbound.cards import Directory
from protolink_bridges.inbound.doors.door import Door
from protolink_bridges.inbound.doors.openai import OpenAIDoor
from protolink_bridges.inbound.limits import Limits
from protolink_bridges.inbound.operations import Operations
from protolink_bridges.inbound.push import Push
from protolink_bridges.inbound.service import Service
from protolink_bus import AgentClient
from protolink_bus.addresses import as_address, is_loopback, is_plain_path, listening_socket, with_port
from protolink_bus.errors import MissingExtraError, UsageError
from protolink_bus.settings import SettingsOptions

RATE_OFF_LOOPBACK = 100.0


class Bridge:
    """Opens agents to A2A clients for as long as its `async with` lasts. Workers run them, here or anywhere.

    `agents` are names, agents or flows; with none, it is every agent of the mesh that has not opted out. Each is under
    `/agents/NAME`, and `root`, or a sole one of `agents`, is at `/` too. docs/a2a.md explains the other options.
    `mcp` and `openai` open the same agents at `/mcp` and `/v1`, as docs/doors.md describes.
    `tenant_from="caller"` makes each caller a tenant, and `"claim:NAME"` takes the tenant from a token's claim.
    The remaining keyword arguments, such as `url` and `namespace`, are the bus's `Settings`.
    """

    address: str
    """The base of the URLs in the cards."""

    def __init__(
        self,
        *agents: Any,
        host: str = "127.0.0.1",
        port: int = 8000,
        root: str | None = None,
        root_path: str = "",
        private: bool = False,
        public_url: str | None = None,
        grpc_port: int | None = None,
        legacy: bool = True,
        mcp: bool = False,
        openai: bool = False,
        jwt: JWT | None = None,
        api_keys: Mapping[str, str] | None = None,
        approvers: Collection[str] = (),
        tenant_from: str | None = None,
        certificate: str | None = None,
        private_key: str | None = None,
        allowed_hosts: Collection[str] = (),
        allowed_origins: Collection[str] = (),
        allowed_webhooks: Collection[str] = (),
        max_body: int = 16 * 2**20,
        max_streams: int = 2500,
        rate: float | None = None,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        if any(isinstance(each, str) for each in (approvers, allowed_hosts, allowed_origins, allowed_webhooks)):
            raise UsageError("approvers and the allowed hosts, origins and webhooks are lists, not single strings.")
        if private and not agents:
            raise UsageError("A private bridge opens agents that have opted out, so it must be told which.")
        if bool(certificate) != bool(private_key):
            raise UsageError("TLS needs both a certificate and its private key.")
        if max_body < 1 or max_streams < 1 or not (rate or 0) >= 0:
            raise UsageError("The limits on bodies and streams must be above 0, and the rate 0 (none) or more.")
        if not (0 <= port < 2**16 and 0 <= (grpc_port or 0) < 2**16):
            raise UsageError("A port is a number from 0 to 65535.")
        if not is_plain_path(root_path):
            raise UsageError(f"root_path looks like /v1/desk, in letters, digits and . _ ~ -, unlike {root_path!r}.")
        if mcp and root_path == "/mcp":
            raise UsageError("MCP is served at /mcp, so root_path must be another path.")
        public = urlsplit(public_url or "")
        if public_url and not (public.scheme in ("http", "https") and public.hostname):
            raise UsageError(f"The public URL must begin with http:// or https://, and {public_url!r} does not.")
        wildcard = not host or getattr(as_address(host), "is_unspecified", False)
        self._name = public.hostname or (socket.gethostname() if wildcard else host)
        self._hosts = {each.lower() for each in ("localhost", host, self._name, *allowed_hosts)}
        self._auth = Authenticator(jwt, api_keys or {}, approvers, tenant_from)
        # Another name for a server on loopback means a proxy, which brings in callers from elsewhere.
        outside = [each for each in (host, *sorted(self._hosts)) if not is_loopback(each)]
        if outside and not self._auth.required:
            raise UsageError(f"{outside[0]!r} is not loopback, so the bridge needs authentication: JWT or API keys.")
        self._limits = Limits(RATE_OFF_LOOPBACK * bool(outside) if rate is None else rate, max_streams)
        self._only = [getattr(each, "name", each) for each in agents]
        self._root = root or (self._only[0] if len(self._only) == 1 else None)
        self._root_path = root_path
        self._private = [*self._only] if private else []
        self._only += [root] if root and self._only else []
        self._origins = {each.rstrip("/").lower() for each in allowed_origins}
        self._tls = (str(certificate), str(private_key)) if certificate else None
        self._public_url, self._legacy, self._webhooks, self._max_body = public_url, legacy, allowed_webhooks, max_body
        self._mcp, self._openai = mcp, openai
        self._client = AgentClient(**settings)
        self.host, self.port, self.grpc_port = host, port, grpc_port

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            tls = self._tls_context()
            listener = stack.enter_context(listening_socket("The bridge", self.host, self.port))
            self.port = listener.getsockname()[1]
            own = f"{'https' if tls else 'http'}://{with_port(self._name, self.port)}"
            self.address = (self._public_url or own).rstrip("/")
            if self._auth.required:
                await asyncio.to_thread(importlib.import_module, "jwt")
            client = await stack.enter_async_context(self._client)
            directory = Directory(client, self.address, self._only, self._private, self._root, self._auth, self._legacy)
            push = Push(client, self._webhooks, self._limits.max_streams)
            await stack.enter_async_context(push.running())
            operations = Operations(client, directory, push)
            service = Service(operations, directory, self._auth, self._limits, self._legacy, self._max_body)
            grace = client.settings.drain_timeout or 0.01  # to aiohttp, 0 means for ever
            if self.grpc_port is not None:
                grpc = await asyncio.to_thread(_import_grpc)
                self.grpc_port = await stack.enter_async_context(
                    grpc.serve(service, self.host, self.grpc_port, self._tls, grace)
                )
                directory.grpc_address = with_port(self._name, self.grpc_port or 0)
            doors: list[Door] = [OpenAIDoor(service, client)] if self._openai else []
            if self._mcp:  # the SDK takes a second to import
                module = await asyncio.to_thread(importlib.import_module, "protolink_bridges.inbound.doors.mcp")
                doors.append(await stack.enter_async_context(module.MCPDoor(service, client).running()))
            application = app.build(
                service, push, lambda: client.connected, self._hosts, self._origins, self._root_path, doors
            )
            # Tasks live on the bus, so a handler can be cancelled as soon as its client has left.
            runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=grace)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, ssl_context=tls, backlog=2048).start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def watch_connection(self) -> NoReturn:
        """Raises the cause once the bus has refused the bridge for `outage_timeout`."""
        await self._client.watch_connection()

    def _tls_context(self) -> ssl.SSLContext | None:
        if not self._tls:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*self._tls)
        except OSError as error:
            raise UsageError(f"{' and '.join(self._tls)} are not a PEM certificate and its key: {error}.") from None
        return context


def _import_grpc() -> Any:
    try:
        return importlib.import_module("protolink_bridges.inbound.bindings.grpc")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("a2a", "grpc", "google"):
            raise
        raise MissingExtraError("A2A over gRPC", "grpc") from None
