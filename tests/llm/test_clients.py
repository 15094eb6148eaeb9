"""The user's own SDK client, with its own address and login."""

import base64
import json
import struct
import traceback
from binascii import crc32

import anthropic
import openai
import pytest
from aiohttp import web

from protolink_bus.errors import ModelError, UsageError
from protolink_bus.llm import create_llm
from tests.llm.fakes import ADD, Say, answered, asking, chat_events, error, messages_events, responses_events
from tests.llm.test_quirks import THINKING, THOUGHT
from tests.web_server import serve

SAY = Say("Adding.", [("add", '{"a": 1}')])


def sse(events):
    text = "".join(f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in events)
    return web.Response(text=text, content_type="text/event-stream")


def aws_frame(event):
    fields = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(k)]) + k + b"\7" + struct.pack(">H", len(v)) + v for k, v in fields.items())
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", crc32(frame)) + headers + payload
    return frame + struct.pack(">I", crc32(frame))


def azure(url, token):
    return openai.AsyncAzureOpenAI(azure_endpoint=url, api_version="v9", azure_ad_token_provider=token)


@pytest.mark.parametrize(
    ("provider", "events", "path"),
    [
        ("openai", responses_events, "/openai/responses"),
        ("openai-compatible", chat_events, "/openai/deployments/mine/chat/completions"),
    ],
)
async def test_azure_logs_in_anew_for_each_call(provider, events, path):
    async def api(request):
        return sse(events(SAY))

    async with serve(api) as server, azure(server.url, iter(["token-1", "token-2"]).__next__) as client:
        llm = create_llm(provider, "mine", client=client, headers={"X-Team": "a"})
        for _ in range(2):
            assert (await llm.respond(asking("Add.", ADD))).message.tool_calls[0].args == {"a": 1}
            await llm.aclose()
        assert not client.is_closed()
    assert [each.headers["Authorization"] for each in server.seen] == ["Bearer token-1", "Bearer token-2"]
    assert (server.seen[0].path_qs, server.seen[0].headers["X-Team"]) == (f"{path}?api-version=v9", "a")


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
async def test_claude_on_another_cloud(cloud):
    bodies = []

    async def api(request):
        bodies.append(await request.json())
        events = [*THINKING, *messages_events(SAY)]
        if cloud == "vertex":
            return sse(events)
        return web.Response(body=b"".join(map(aws_frame, events)), content_type="application/vnd.amazon.eventstream")

    async with serve(api) as server:
        if cloud == "bedrock":
            login = {"aws_access_key": "AKIDTEST", "aws_secret_key": "made-up-secret", "aws_region": "eu-west-1"}
            client = anthropic.AsyncAnthropicBedrock(base_url=server.url, **login)
            path, authorization = "/model/claude/invoke-with-response-stream", "AWS4-HMAC-SHA256 Credential=AKIDTEST/"
        else:
            client = anthropic.AsyncAnthropicVertex(base_url=server.url, region="r", project_id="p", access_token="t")
            path, authorization = "/projects/p/locations/r/publishers/anthropic/models/claude:streamRawP", "Bearer t"
        async with client:
            llm, request = create_llm("anthropic:claude", client=client), asking("Add.", ADD)
            reply = await llm.respond(request)
            await llm.respond(answered(request, reply))
    assert (reply.message.content, reply.message.tool_calls[0].args, reply.input_tokens) == ("Adding.", {"a": 1}, 11)
    assert server.seen[0].path.startswith(path) and server.seen[0].headers["Authorization"].startswith(authorization)
    assert "cache_control" not in bodies[1] and "cache_control" in bodies[1]["messages"][-1]["content"][-1]
    assert bodies[1]["messages"][1]["content"][0] == THOUGHT


async def test_a_clients_retries_and_redirects_are_off_and_its_token_stays_secret():
    token = "eyJ" + "hbGc.e30.c2ln"
    script = [error(503, f"Bad {token}"), web.Response(status=307, headers={"Location": "/elsewhere"})]

    async def api(request):
        return script.pop(0)

    async with serve(api) as server, azure(server.url, lambda: token) as client:
        for status in "503", "307":
            with pytest.raises(ModelError, match=status) as raised:
                await create_llm("openai", client=client).respond(asking())
            assert token not in "".join(traceback.format_exception(raised.value))
    assert len(server.seen) == 2


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda url: azure(url, lambda: "made-up-1"),
        lambda url: openai.AsyncAzureOpenAI(azure_endpoint=url, api_version="v9", azure_ad_token="made-up-2"),
        lambda url: openai.AsyncOpenAI(base_url=url, api_key="k", default_headers={"X-Api-Key": "made-up-3"}),
        lambda url: openai.AsyncOpenAI(base_url=url, api_key="k", default_query={"key": "made-up-4"}),
        lambda url: anthropic.AsyncAnthropic(base_url=url, api_key="k", default_headers={"X-Auth": "made-up-5"}),
    ],
)
async def test_what_a_client_sent_to_log_in_is_masked(make, in_stream):
    async def api(request):
        [secret] = [
            each.split()[-1] for each in [*request.headers.values(), *request.query.values()] if "made-" in each
        ]
        said = f"Bad {secret} for {request.headers['Accept']}"
        return sse([{"type": "error", "error": {"message": said}}]) if in_stream else error(401, said)

    async with serve(api) as server, make(server.url) as client:
        llm = create_llm(type(client).__module__.partition(".")[0], client=client)
        with pytest.raises(ModelError, match=r"Bad \[hidden\] for application/json") as raised:
            await llm.respond(asking())
    assert "made-up" not in "".join(traceback.format_exception(raised.value))


async def test_a_login_that_fails_says_why(fake):
    def log_in():
        raise RuntimeError("Run az login.")

    async with azure(fake.url, log_in) as client:
        with pytest.raises(ModelError, match="Run az login"):
            await create_llm("openai", client=client).respond(asking())


@pytest.mark.parametrize(
    ("provider", "make", "options", "words"),
    [
        ("openai", lambda: openai.OpenAI(api_key="k"), {}, "Async clients, not a OpenAI"),
        ("openai", lambda: openai.AsyncOpenAI, {}, "not the class AsyncOpenAI"),
        ("anthropic", lambda: openai.AsyncOpenAI(api_key="k"), {}, "anthropic package"),
        ("openai", lambda: openai.AsyncOpenAI(api_key="k"), {"api_key": "other"}, "its own api_key"),
        ("ollama", object, {}, "takes no client"),
    ],
)
def test_a_client_that_cannot_work_is_named_at_once(provider, make, options, words):
    with pytest.raises(UsageError, match=words):
        create_llm(provider, client=make(), **options)
