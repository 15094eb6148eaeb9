import socket

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver

from protolink_bus.errors import UsageError
from protolink_bus.outbound import PrivateAddressError, guarded_session, is_public
from tests.web_server import serve


async def hello(request):
    if "to" in request.query:
        raise web.HTTPFound(request.query["to"])
    return web.Response(text="hello")


class Loopback(AbstractResolver):
    """Every name is this machine."""

    lookups = 0

    async def resolve(self, host, port=0, family=socket.AF_INET):
        self.lookups += 1
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


def test_which_addresses_are_public():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.0.0.100 192.168.0.1 224.0.0.1 :: ::1"
    private += " fe80::1 fec0::1 fd00::1 ff0e::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34", "2606:2800::1"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "2130706433", "[::ffff:127.0.0.1]", "a.test"])
async def test_a_private_host_is_refused_also_after_a_redirect(host):
    async with serve(hello) as server, guarded_session(["front.test"], resolver=Loopback()) as session:
        url = f"http://{host}:{server.port}/inner"
        with pytest.raises(PrivateAddressError):
            await session.get(url)
        with pytest.raises(PrivateAddressError):
            await session.get(f"http://front.test:{server.port}/front", params={"to": url})
        assert [request.path for request in server.seen] == ["/front"]


@pytest.mark.parametrize("allowed", ["A.test", "127.0.0.1", "127.0.0.0/8"])
async def test_an_allowed_host_is_reached_at_the_address_that_was_checked(allowed):
    resolver = Loopback()
    async with serve(hello) as server, guarded_session([allowed], resolver=resolver) as session:
        assert await (await session.get(f"http://a.test:{server.port}")).text() == "hello"
    assert resolver.lookups == 1


@pytest.mark.parametrize("allowed", ["localhost", ["localhost:80"], ["http://localhost"]])
async def test_an_allow_list_that_could_never_match_is_an_error(allowed):
    with pytest.raises(UsageError, match="allow_private"):
        guarded_session(allowed)
