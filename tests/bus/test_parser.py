"""However the server's bytes are cut into reads, the same messages come out."""

import random

from protolink_bus.bus.nats.client import Client


def frames(chance):
    """Bytes on the wire, and the messages in them."""
    wire, messages = b"", []
    for _ in range(chance.randrange(1, 12)):
        reply = chance.choice([b"", b"_INBOX.1"])
        data = chance.choice([b"", b"hi", b"\r\nMSG a 1 2\r\nno\r\n", chance.randbytes(300)])
        headers = chance.choice([b"", b"NATS/1.0 503\r\n\r\n"])
        sizes = b"%d %d" % (len(headers), len(headers + data)) if headers else b"%d" % len(data)
        line = b" ".join(filter(None, [b"HMSG" if headers else b"MSG", b"a.b 1", reply, sizes]))
        wire += chance.choice([b"", b"", b"+OK\r\n", b"PONG\r\n"]) + b"%b\r\n%b%b\r\n" % (line, headers, data)
        messages.append(("a.b", reply.decode(), data, headers))
    return wire, messages


async def test_messages_may_be_cut_anywhere():
    for seed in range(500):
        chance, client, got = random.Random(seed), Client(), []
        client._listeners[1] = got.append
        wire, messages = frames(chance)
        cuts = sorted(chance.sample(range(1, len(wire)), chance.randrange(8)))
        for start, end in zip([0, *cuts], [*cuts, len(wire)], strict=True):
            await client._ps.parse(wire[start:end])
        assert [(each.subject, each.reply, each.data, each.headers) for each in got] == messages, seed
