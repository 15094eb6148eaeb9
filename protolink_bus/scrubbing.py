"""Keeps secrets out of the text of errors and logs: what this process holds, and what a URL shows."""

import json
import os
import re
import weakref
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

MASK = "***"

_SECRET = r"(?:password|passwd|passphrase|secret|token|authorization|cookie|(?:api|access|private|secret)[-_]?key)"
_SECRET_NAME = re.compile(rf"{_SECRET}$", re.IGNORECASE)
# In a header or a query, these words name a credential too. Elsewhere a `key` is as likely a dictionary's.
_CREDENTIAL = rf"(?:{_SECRET}|key|auth|sig|signature)"
_CREDENTIAL_NAME = re.compile(rf"{_CREDENTIAL}$", re.IGNORECASE)
_QUERY = re.compile(rf"""([?&#;][\w.-]{{0,40}}{_CREDENTIAL}=)([^\s&#"'<>\\]*[^\s&#"'<>\\.,:;)])""", re.IGNORECASE)
# A password may hold an unescaped / or @, so it runs to the URL's last @. Digits before a / or ? are a port.
_LOGIN = re.compile(r'://([^\s/:@"\[]*+:(?!//|\d{1,5}[/?])(?:(?!://)[^\s"]){0,2000}|[^\s/?#"]+)@')
# The same as JSON may escape it, and as the value of a query.
_QUOTED_LOGIN = re.compile(r'(:\\/\\/|%3A%2F%2F)(?:(?!%2F)[^\s"/&]){1,500}(@|%40)', re.IGNORECASE)
_NATS_SCHEMES = ("nats://", "tls://", "ws://", "wss://")
_STOCK_PASSWORDS = ("password", "postgres")

_held: dict[int, frozenset[str]] = {}
"""The forms of the secrets that each living object holds, by its id."""


def is_secret_name(name: str) -> bool:
    return " " not in name and _SECRET_NAME.search(name[-20:]) is not None


def hide(
    owner: object, *secrets: str | None, urls: Iterable[str | None] = (), named: Mapping[str, str] | None = None
) -> None:
    """Scrub these for as long as `owner` lives, with the credentials in `urls` and among the headers in `named`."""
    if forms := _forms(filter(None, secrets)) | credentials(urls, named or {}):
        if id(owner) not in _held:
            weakref.finalize(owner, _held.pop, id(owner), None)
        _held[id(owner)] = forms.union(_held.get(id(owner), ()))


def credentials(urls: Iterable[str | None], named: Mapping[str, str]) -> frozenset[str]:
    """Those in the URLs and among the headers, in each form that text may give them."""
    found: list[str] = []
    for name, value in named.items():
        if _CREDENTIAL_NAME.search(name[-20:]):
            found += [value, *value.split()[-1:]]  # also without its scheme, such as "Bearer"
    for url in [*urls, *named.values()]:
        found += _credentials_in(url or "")
    return _forms(found)


class Scrubber:
    """Masks the secrets that were known when it was made."""

    def __init__(self) -> None:
        secrets = _forms(_in_environment()).union(*_held.copy().values())
        self._secrets = sorted(secrets, key=len, reverse=True)  # one may be a part of another

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        text = _QUOTED_LOGIN.sub(rf"\1{MASK}\2", _LOGIN.sub(f"://{MASK}@", text))
        return _QUERY.sub(rf"\1{MASK}", text)

    def fields(self, fields: Mapping[str, object]) -> dict[str, object]:
        """Those of a log line."""
        return {name: self(value) if isinstance(value, str) else value for name, value in fields.items()}


def _in_environment() -> Iterator[str]:
    for name, value in os.environ.copy().items():
        if is_secret_name(name):
            yield value
        elif "://" in value:
            yield from _credentials_in(value)


def _credentials_in(url: str) -> Iterator[str]:
    for login in _LOGIN.findall(url):
        user, colon, password = login.partition(":")
        is_token = not password and (len(user) >= 20 or url.lstrip().startswith(_NATS_SCHEMES))
        secret = user if is_token else password
        yield from (secret, unquote(secret))
        if colon:
            yield b64encode(unquote(login).encode(errors="replace")).decode()  # as HTTP's Basic scheme sends it
    for _, value in _QUERY.findall(url):
        yield from (value, unquote(value))


def _forms(secrets: Iterable[str]) -> frozenset[str]:
    """Each as it is, and as a URL, a repr or JSON quotes it."""
    forms: set[str] = set()
    for secret in filter(_is_distinctive, map(str.strip, secrets)):
        raw = secret.encode(errors="replace")
        forms |= {
            secret,
            quote(raw),
            quote(raw, safe=""),
            quote_plus(raw),
            repr(secret)[1:-1],
            json.dumps(secret)[1:-1],
        }
    return frozenset(forms)


def _is_distinctive(secret: str) -> bool:
    """To mask a stand-in such as "ollama" or "1" everywhere would change errors that have nothing to do with it."""
    shortest = 8 if secret.isalpha() or secret.isdigit() else 6
    return len(secret) >= shortest and secret not in _STOCK_PASSWORDS
