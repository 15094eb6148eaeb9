"""Who may ask for what. Every route of the app passes through here."""

import hmac
import secrets
import socket
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from protolink_bus.addresses import as_address, host_name, is_loopback
from protolink_bus.errors import ProtolinkError, UsageError

from ..page import SERVED_POLICY

_HEADERS = {
    "Content-Security-Policy": SERVED_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ForbiddenError(ProtolinkError):
    """The request comes from a place that may not make it."""

    code = "forbidden"


class UnauthenticatedError(ProtolinkError):
    """The request lacks the server's token."""

    code = "unauthenticated"


class Guard:
    """On loopback it keeps other web pages out. On any other address it also asks for a token."""

    def __init__(self, host: str, token: str | None, allowed_hosts: Iterable[str]) -> None:
        if token is not None and len(token) < 16:
            raise UsageError("The dashboard's token needs 16 characters or more.")
        self.host = host
        self._names = {name.lower() for name in allowed_hosts}
        # Another name for a loopback server means a proxy, which brings in people from elsewhere.
        self._proxied = bool(self._names)
        self._open = not is_loopback(host) or self._proxied
        self.token = token or (secrets.token_urlsafe(24) if self._open else None)
        if self._open:
            self._names |= {host.lower(), socket.gethostname().lower()}
        self._session = secrets.token_urlsafe(24)
        self._cookie = f"protolink_{secrets.token_hex(4)}"  # cookies ignore ports, so each server has its own

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_host(request)
        _check_origin(request)
        if self.token is None:
            self.require_loopback(request)
        elif _same(request.query.get("token"), self.token) and request.method == "GET":
            return self._sign_in(request)
        elif not (
            _same(request.cookies.get(self._cookie), self._session)
            or _same(request.headers.get("Authorization"), f"Bearer {self.token}")
        ):
            raise UnauthenticatedError("Open the link that the server printed, or send its token as a bearer token.")
        return await handler(request)

    def require_loopback(self, request: web.Request) -> None:
        """Refuse a request from another machine, whether direct or through a proxy."""
        if self._proxied:  # many a proxy rewrites Host and adds no header, so its requests look local
            raise ForbiddenError("This is off behind a proxy (--allow-host), where any request may come from afar.")
        forwarded = any(header in request.headers for header in ("Forwarded", "X-Forwarded-For", "X-Real-IP"))
        if forwarded or not is_loopback(request.remote or "") or not is_loopback(_host_name(request)):
            raise ForbiddenError("This is allowed only from the server's own machine, at a loopback address.")

    def _check_host(self, request: web.Request) -> None:
        """A page whose own name was pointed at this machine arrives with that name."""
        name = _host_name(request)
        if not (is_loopback(name) or name in self._names or (self._open and as_address(name))):
            raise ForbiddenError(f"This server does not answer to the name {name!r}.")

    def _sign_in(self, request: web.Request) -> web.Response:
        """Trade the token for a cookie, and take it out of the address bar."""
        address = request.rel_url.without_query_params("token").raw_path_qs
        response = web.Response(status=303, headers={"Location": "/" + address.lstrip("/\\")})
        is_tls = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="Lax", secure=is_tls)
        return response


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


def _check_origin(request: web.Request) -> None:
    """Another page may link to ours, and nothing more."""
    headers, reading = request.headers, request.method in ("GET", "HEAD")
    link = reading and headers.get("Sec-Fetch-Dest") == "document" and not request.path.startswith("/api/")
    foreign_site = headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none") and not link
    foreign_origin = "Origin" in headers and headers["Origin"].partition("://")[2].lower() != request.host.lower()
    if foreign_site or foreign_origin:
        raise ForbiddenError("Requests from other web pages are refused.")
    # No form can send this type, and a script elsewhere needs a permission that we never give.
    if not reading and request.content_type != "application/json":
        raise ForbiddenError("Send the header Content-Type: application/json.")


def _host_name(request: web.Request) -> str:
    return host_name(request.headers.get("Host", ""))


def _same(given: str | None, expected: str) -> bool:
    return given is not None and hmac.compare_digest(given.encode(errors="replace"), expected.encode())
