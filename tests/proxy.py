"""A forward proxy on loopback. It sends every request to one port there, whatever host the request names."""

import asyncio
import base64
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

LOGIN = "Basic " + base64.b64encode(b"me:s3cret@proxy").decode()


@asynccontextmanager
async def proxy_to(url):
    """Gives its `url`, with the login that it wants, and the `requests` that opened each connection."""
    requests, writers = [], []

    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        writers.append(writer)
        head = await reader.readuntil(b"\r\n\r\n")
        requests.append(head.decode().partition(" HTTP/")[0])
        if LOGIN.encode() not in head or head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        answers, onward = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        onward.write(head)
        return await asyncio.gather(pipe(reader, onward), pipe(answers, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        try:
            yield SimpleNamespace(url=f"http://me:s3cret%40proxy@127.0.0.1:{port}", requests=requests)
        finally:
            for writer in writers:
                writer.close()
