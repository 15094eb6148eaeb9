import aiohttp
import psutil
import pytest
from aiohttp.test_utils import TestServer
from yarl import URL

from protolink_bus.errors import UsageError
from protolink_studio.blueprint import BlueprintError
from protolink_studio.server import Generated, create_app, listen
from tests.studio import keys
from tests.studio.conftest import plain_script
from tests.studio.making import document, node

TOKEN = "a-token-for-the-tests"
DOOR = {"blueprint": document(node("door", "module", module_type="auth", secret_env="DOOR_KEY"))}


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        yield session


async def call(http, base, name, body=None, **options):
    async with http.request(
        "GET" if body is None else "POST", f"{base}api/studio/{name}", json=body, **options
    ) as reply:
        return reply.status, await reply.json(content_type=None) if reply.status != 404 else None


async def test_pages_and_files_carry_the_policy(serve, http):
    base = await serve()
    for path, kind in {"": "html", "studio": "html", "runs/some.id": "html", "static/main.js": "javascript"}.items():
        async with http.get(base + path) as reply:
            assert (reply.status, reply.content_type.split("/")[1]) == (200, kind)
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
            assert "unsafe" not in reply.headers["Content-Security-Policy"]
    for path in ("nothing", "studios", "static/nothing.js"):
        assert (await http.get(base + path)).status == 404


async def test_catalog_and_validate(serve, http):
    base = await serve()
    _, catalog = await call(http, base, "catalog")
    _, report = await call(http, base, "validate", {"blueprint": catalog["starter"]})
    assert (report["valid"], report["warnings"], report["uses"]) == (True, [], [])
    assert report["names"]["main"] == "main_pipeline"
    _, report = await call(http, base, "validate", document(node("a", "agent", role="boss")))
    assert (report["valid"], report["problems"][0]["path"]) == (False, "nodes[0].config.role")
    assert (await call(http, base, "validate", ["x" * 100_000] * 11))[0] == 413
    assert (await call(http, base, "status?after=x"))[0] == 400


async def test_the_log_hides_a_key_that_no_variable_names(serve, http, until):
    base = await serve(generator=lambda _: Generated("project.py", f"print('Refused: {keys.GOOGLE}.')"))
    await call(http, base, "run", DOOR)

    async def logs():
        return (await call(http, base, "status"))[1]["logs"]

    assert await until(logs) == ["Refused: ***."]


async def test_without_a_generator_there_is_no_generate_or_run(serve, http):
    base = await serve()
    assert [(await call(http, base, name, {}))[0] for name in ("generate", "run")] == [404, 404]


async def test_run_status_and_the_end_of_the_server(http):
    async with listen(create_app(generator=plain_script, environment={"DOOR_KEY": "hush-hush"}), 0) as base:
        assert (await call(http, base, "run", document(node("a", "agent", role="boss"))))[0] == 422
        _, code = await call(http, base, "generate", DOOR)
        assert (code["filename"], code["warnings"][0]["node"], code["uses"][0]["name"]) == (
            "project.py",
            "door",
            "DOOR_KEY",
        )
        _, started = await call(http, base, "run", DOOR)
        assert started["generated"] == code
        assert (await call(http, base, "run", DOOR))[0] == 409
        while not (status := (await call(http, base, "status"))[1])["logs"]:
            pass
        assert status["logs"] == ["up: ['door'] *********"]
        assert psutil.pid_exists(status["pid"])
    assert not psutil.pid_exists(status["pid"])


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.example"},
        {"Host": "127.0.0.1.elsewhere.example"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Content-Type": "text/plain"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
    ids=str,
)
async def test_other_pages_and_places_cannot_run_anything(serve, http, headers):
    base = await serve(generator=plain_script)
    assert (await call(http, base, "run", DOOR, headers=headers))[0] == 403
    assert (await call(http, base, "status"))[1]["state"] == "idle"


async def test_another_page_may_link_to_the_page_but_not_read_the_api(serve, http):
    base, link = await serve(), {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert (await http.get(base + "studio", headers=link)).status == 200
    assert (await call(http, base, "status", headers=link))[0] == 403


async def test_off_loopback_everything_needs_the_token(http):
    # The app is told that it is open to the network, but the test's socket is on loopback.
    async with TestServer(create_app(host="0.0.0.0", token=TOKEN, generator=plain_script)) as server:
        base, bearer = str(server.make_url("/")), {"Authorization": f"Bearer {TOKEN}"}
        for path in ("", "static/main.js", "api/studio/status", "studio?token=wrong"):
            assert (await http.get(base + path)).status == 401
        remote = bearer | {"Host": "192.0.2.1:8765"}
        statuses = [(await call(http, base, name, DOOR, headers=remote))[0] for name in ("generate", "run", "stop")]
        assert statuses == [200, 403, 403]
        assert (await call(http, base, "status", headers=bearer | {"Host": "elsewhere.example"}))[0] == 403
        async with http.get(f"{base}studio?token={TOKEN}") as reply:
            assert (reply.status, str(reply.url)) == (200, f"{base}studio")
            assert TOKEN not in reply.history[0].headers["Set-Cookie"]
        assert (await call(http, base, "status"))[0] == 200


async def test_behind_a_proxy_a_token_is_made_and_put_in_the_link(serve, http):
    link = URL(await serve(allowed_hosts=["mesh.example"]))
    assert (await http.get(link.with_query(None))).status == 401
    bearer = {"Authorization": f"Bearer {link.query['token']}", "Host": "mesh.example"}
    assert (await http.get(link.with_query(None), headers=bearer)).status == 200


async def test_behind_a_proxy_even_a_request_that_looks_local_runs_nothing(serve, http):
    base = (await serve(allowed_hosts=["mesh.example"], token=TOKEN, generator=plain_script)).partition("?")[0]
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    statuses = [(await call(http, base, name, DOOR, headers=bearer))[0] for name in ("generate", "run", "stop")]
    assert statuses == [200, 403, 403]


async def test_bad_settings_say_why(serve):
    with pytest.raises(UsageError, match="16 characters"):
        create_app(token="short")
    with pytest.raises(BlueprintError, match="api_key"):
        create_app(document=document(node("m", "llm", api_key="sk-hush")))
    with pytest.raises(UsageError, match="in use"):
        async with listen(create_app(), URL(await serve()).port):
            pass
