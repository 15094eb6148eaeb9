import asyncio
import gzip
import subprocess
import sys
import time
from datetime import datetime

import pytest
from aiohttp import web

from protolink_bus.errors import ToolError
from protolink_bus.tools import calculator, create_fetch_url, create_web_search, current_datetime, fetch_url
from protolink_bus.tools.readable import read_html
from tests.web_server import serve


async def use(tool, **args):
    return await tool.call(tool.validate(args))


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" (2 + 3) * -4", -20), ("0.1 + 0.2", 0.3), ("7 / 2", 3.5), ("-7 // 2 + 7 % 4", -1), ("2 ** 100 + 1", 2**100 + 1),
     ("2 ** -2", 0.25), ("9 ** .5", 3), ("1.0001 ** 10000", pytest.approx(2.718146)), ("1 // 0.1", 10)],
)  # fmt: skip
async def test_calculator(expression, result):
    assert await use(calculator, expression=expression) == {"expression": expression, "result": result}


@pytest.mark.parametrize(
    ("expression", "cause"),
    [("9**9**9", "1e300"), ("1e999", "1e300"), (".1**999999", "1e300"), ("1/0", "zero"), ("0**-1", "zero"),
     ("(-1)**.5", "real"), ("2^3", "Only"), ("1,000", "Only"), ("abs(1)", "Only"), ("'a'*9", "Only"), ("True", "Only"),
     ("", "Only"), ("-" * 999 + "1", "nested")],
    ids=range(13),
)  # fmt: skip
async def test_calculator_refuses(expression, cause):
    with pytest.raises(ToolError, match=cause):
        await use(calculator, expression=expression)


async def test_current_datetime():
    before = int(time.time())
    now = await use(current_datetime, timezone="Asia/Kolkata")
    assert before <= now["unix_timestamp"] == datetime.fromisoformat(now["iso8601"]).timestamp() <= time.time()
    assert now["iso8601"] == f"{now['date']}T{now['time']}+05:30"
    with pytest.raises(ToolError, match="Did you mean 'Europe/Oslo'"):
        await use(current_datetime, timezone="Europe/Olso")


PAGE = """<!-- <meta charset=koi8-r> --><meta charset=windows-1252>
<title>Café  menu</title><style>p {}</style><nav>Home</nav><h1>Today</h1>
<p>So<b>up</b> &amp;
bread<script>if (a<b) go()</script><table><tr><td>Tea<td>2 €<tr><td>Pie</td> <td>3</table><pre>a\n  b</pre>AT&T"""


def test_markup_that_carries_meaning_is_kept():
    page = read_html("<header><nav>Home</header><p>10<sup>2</sup> for <del>5</del> 4")
    assert page.pages == ["Home\n\n10^2 for ~~5~~ 4"]


async def pages(request):
    match request.path:
        case "/page":
            return web.Response(body=PAGE.encode("cp1252"), content_type="text/html")
        case "/go":
            raise web.HTTPFound(request.query.get("to", "/go"))
        case "/packed":
            return web.Response(body=gzip.compress(b"a" * 1_000_000), headers={"Content-Encoding": "gzip"})
        case "/image":
            return web.Response(body=b"\x89PNG\0\0", content_type="image/png")
        case "/slow":
            await asyncio.Event().wait()
    raise web.HTTPNotFound


async def test_fetch_url_gives_readable_text():
    tool = create_fetch_url(allow_private=["127.0.0.1"])
    async with serve(pages) as server:
        assert await use(tool, url=f"{server.url}/go?to=/page") == {
            "url": f"{server.url}/page",
            "status": 200,
            "content_type": "text/html",
            "title": "Café menu",
            "text": "# Today\n\nSoup & bread\n\n| Tea | 2 € |\n| --- | --- |\n| Pie | 3 |\n\na\n  b\n\nAT&T",
            "truncated": False,
        }
        short = await use(tool, url=f"{server.url}/page", max_chars=7)
    assert (short["text"], short["truncated"]) == ("# Today", True)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/none", "404"), ("/go", "too many"), ("/packed", "limit of 10,000"), ("/image", "binary"), ("/slow", "0.2 s"),
     ("/go?to=file:///none", "no valid HTTP URL"), ("/go?to=http://127.0.0.1:{port}/page", "not a public address")],
)  # fmt: skip
async def test_fetch_url_says_why_it_failed(path, cause):
    tool = create_fetch_url(allow_private=["localhost"], max_bytes=10_000, timeout=0.2 if path == "/slow" else 30)
    async with serve(pages) as server:
        with pytest.raises(ToolError, match=cause):
            await use(tool, url=f"http://localhost:{server.port}" + path.format(port=server.port))


async def test_fetch_url_refuses_private_addresses_by_default():
    async with serve(pages) as server:
        for host in "127.0.0.1", "localhost":
            with pytest.raises(ToolError, match="not a public address"):
                await use(fetch_url, url=f"http://{host}:{server.port}/page")
        assert server.seen == []


async def engines(request):
    if request.query["q"] == "moved":
        raise web.HTTPFound("/elsewhere?q=x")
    if request.query["q"] == "junk":
        return web.Response(text="<html>")
    brave = {"title": "A &amp; B", "url": "https://a.test/", "description": "<strong>a</strong> &lt; b"}
    searxng = {"title": "A & B", "url": "https://a.test/", "content": "a < b"}
    wikipedia = {"title": "A & B", "key": "A_&_B", "excerpt": '<span class="searchmatch">a</span> &lt; b'}
    replies = {
        "/res/v1/web/search": {"web": {"results": [brave] * 3}},
        "/search": {"results": [searxng] * 3},
        "/w/rest.php/v1/search/page": {"pages": [wikipedia] * 3},
    }
    return web.json_response(replies[request.path])


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.delenv("BRAVE_SEARCH_API_KEY", raising=False)
    monkeypatch.delenv("SEARXNG_URL", raising=False)
    async with serve(engines) as server:
        server.search = lambda **options: create_web_search(brave_url=server.url, wikipedia_url=server.url, **options)
        yield server


@pytest.mark.parametrize(
    ("engine", "freshness", "params"),
    [
        ("brave", "week", {"count": "2", "freshness": "pw"}),
        ("searxng", "day", {"format": "json", "time_range": "day"}),
        ("wikipedia", "any", {"limit": "2"}),
    ],
)
async def test_web_search(server, engine, freshness, params):
    tool = server.search(brave_api_key="key", searxng_url=server.url)
    found = await use(tool, query="a&b=c #é+", max_results=2, freshness=freshness, engine=engine)
    url = f"{server.url}/wiki/A_%26_B" if engine == "wikipedia" else "https://a.test/"
    assert found["results"] == [{"title": "A & B", "url": url, "snippet": "a < b"}] * 2
    [request] = server.seen
    assert dict(request.query) == {"q": "a&b=c #é+", **params}
    assert request.headers.get("X-Subscription-Token") == ("key" if engine == "brave" else None)


async def test_web_search_takes_the_engine_that_is_set_up(server, monkeypatch):
    tool = server.search()
    assert (await use(tool, query="a"))["provider"] == "wikipedia"
    for args, cause in ({"engine": "brave"}, "BRAVE_SEARCH_API_KEY"), ({"freshness": "day"}, "freshness"):
        with pytest.raises(ToolError, match=cause):
            await use(tool, query="a", **args)
    monkeypatch.setenv("BRAVE_SEARCH_API_KEY", "key")
    assert (await use(tool, query="a"))["provider"] == "brave"
    for query, cause in ("moved", "302"), ("junk", "not a list of results"):
        with pytest.raises(ToolError, match=cause):
            await use(tool, query=query)
    assert "/elsewhere" not in [request.path for request in server.seen]


def test_importing_the_tools_loads_nothing_heavy():
    code = "import sys, protolink_bus.tools; print({'aiohttp', 'mcp', 'pypdf', 'numpy', 'httpx2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
