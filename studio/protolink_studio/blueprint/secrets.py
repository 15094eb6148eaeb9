"""A blueprint is made to be shared, so it holds the names of environment variables and never their values."""

import re
from collections.abc import Iterator
from typing import Any

from .fields import ENV_NAME
from .problems import Location

# The editor gets these four through the catalog, and applies the same rule to imports and drafts.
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
URL_WITH_LOGIN = r"^\s*[A-Za-z][A-Za-z0-9+.-]*://[^/?#\s]*@"
# Some keys are spelt like a variable's name, but no name has so long a word with small letters in it.
VARIABLE = rf"(?={ENV_NAME})(?!.*(?=[A-Za-z0-9]*[a-z])[A-Za-z0-9]{{30}})"


def leaks(value: Any, at: Location = ()) -> Iterator[tuple[Location, str]]:
    """Where secrets stand. The messages never repeat a value."""
    if isinstance(value, str) and re.match(URL_WITH_LOGIN, value):
        yield at, "a URL must not hold a user name or password"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaks(item, (*at, index))
    elif isinstance(value, dict):
        named = bool(re.match(NAME_TABLES, "/".join(map(str, at))))
        for key, item in value.items():
            plain = re.sub(r"[^a-z0-9]+", "_", key.lower()).strip("_")
            if item in (None, ""):
                continue
            if plain in SECRET_KEYS and (not named or _carries_value(item, at)):
                yield (*at, key), "looks like a secret: keep it in an environment variable, and name that instead"
            elif plain.endswith("_env") and not named and not (isinstance(item, str) and re.match(VARIABLE, item)):
                yield (*at, key), "must be the name of an environment variable, not its value"
            else:
                yield from leaks(item, (*at, key))


def _carries_value(item: Any, at: Location) -> bool:
    """A property named `token` is no secret, but its default would be."""
    if isinstance(item, dict):
        return bool(item.get("default") or item.get("const"))
    return isinstance(item, str) and at[3] not in ("rules", "advanced")
