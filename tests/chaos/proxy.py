"""A loopback proxy between one process and the servers. Its connections can be cut, or lose what they carry."""

import asyncio
from contextlib import suppress
from functools import partial


class Proxy:
    def __init__(self, ports):
        self._ports, self._listeners, self._ends = ports, [], set()
        self.losing = ()
        """The directions, "up" and "down", in which nothing arrives."""

    async def __aenter__(self):
        for port in self._ports:
            self._listeners.append(await asyncio.start_server(partial(self._connect, port), "127.0.0.1", 0))
        self.url = ",".join(f"nats://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in self._listeners)
        return self

    async def __aexit__(self, *_):
        for listener in self._listeners:
            listener.close()
        self.cut()

    def cut(self):
        """Drop every connection. New ones work."""
        for end in self._ends:
            end.transport.abort()
        self.losing = ()

    async def _connect(self, port, from_client, to_client):
        ends = {to_client}
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
            ends.add(to_server)
            self._ends |= ends
            await asyncio.gather(self._carry("up", from_client, to_server), self._carry("down", from_server, to_client))
        self._ends -= ends
        for end in ends:
            end.close()

    async def _carry(self, direction, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**18)) and not writer.is_closing():
                if direction not in self.losing:
                    writer.write(data)
                    await writer.drain()
        writer.close()
