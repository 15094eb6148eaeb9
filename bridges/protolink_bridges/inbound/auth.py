"""Who is calling."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bus.addresses import is_loopback
from protolink_bus.data.context import check_tenant
from protolink_bus.errors import UsageError
from protolink_bus.scrubbing import hide

ANONYMOUS = "anonymous"
APPROVE_SCOPE = "a2a:approve"
KEY_HEADER = "X-API-Key"

_HMAC = ("HS256", "HS384", "HS512")
_SIGNED = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_KEYS_LAST, _KEYS_RETRY = 300, 5


class Caller(NamedTuple):
    id: str
    """`jwt:SUBJECT`, `key:NAME` or `anonymous`."""
    may_approve: bool
    expires: float | None = None
    tenant: str | None = None

    @property
    def account(self) -> str:
        """What sessions and limits go by. The same `id` under another tenant is somebody else."""
        return self.id if self.tenant is None else repr((self.id, self.tenant))


@dataclass(frozen=True)
class JWT:
    """Bearer tokens, signed with a shared `secret` or by a key that `jwks_url` lists. They need `sub` and `exp`."""

    secret: str | None = field(default=None, repr=False)
    algorithm: str | None = None
    """By default HS256 with a secret, and each key's own with `jwks_url`."""
    issuer: str | None = None
    audience: str | None = None
    leeway: float = 0
    jwks_url: str | None = None

    def __post_init__(self) -> None:
        if bool(self.secret) == bool(self.jwks_url):
            raise UsageError("JWT needs exactly one of a secret and a JWKS URL.")
        if self.algorithm not in (None, *(known := _HMAC if self.secret else _SIGNED)):
            raise UsageError(f"The JWT algorithm must be one of {', '.join(known)}, not {self.algorithm!r}.")
        if self.secret and len(self.secret.encode()) < 32:
            raise UsageError("A JWT secret needs 32 bytes or more: a shorter one can be guessed from any token.")
        hide(self, self.secret)
        if self.jwks_url:
            url = urlsplit(self.jwks_url)
            if url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.hostname or "")):
                raise UsageError("The JWKS URL must begin with https://.")
            if not self.audience:
                raise UsageError("A JWKS URL needs an audience too, or tokens for any other service would pass.")


class Authenticator:
    def __init__(
        self, jwt: JWT | None, api_keys: Mapping[str, str], approvers: Collection[str], tenant_from: str | None
    ) -> None:
        for name, key in api_keys.items():
            if len(key) < 16:
                raise UsageError(f"The API key of {name!r} needs 16 characters or more.")
        hide(self, *api_keys.values())
        self._names = {_digest(key): name for name, key in api_keys.items()}
        if len(self._names) < len(api_keys):
            raise UsageError("Two callers have the same API key.")
        for each in approvers:
            if each != ANONYMOUS and not each.startswith(("jwt:", "key:")):
                raise UsageError(f"An approver is jwt:SUBJECT, key:NAME or {ANONYMOUS}, not {each!r}.")
        self._jwt, self._approvers = jwt, frozenset(approvers)
        self.required = bool(jwt or api_keys)
        self._has_tenants, self._tenant_claim = tenant_from is not None, _claim_in(tenant_from)
        if self._has_tenants and not self.required:
            raise UsageError("Callers are told apart only by JWT or API keys, so tenants need one of those.")
        if self._tenant_claim and not jwt:
            raise UsageError(f"Only a token has the claim {self._tenant_claim!r}, and the bridge takes no JWT.")
        for name in api_keys if self._has_tenants else ():
            check_tenant(f"key:{name}")
        self._keys: list[Any] = []
        self._keys_read = self._keys_tried = float("-inf")
        self._reading = asyncio.Lock()

    async def identify(self, authorization: str | None, api_key: str | None) -> Caller:
        if not self.required:
            return Caller(ANONYMOUS, ANONYMOUS in self._approvers)
        scheme, _, token = (authorization or "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if name := self._names.get(_digest(api_key or token)):
            id = f"key:{name}"
            return Caller(id, id in self._approvers, tenant=id if self._has_tenants else None)
        if self._jwt and token.isascii() and token:
            return await self._verify(self._jwt, token)
        wanted = ["a bearer token"] * bool(self._jwt) + [f"a valid key in {KEY_HEADER}"] * bool(self._names)
        raise A2AError(Reason.UNAUTHENTICATED, f"Send {' or '.join(wanted)}.")

    async def _verify(self, rules: JWT, token: str) -> Caller:
        import jwt

        try:
            key = rules.secret or await self._key(rules, jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                [rules.algorithm] if rules.algorithm else _HMAC[:1] if rules.secret else _SIGNED,
                {"require": ["sub", "exp"]},
                issuer=rules.issuer,
                audience=rules.audience,
                leeway=rules.leeway,
            )
        except jwt.PyJWTError as error:
            raise A2AError(Reason.UNAUTHENTICATED, f"The token is not valid: {str(error)[:200]}.") from None
        id, scoped = f"jwt:{claims['sub']}", APPROVE_SCOPE in str(claims.get("scope")).split()
        tenant = self._tenant_of(id, claims) if self._has_tenants else None
        return Caller(id, scoped or id in self._approvers, float(claims["exp"]) + rules.leeway, tenant)

    def _tenant_of(self, id: str, claims: dict[str, Any]) -> str:
        """A token that names none is refused, since its tasks would escape every tenant's limits and erasure."""
        tenant = claims.get(self._tenant_claim) if self._tenant_claim else id
        if type(tenant) not in (str, int):
            why = f"The token needs the claim {self._tenant_claim!r}, as text or a whole number."
            raise A2AError(Reason.UNAUTHENTICATED, why)
        try:
            check_tenant(str(tenant))
        except UsageError as error:
            raise A2AError(Reason.UNAUTHENTICATED, f"The token names no valid tenant. {error}") from None
        return str(tenant)

    async def _key(self, rules: JWT, id: str | None) -> Any:
        """The issuer's key. The list is read again when it is old or lacks the key, but not at every request."""
        import jwt

        def find() -> Any:
            return next((key for key in self._keys if id in (None, key.key_id)), None)

        if not find() or time.monotonic() - self._keys_read > _KEYS_LAST:
            async with self._reading:
                if time.monotonic() - self._keys_tried > _KEYS_RETRY:
                    try:
                        async with aiohttp.request(
                            "GET", rules.jwks_url or "", timeout=aiohttp.ClientTimeout(5)
                        ) as got:
                            self._keys = jwt.PyJWKSet.from_dict(await got.json(content_type=None)).keys
                        self._keys_read = time.monotonic()
                    except (aiohttp.ClientError, TimeoutError, ValueError, AttributeError, jwt.PyJWTError):
                        pass  # the keys that we have stay in use
                    self._keys_tried = time.monotonic()
        if not self._keys:
            raise A2AError(Reason.UNAVAILABLE, "The token issuer's keys cannot be read.")
        if key := find():
            return key
        raise A2AError(Reason.UNAUTHENTICATED, "The token is signed by an unknown key.")

    def schemes(self) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
        """How to authenticate, as a card of 1.0 and one of 0.3 say it."""
        found: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        if self._jwt:
            bearer = {"scheme": "Bearer", "bearerFormat": "JWT"}
            found["bearer"] = {"httpAuthSecurityScheme": bearer}, {"type": "http", **bearer}
        if self._names:
            new = {"apiKeySecurityScheme": {"location": "header", "name": KEY_HEADER}}
            found["apiKey"] = new, {"type": "apiKey", "in": "header", "name": KEY_HEADER}
        return found


def _claim_in(tenant_from: str | None) -> str | None:
    if tenant_from in (None, "caller"):
        return None
    kind, _, claim = str(tenant_from).partition(":")
    if kind != "claim" or not claim:
        raise UsageError(f"A tenant comes from 'caller' or 'claim:NAME', not from {tenant_from!r}.")
    return claim


def _digest(key: str) -> bytes:
    """Keys are looked up by digest, so that the time taken says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
