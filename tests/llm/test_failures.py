"""Errors, retries and keys."""

import socket
import time
import traceback
from email.utils import formatdate

import pytest
from aiohttp import web

from protolink_bus.errors import ModelError, UsageError
from protolink_bus.llm import ContextOverflowError, RetryPolicy, create_llm
from tests.llm.fakes import WIRE_APIS, Say, asking, error

every_api = pytest.mark.parametrize("api", WIRE_APIS)


async def failure(llm):
    with pytest.raises(ModelError) as raised:
        await llm.respond(asking())
    return raised.value


@every_api
async def test_each_status_takes_one_request_and_says_whether_to_retry(fake, model, api):
    llm = model(api)
    statuses = {400: False, 401: False, 402: False, 404: False, 408: True, 429: True, 500: True, 529: True}
    for status, retryable in statuses.items():
        fake.script = [error(status, "the cause", {"Retry-After": "600"})]
        raised = await failure(llm)
        assert (raised.retryable, raised.retry_after) == (retryable, 600 if retryable else None)
        assert str(status) in str(raised) and "the cause" in str(raised)
    assert len(fake.bodies) == len(statuses)


async def test_the_forms_of_retry_after(fake, model):
    llm = model("gemini")
    listed = [{"error": {"code": 429, "message": "Slow down.", "details": [{"retryDelay": "37s"}]}}]
    fake.script = [
        error(429, "", {"retry-after-ms": "1500"}),
        web.json_response(listed, status=429),
        error(429, "", {"Retry-After": "soon"}),
        error(429, "", {"Retry-After": "inf"}),
        error(429, "", {"Retry-After": formatdate(time.time() + 1000, usegmt=True)}),
    ]
    *waits, dated = [(await failure(llm)).retry_after for _ in range(5)]
    assert waits == [1.5, 37, None, None] and 800 < dated <= 1000


@pytest.mark.parametrize(
    ("provider", "entry"),
    [
        ("openai", error(429, "the cause", code="insufficient_quota")),
        ("openai", [{"type": "error", "code": "invalid_prompt", "message": "the cause"}]),
        ("openrouter", error(200, "the cause", code=402)),
        ("anthropic", [{"type": "error", "error": {"type": "invalid_request_error", "message": "the cause"}}]),
        ("ollama", web.Response(status=403, text="the cause")),
    ],
)
async def test_what_waiting_does_not_cure(fake, model, provider, entry):
    fake.script = [entry]
    raised = await failure(model(provider))
    assert not raised.retryable and "the cause" in str(raised)


@pytest.mark.parametrize(
    ("provider", "entry"),
    [
        ("openai", error(400, "Too long.", code="context_length_exceeded")),
        ("anthropic", error(400, "prompt is too long: 200001 tokens > 200000 maximum")),
        ("vllm", error(400, "This model's maximum context length is 4096 tokens.")),
        ("vllm", error(400, "The decoder prompt (length 5951) is longer than the maximum model length of 4096.")),
        ("lmstudio", [{"error": {"message": "However, the model is loaded with context length of only 4096 tokens"}}]),
        ("lmstudio", error(400, "The number of tokens to keep is greater than the context length")),
    ],
)
async def test_an_overlong_conversation_has_its_own_error(fake, model, provider, entry):
    fake.script = [entry]
    assert isinstance(await failure(model(provider)), ContextOverflowError)


@every_api
async def test_a_server_that_is_down_is_named(model, api):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        raised = await failure(model(api, base_url=f"http://user:hunter2@{address}"))
    assert raised.retryable and address in str(raised) and "hunter2" not in str(raised)


@every_api
async def test_no_secret_is_in_an_error(fake, model, api):
    key, token = "sk-secret", "team-token"
    fake.script = [error(401, f"Bad key {key} or {token}")]
    llm = model(api, api_key=f"{key}\n", headers={"X-Team": token})
    shown = "".join(traceback.format_exception(await failure(llm))) + repr(llm)
    assert "Bad key" in shown and key not in shown and token not in shown
    assert (fake.headers[0].getall("Authorization"), fake.headers[0]["X-Team"]) == ([f"Bearer {key}"], token)


@every_api
async def test_an_authorization_header_replaces_the_placeholder(fake, model, api):
    await model(api, headers={"Authorization": "Basic abcd"}).respond(asking())
    assert fake.headers[0].getall("Authorization") == ["Basic abcd"]


@pytest.mark.parametrize("provider", [*WIRE_APIS, "deepseek"])
async def test_nothing_from_the_environment_goes_to_another_url(fake, model, monkeypatch, provider):
    for name in ("OPENAI", "ANTHROPIC", "OLLAMA", "DEEPSEEK"):
        monkeypatch.setenv(f"{name}_API_KEY", "private")
        monkeypatch.setenv(f"{name}_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "private")
    await model(provider).respond(asking())
    assert "private" not in str(fake.headers[0])


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_the_environments_key_goes_to_the_environments_url(fake, model, monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "sk-mine")
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", fake.url)
    await model(provider, base_url=None).respond(asking())
    assert fake.headers[0]["Authorization"] == "Bearer sk-mine"


@every_api
async def test_a_redirect_is_not_followed(fake, model, api):
    fake.script = [web.Response(status=307, headers={"Location": f"{fake.url}/v1/responses"})]
    raised = await failure(model(api))
    assert "307" in str(raised) and not raised.retryable and len(fake.bodies) == 1


async def test_a_missing_key_is_named_before_any_request(monkeypatch):
    llm = create_llm("anthropic")
    monkeypatch.setattr(llm, "_connect", lambda: pytest.fail("It tried to connect."))
    assert "ANTHROPIC_API_KEY" in str(await failure(llm))


def test_a_key_that_no_header_can_hold_is_refused_unquoted():
    with pytest.raises(UsageError, match="api_key") as raised:
        create_llm("openai", api_key="sk-one\nsk-two")
    assert "sk-" not in str(raised.value)


@pytest.mark.parametrize("option", ["timeout", "max_parse_failures", "model_params", "context_window"])
def test_an_option_of_the_wrong_type_is_named_at_once(option):
    with pytest.raises(UsageError, match=option):
        create_llm("ollama", **{option: "5"})


def test_retry_policy():
    policy, busy = RetryPolicy(max_attempts=6, max_delay=3, deadline=100), ModelError("", retryable=True)
    assert [policy.delay(busy, attempt, 0) for attempt in range(1, 7)] == [0.5, 1, 2, 3, 3, None]
    assert policy.delay(ModelError(""), 1, 0) is None
    limited = ModelError("", retryable=True, retry_after=60)
    assert [policy.delay(limited, 1, waited) for waited in (0, 40, 41)] == [60, 60, None]


@pytest.mark.parametrize(
    ("provider", "event", "retryable"),
    [
        ("vllm", {"error": {"message": "the cause", "code": "400"}}, False),
        ("vllm", {"object": "error", "message": "the cause", "code": 400}, False),
        ("vllm", {"error": {"message": "the cause", "type": "BadRequestError"}}, False),
        ("vllm", {"error": {"message": "the cause", "code": "content_filter", "type": None}}, False),
        ("vllm", {"error": {"message": "the cause", "type": "server_error", "code": None}}, True),
        ("vllm", {"error": {"message": "the cause"}}, True),
        ("gemini", {"error": {"message": "the cause", "status": "INVALID_ARGUMENT"}}, False),
        ("gemini", {"error": {"message": "the cause", "status": "RESOURCE_EXHAUSTED"}}, True),
        (
            "openrouter",
            {"choices": [{"finish_reason": "error", "error": {"code": 403, "message": "the cause"}}]},
            False,
        ),
        (
            "openai",
            {"type": "response.failed", "response": {"error": {"code": "invalid_image", "message": "the cause"}}},
            False,
        ),
        ("openai", {"type": "error", "code": "rate_limit_exceeded", "message": "the cause"}, True),
        ("anthropic", {"type": "error", "error": {"type": "validationException", "message": "the cause"}}, False),
        ("anthropic", {"type": "error", "error": {"type": "api_error", "message": "the cause"}}, True),
        ("ollama", {"error": "the cause", "status": 400}, False),
    ],
)
async def test_an_error_in_a_stream_is_retried_only_if_it_may_pass(fake, model, provider, event, retryable):
    fake.script = [Say("Never said.", before=[event])]
    raised = await failure(model(provider))
    assert raised.retryable == retryable and "the cause" in str(raised)


async def test_a_missing_ollama_model_says_how_to_pull_it(fake, model):
    fake.script = [web.json_response({"error": "model 'm' not found"}, status=404), web.Response(status=404, text="no")]
    assert "`ollama pull m`" in str(await failure(model("ollama")))
    assert "pull" not in str(await failure(model("ollama")))
