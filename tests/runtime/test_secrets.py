"""Secrets reach no model, journal or log through an exception."""

import base64
import gc
import logging
import time
import uuid
from urllib.parse import quote

import pytest

from protolink_bridges.inbound.auth import JWT, Authenticator
from protolink_bridges.outbound.peer import URL, Peer
from protolink_bus import Agent, MockLLM
from protolink_bus.background import log
from protolink_bus.data.details import MAX_TEXT
from protolink_bus.data.failure import Failure
from protolink_bus.data.values import encode
from protolink_bus.knowledge import OpenAIEmbedder
from protolink_bus.llm import create_llm
from protolink_bus.scrubbing import Scrubber, hide
from protolink_bus.settings import Settings
from protolink_bus.storage import PostgresStorage
from protolink_bus.telemetry import OTLP, Langfuse, LangSmith, Log
from protolink_bus.tools import MCPServer, create_web_search

LOCAL = "http://127.0.0.1:1"


class Holder:
    pass


@pytest.fixture
def secret():
    """In no line of source, which a traceback would quote."""
    return f"k{uuid.uuid4().hex}"


@pytest.fixture
def held(secret):
    hide(holder := Holder(), secret)
    yield secret
    del holder


def stored(error):
    return encode(Failure.of(error)).decode()


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("no route to postgres://ann:pw@db:5432/shop.", "no route to postgres://***@db:5432/shop."),
        ("'redis://:p@s/s#w@cache'", "'redis://***@cache'"),
        ("nats://a:b@one:4222,nats://t0ken@two", "nats://***@one:4222,nats://***@two"),
        ("nats://one,nats://a:b@two", "nats://one,nats://***@two"),
        ("GET /v1?q=tea&api_key=abc&page=2 failed", "GET /v1?q=tea&api_key=***&page=2 failed"),
        ("postgres://db/shop?password=abc.", "postgres://db/shop?password=***."),
        ("https://registry:443/@scope/name, ann@example.com", None),
        ('{"url":"http://shop:80","mail":"ann@example.com"}', None),
        ("http://[::1]:80/a@b http://shop:80?to=ann@example.com", None),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(text, scrubbed):
    scrub = Scrubber()
    assert scrub(text) == scrub(scrub(text)) == (scrubbed or text)


@pytest.mark.parametrize("piece", ["://", "://a:", "://a:b", "?", "?key", "?key=.", "&" + "a" * 50, "@", "a"])
def test_time_grows_with_the_text(piece):
    started = time.process_time()
    Scrubber()("x://" + piece * (500_000 // len(piece)))
    assert time.process_time() - started < 5


HOLDERS = {
    "nats password": lambda key: Settings(user="ann", password=key),
    "nats token": lambda key: Settings(token=key),
    "nats url": lambda key: Settings(url=f"nats://one,nats://ann:{key}@two"),
    "nats url with a token": lambda key: Settings(url=f"{key}@one"),
    "model key": lambda key: create_llm("openai:m", api_key=key),
    "model header": lambda key: create_llm("openai:m", base_url=LOCAL, headers={"X-Auth": f"Token {key}"}),
    "embedder": lambda key: OpenAIEmbedder(api_key=key),
    "store": lambda key: PostgresStorage(f"postgres://ann:{key}@127.0.0.1:1/shop"),
    "mcp header": lambda key: MCPServer(url=LOCAL, headers={"Authorization": f"Bearer {key}"}),
    "mcp query": lambda key: MCPServer(url=f"{LOCAL}/mcp?key={key}"),
    "mcp variable": lambda key: MCPServer("serve", env={"SHOP_KEY": key}),
    "mcp flag": lambda key: MCPServer("serve", ["--token", key]),
    "mcp joined flag": lambda key: MCPServer("serve", [f"--api-key={key}"]),
    "search": lambda key: create_web_search(brave_api_key=key),
    "otlp": lambda key: OTLP(LOCAL, headers={"api-key": key}),
    "langfuse": lambda key: Langfuse(public_key="public", secret_key=key),
    "langsmith": lambda key: LangSmith(api_key=key),
    "remote agent": lambda key: Peer(None, URL(LOCAL), key, None),
    "jwt": JWT,
    "bridge key": lambda key: Authenticator(None, {"ann": key}, (), None),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_credential_that_the_library_is_given_is_masked(make, secret):
    assert secret in stored(ValueError(f"refused {secret}"))
    _holder = make(secret)
    assert Failure.of(ValueError(f"refused {secret}")).message == "refused ***"


def test_a_secret_is_forgotten_with_its_holder(secret):
    hide(Holder(), secret)
    gc.collect()
    assert Scrubber()(secret) == secret


def test_the_environment_s_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("STRIPE_API_KEY", "sk_live_123")
    monkeypatch.setenv("DATABASE_URL", "postgres://shopkeeper:open%2Fsesame@db")
    monkeypatch.setenv("SORT_KEY", "created_at")
    assert Scrubber()("sk_live_123 open/sesame shopkeeper created_at") == "*** *** shopkeeper created_at"


def test_a_secret_is_masked_however_it_is_quoted():
    password = "pä ss\\/1"
    hide(holder := Holder(), urls=[f"http://ann:{quote(password, safe='')}@shop"])
    basic = base64.b64encode(f"ann:{password}".encode()).decode()
    assert Scrubber()(f"{password} {password!r} {quote(password)} {basic}") == "*** '***' *** ***"
    del holder


def test_a_stand_in_for_a_key_changes_no_error():
    _llm = create_llm("openai:m", base_url=LOCAL, api_key="ollama", headers={"Accept": "application/json"})
    assert Scrubber()(text := "ollama wants application/json") == text


def test_every_part_of_an_exception_is_scrubbed(held):
    error = OSError(2, f"refused {held}", held)
    error.body, error.sent = {held: [(held.encode(),)]}, "x" * (MAX_TEXT // 2 - 20) + held + "x" * MAX_TEXT
    error.add_note(held)
    assert held[:10] not in stored(error)
    again = Failure.of(error).exception()
    assert (type(again), again.filename, again.body) == (FileNotFoundError, "***", {"***": [(b"***",)]})


def test_what_is_named_like_a_secret_is_masked_unless_the_message_shows_it(secret):
    error = ValueError("Unexpected 'while'.")
    error.token, error.api_key, error.key, error.max_tokens = "while", secret, "row", 5
    error.headers, error.pairs = {"Authorization": secret, "Retry-After": "3"}, [("Set-Cookie", secret)]
    assert secret not in stored(error)
    again = Failure.of(error).exception()
    assert (again.token, again.key, again.max_tokens, again.headers["Retry-After"]) == ("while", "row", 5, "3")


def test_a_misspelt_name_does_not_store_the_object(secret):
    assert secret not in stored(AttributeError("no such name", name="x", obj={"login": secret}))


def call_the_service(key):
    error = OSError(f"GET /{key} failed")
    error.add_note(key)
    raise error


def mask(key, how):
    try:
        call_the_service(key)
    except OSError as error:
        if how == "from":
            raise RuntimeError("It is down.") from error
        if how == "from None":
            raise RuntimeError("It is down.") from None
        if how == "from a group":
            raise RuntimeError("It is down.") from ExceptionGroup(key, [error])
        raise RuntimeError("It is down.")  # noqa: B904


@pytest.mark.parametrize("how", ["alone", "from", "from None", "from a group"])
def test_a_masked_error_leaves_only_its_frames(secret, how):
    with pytest.raises(RuntimeError) as raised:
        mask(secret, how)
    for error in raised.value, ExceptionGroup("both", [KeyError("first"), raised.value]):
        traceback = Failure.of(error).traceback
        assert secret not in stored(error) and "RuntimeError: It is down." in traceback
        assert ("in call_the_service" in traceback) == (how != "from None")


def test_a_long_or_circular_chain_is_stored():
    first = error = ValueError("first")
    for _ in range(5000):
        error, error.__cause__ = ValueError("next"), error
    first.__cause__ = error
    assert Failure.of(error).traceback.endswith("ValueError: next\n")


async def test_no_secret_reaches_the_model_the_journal_or_the_log(client, serve, held, tmp_path, caplog):
    masked, password = uuid.uuid4().hex, uuid.uuid4().hex

    def connect():
        raise ConnectionError(f"amqp://ann:{password}@queue refused {held}")

    llm = MockLLM([{"type": "tool_call", "tool": "connect", "args": {}}, "Sorry."])
    agent = Agent("shop", llm=llm, tools=[connect])
    agent.on_abort(lambda task_id, results: connect())

    @agent.handler
    async def handle(task, run):
        await run.infer("Connect.")
        await run.step("call", mask, masked, "alone")

    await serve(agent)
    task = await client.send_task("shop", "go")
    everything = repr([task, llm.calls, [event async for event in client.events(task.id)], caplog.text])
    assert "amqp://***@queue refused ***" in repr(llm.calls) and "amqp://***@queue refused ***" in caplog.text
    assert not [each for each in (held, masked, password) if each in everything]


def test_logs_scrubs_the_program_s_own_lines_too(held, tmp_path):
    with Log(tmp_path / "log"):
        logging.getLogger("shop").error("refused %s", held, exc_info=ValueError(held))
        log().warning("it failed", cause=held)
    text = (tmp_path / "log").read_text()
    assert held not in text and text.count("***") == 3


@pytest.mark.parametrize(
    "text",
    [
        r"https:\/\/ann:SECRET@host\/path",
        "https://host/?next=https%3A%2F%2Fann%3ASECRET%40host",
        "https://host/?a=1&amp;token=SECRET",
        "https://host/#access_token=SECRET",
        "jdbc:sqlserver://host;password=SECRET",
    ],
)
def test_a_url_is_scrubbed_however_it_is_quoted(text):
    assert "SECRET" not in (scrubbed := Scrubber()(text))
    assert "host" in scrubbed
