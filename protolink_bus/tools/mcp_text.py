"""Mends an MCP server's text before the SDK reads it, since that refuses a whole reply for half a character."""

import codecs
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from protolink_bus.data.surrogates import mend_escapes

ENCODING = "protolink_mended_json"
"""UTF-8, read by `_Decoder`. An encoding is the only way in to what the SDK reads from a process."""


class _Decoder(codecs.IncrementalDecoder):
    """Gives whole lines, so that no character or escape is cut in two."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._begun: list[bytes] = []

    def decode(self, input: Any, final: bool = False) -> str:
        end = len(input) if final else max(input.rfind(b"\n"), input.rfind(b"\r")) + 1
        if not (end or final):
            self._begun.append(input)
            return ""
        lines, self._begun = b"".join([*self._begun, input[:end]]), [input[end:]]
        return mend_escapes(lines.decode(errors="replace"))


_UTF8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=_Decoder, name=ENCODING)
codecs.register({ENCODING: _CODEC}.get)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, source: httpx2.Response) -> None:
        self._source = source

    async def __aiter__(self) -> AsyncIterator[bytes]:
        decoder = _Decoder()
        async for chunk in self._source.aiter_bytes():
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._source.aclose()


async def mend_body(response: httpx2.Response) -> None:
    """A hook for an HTTP client."""
    source = httpx2.Response(
        response.status_code, headers=response.headers.copy(), stream=response.stream, request=response.request
    )
    response.headers.pop("content-encoding", None)  # the source unpacks it
    response.stream = _Body(source)
