"""The credentials that a user's client has sent with a call. It may have made them for that call alone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from protolink_bus.scrubbing import credentials

_requests: ContextVar[list[Any] | None] = ContextVar("requests", default=None)


def watch(client: Any) -> None:
    """openai's errors have a copy of the request without its login, so only the HTTP client beneath can show it."""
    with suppress(AttributeError):
        if _note not in (hooks := client._client.event_hooks["request"]):
            hooks.append(_note)


@contextmanager
def one_call() -> Iterator[None]:
    token = _requests.set([])
    try:
        yield
    finally:
        _requests.reset(token)


def sent() -> list[str]:
    """Within `one_call`."""
    return [secret for each in _requests.get() or () for secret in credentials([str(each.url)], each.headers)]


async def _note(request: Any) -> None:
    if (requests := _requests.get()) is not None:
        requests.append(request)
