"""The dashboard as it is deployed: on a cluster, and behind a TLS proxy."""

import asyncio
import shutil
import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import expect
from yarl import URL

from protolink_bus import AgentClient, Task, Worker
from protolink_studio.server import create_app, listen
from tests.operations.cluster import VERSION, running
from tests.operations.test_tls import certificate
from tests.studio.browser.bank import Bank

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
TOKEN = "a-token-for-the-tests"


@pytest.mark.skipif(VERSION < (2, 10, 27), reason="a cluster needs nats-server 2.10.27 or later")
@pytest.mark.parametrize("lost", ["the journal's leader", "the dashboard's server"])
async def test_an_open_page_lives_through_a_failover(studio, tmp_path, lost):
    page, bank = studio.page, Bank()

    def serves_dashboard(name):
        return any(each["port"] not in others for each in cluster.report(name, "connz")["connections"])

    with running(tmp_path) as cluster:
        bus = {"url": cluster.url}
        async with Worker(bank.agent, **bus, drain_timeout=0.2), AgentClient(**bus) as client:
            await client.send_task("bank", Task.create_infer("refund A B", session_id="ours"))
            others = {each["port"] for name in "abc" for each in cluster.report(name, "connz")["connections"]}
            await studio.visit("chat/bank/ours", bus=bus)
            approve = page.get_by_role("button", name="Approve")
            await expect(approve).to_have_count(2)
            await approve.first.click()
            await expect(page.locator(".step[data-kind=tool][data-state=completed]")).to_have_count(1)
            await page.get_by_label("Reason").fill("Typed before")

            victim = cluster.leader("journal") if "leader" in lost else next(filter(serves_dashboard, "abc"))
            cluster.servers[victim].kill()
            await client.submit("bank", Task.create_infer("refund C", session_id="ours"))
            await expect(page.locator(".status")).to_have_text(["Waiting for you", "Waiting for its turn"])
            await expect(page.locator(".bus-light")).to_have_text("Live")
            await approve.click()
            await expect(page.locator(".answer").first).to_have_text("Refunded A. Refunded B.")
            await expect(page.locator(".step b")).to_have_text(["refund", "Approval"] * 3)
            await expect(page.locator(".verdict").last).to_contain_text("Typed before")
    assert sorted(bank.moved) == ["A", "B"]


@asynccontextmanager
async def tls_proxy(target, folder):
    """Passes `Host` on and says whom it forwards, as the docs ask. Gives its address, and the paths of WebSockets."""
    sockets = []

    async def forward(request):
        url = URL(f"{target.origin()}{request.raw_path}", encoded=True)
        headers = {**request.headers, "X-Forwarded-For": request.remote, "X-Forwarded-Proto": "https"}
        if "Upgrade" not in headers:
            options = {"headers": headers, "data": await request.read() or None, "allow_redirects": False}
            async with session.request(request.method, url, **options) as reply:
                return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())
        headers = {name: value for name, value in headers.items() if not name.startswith("Sec-WebSocket")}
        async with session.ws_connect(url, headers=headers) as inner:
            await (outer := web.WebSocketResponse()).prepare(request)
            sockets.append(request.path)
            with suppress(ConnectionError):
                async for message in inner:
                    await outer.send_str(message.data)
            await outer.close(code=inner.close_code)
            return outer

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*await asyncio.to_thread(certificate, folder, "proxy"))
    runner = web.ServerRunner(web.Server(forward), shutdown_timeout=0.1)
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False) as session:
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
            yield f"https://127.0.0.1:{runner.addresses[0][1]}/", sockets
        finally:
            await runner.cleanup()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_the_token_behind_a_tls_proxy(browser, bus, tmp_path):
    bank, app = Bank(), create_app(bus=bus.settings, allowed_hosts=["127.0.0.1"], token=TOKEN)
    await bus.serve(bank.agent)
    await bus.client.send_task("bank", "refund A")
    async with (
        listen(app, 0) as link,
        tls_proxy(URL(link), tmp_path) as (base, sockets),
        await browser.new_context(ignore_https_errors=True) as context,  # its certificate is self-signed
    ):
        page, address = await context.new_page(), f"{base}runs?search=refund"
        assert (await page.goto(address)).status == 401
        await expect(page.get_by_role("heading")).to_have_text("This dashboard needs its token")
        await expect(page.get_by_role("button", name="Sign in")).to_have_css("height", "40px")
        assert (await (await context.request.get(f"{base}api/mesh/inbox")).json())["code"] == "unauthenticated"
        await page.get_by_label("Token").fill("a guess")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
        await page.get_by_label("Token").fill(TOKEN)
        await page.keyboard.press("Enter")
        await expect(page).to_have_url(address)
        [cookie] = await context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], TOKEN in cookie["value"]) == (True, True, False)

        await page.get_by_role("link", name="refund A").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.locator(".span[data-state=completed] b")).to_have_text(["bank", "refund", "Approval"])
        assert (bank.moved, set(sockets)) == (["A"], {"/api/mesh/events"})

        await context.clear_cookies()
        await page.goto(f"{base}runs?token={TOKEN}")
        await expect(page).to_have_url(f"{base}runs")
