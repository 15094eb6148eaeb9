"""A blueprint is made to be shared, so it holds the names of environment variables and never their values."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .fields import ENV_NAME
from .key_shapes import KEY_SHAPE
from .problems import Location

# The editor gets these tables through the catalog, and applies them to all that is typed or imported.
SECRET_KEYS = frozenset(
    {"access_token", "api_key", "apikey", "auth_token", "authorization", "client_secret", "cookie", "credentials"}
    | {"passphrase", "password", "private_key", "proxy_authorization", "refresh_token", "secret", "secret_key"}
    | {"session_token", "set_cookie", "token", "x_api_key", "x_auth_token", "x_goog_api_key"}
)
# Where keys are names that the user chose: a schema's properties, a policy's capabilities, a mock's keywords.
NAME_TABLES = (
    r"^nodes/\d+/config/(rules|security_schemes|advanced/mock_responses(/[^/]*)?"
    r"|(input|output)_schema/(.*/)?(properties|patternProperties|definitions|\$defs))$"
)
# Some keys are spelt like a variable's name, but no name has so long a word with small letters in it.
VARIABLE = rf"(?={ENV_NAME})(?!.*(?=[A-Za-z0-9]*[a-z])[A-Za-z0-9]{{30}})"

_URL = r"^\s*[A-Za-z][A-Za-z0-9+.-]*://"
_CREDENTIAL = (
    r"(?:key|token|secret|password|passwd|pwd|auth|authorization|authentication|cookie|sig|signature|credentials?)"
)
# A key with no known prefix: one long word, with a digit or a capital in it.
_OPAQUE = r"(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{32,}"
_CONFIG = r"^nodes/\d+/config/(?:advanced/)?"
# What goes to a model's server, less the names that are known to hold no credential.
_SENT = (
    rf"{_CONFIG}(?:headers|model_params)/(?!(?:.*[_/])?(?:env|id|user|identifier|version|revision|hash"
    r"|(?:cache|idempotency|routing|partition)_key|(?:bos|eos|pad|sep|unk|mask|start|stop|end)_token)$)"
)
_IN_VARIABLE = "keep it in an environment variable, and name that instead"


class Rule(NamedTuple):
    """At a path that matches `place`, whatever matches `text` is a secret. To take it out, keep only group 1."""

    place: str
    text: str
    what: str
    advice: str = _IN_VARIABLE
    flags: str = ""


RULES = (
    Rule("", rf"({_URL})[^/?#\s]*@", "a URL's login", "a URL must not hold a user name or password"),
    Rule(
        rf"{_CONFIG}(?:base_url|host|url)$", rf"()[?&#;][\w.-]{{0,40}}{_CREDENTIAL}=[^&#]+", "a key in a URL", flags="i"
    ),
    Rule(
        rf"{_CONFIG}(?:base_url|host)$",
        r"()[?&#;](?![\w.-]{0,40}id=)[\w.-]{1,40}=[\w%=+/-]{32,}",
        "a key in a URL",
        flags="i",
    ),
    Rule("", rf"({_URL}\S*?)[?&#;][\w.-]{{0,40}}{_CREDENTIAL}=[^&#\s]{{16,}}", "a key in a URL", flags="i"),
    Rule("", f"(){KEY_SHAPE}", "a key"),
    Rule(rf"{_CONFIG}model$|{_SENT}", rf"^()\s*(?:[Bb]earer\s+\S+|{_OPAQUE})\s*$", "a key"),
    Rule(rf"{_SENT}(?:.*[_/])?(?:api|access|auth)?{_CREDENTIAL}(?:/\d+)?$", r"^()[\s\S]+", "a credential"),
)


def leaks(value: Any, at: Location = ()) -> Iterator[tuple[Location, str]]:
    """Where secrets stand. The messages never repeat a value."""
    if isinstance(value, str):
        path = "/".join(_plain(str(step)) for step in at)
        if rule := next((each for each in RULES if _breaks(each, path, value)), None):
            yield at, f"holds what looks like {rule.what}: {rule.advice}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaks(item, (*at, index))
    elif isinstance(value, dict):
        named = bool(re.match(NAME_TABLES, "/".join(map(str, at))))
        for key, item in value.items():
            plain = _plain(key)
            if re.search(KEY_SHAPE, key, re.ASCII):
                yield at, f"has a name that looks like a key: {_IN_VARIABLE}"
            elif item in (None, ""):
                continue
            elif plain in SECRET_KEYS and (not named or _carries_value(item, at)):
                yield (*at, key), f"looks like a secret: {_IN_VARIABLE}"
            elif plain.endswith("_env") and not named and not (isinstance(item, str) and re.match(VARIABLE, item)):
                yield (*at, key), "must be the name of an environment variable, not its value"
            else:
                yield from leaks(item, (*at, key))


def _breaks(rule: Rule, path: str, text: str) -> bool:
    flags = re.ASCII | (re.IGNORECASE if "i" in rule.flags else 0)
    return bool(re.search(rule.place, path) and re.search(rule.text, text, flags))


def _plain(key: str) -> str:
    """`X-API-Key` and `xApiKey` give `x_api_key`."""
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"([a-z])([A-Z])", r"\1_\2", key).lower()).strip("_")


def _carries_value(item: Any, at: Location) -> bool:
    """A property named `token` is no secret, but its default would be."""
    if isinstance(item, dict):
        return bool(item.get("default") or item.get("const"))
    return isinstance(item, str) and at[3] not in ("rules", "advanced")
