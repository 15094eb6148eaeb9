import asyncio
import base64
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from protolink_bus import Agent, AgentClient, RunContext, Task
from protolink_bus.errors import UsageError
from protolink_bus.telemetry import OTLP, Langfuse, LangSmith, TraceFile, exporter, feed, long_waits, otlp, protobuf
from tests.proxy import proxy_to
from tests.telemetry import crew as script
from tests.telemetry.crew import OUTLINE, crew

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_a_tree_is_one_trace_with_no_content(serve, client, collector):
    worker = await serve(*crew(), sinks=[OTLP(collector.url)])
    await client.ask("lead", "PRIVATE prompt", context=RunContext(session_id="s1"))
    await worker.stop()
    assert collector.outline() == OUTLINE
    assert len({span.trace for span in collector.spans}) == 1
    assert all(span.start <= span.end for span in collector.spans)
    assert b"PRIVATE" not in collector.raw
    chat = collector.named("chat mock")[0].attributes
    assert chat["gen_ai.usage.input_tokens"] > 0
    assert (chat["gen_ai.operation.name"], chat["gen_ai.conversation.id"]) == ("chat", "s1")


async def test_every_span_names_its_tenant_and_keeps_its_conversation_apart(serve, client, collector):
    worker = await serve(*crew(), sinks=[OTLP(collector.url)])
    await client.ask("lead", "Go", context=RunContext(session_id="s1", tenant="acme"))
    await worker.stop()
    assert collector.outline() == OUTLINE
    assert {span.attributes["protolink.tenant"] for span in collector.spans} == {"acme"}
    assert collector.named("chat mock")[0].attributes["session.id"] == "acme/s1"


async def test_payloads_go_only_to_the_exporter_that_asks(serve, client, collector, tmp_path):
    file = TraceFile(tmp_path / "new" / "traces.jsonl", max_traces=1)
    worker = await serve(*crew(), sinks=[OTLP(collector.url, capture_payloads=True), file])
    for _ in range(2):
        await client.ask("lead", "PRIVATE prompt")
    await worker.stop()
    tool = collector.named("execute_tool unlock")[0].attributes
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"code": "PRIVATE code"}
    assert tool["gen_ai.tool.call.result"] == "PRIVATE gold"
    [message] = json.loads(collector.named("invoke_agent lead")[0].attributes["gen_ai.input.messages"])
    assert message == {"role": "user", "parts": [{"type": "text", "content": "PRIVATE prompt"}]}
    text = file.path.read_text()
    assert {json.loads(line)["span_id"] for line in text.splitlines()} == {span.id for span in collector.spans}
    assert "PRIVATE" not in text
    assert [len(spans) for spans in file.traces.values()] == [8]
    assert file.path.stat().st_mode & 0o077 == 0


async def test_an_errors_message_is_content_too(serve, client, collector):
    def fail() -> None:
        raise ValueError("PRIVATE")

    worker = await serve(Agent("a", tools=[fail]), sinks=[OTLP(collector.url)])
    await client.send_task("a", Task.create_tool_call("fail"))
    await worker.stop()
    assert [(span.error, span.attributes["error.type"]) for span in collector.spans] == [("ValueError",) * 2] * 2
    assert b"PRIVATE" not in collector.raw


async def test_an_errors_attributes_are_not_sent_even_with_payloads(serve, client, collector):
    def fail() -> None:
        raise subprocess.CalledProcessError(3, "make", stderr="PRIVATE")

    worker = await serve(Agent("a", tools=[fail]), sinks=[OTLP(collector.url, capture_payloads=True)])
    await client.send_task("a", Task.create_tool_call("fail"))
    await worker.stop()
    assert b"exit status 3" in collector.raw and b"PRIVATE" not in collector.raw


@pytest.mark.parametrize(
    ("given", "parent"),
    [
        (TRACE, ""),
        ("4BF92F35-77B3-4DA6-A3CE-929D0E0E4736", ""),
        (f"00-{TRACE}-00f067aa0ba902b7-01", "00f067aa0ba902b7"),
    ],
)
async def test_a_callers_trace_is_joined(serve, client, collector, given, parent):
    worker = await serve(*crew(), sinks=[OTLP(collector.url)])
    await client.ask("lead", "Go", context=RunContext(trace_id=given))
    await worker.stop()
    assert {span.trace for span in collector.spans} == {TRACE}
    assert collector.outline(parent) == OUTLINE


async def test_three_processes_that_are_killed_still_make_one_trace(nats, collector, until):
    environment = os.environ | {
        "NATS_URL": nats["url"],
        "PROTOLINK_NAMESPACE": nats["namespace"],
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
    }
    with ExitStack() as stack:

        def start():
            processes = []
            for name in "lead", "clerk", "vault":
                process = stack.enter_context(
                    subprocess.Popen([sys.executable, script.__file__, name], env=environment)
                )
                stack.callback(process.kill)
                processes.append(process)
            return processes

        async with AgentClient(**nats) as client:

            async def all_up():
                return len(await client.discover()) == 3

            first = start()
            await until(all_up, 60)
            waiting = await client.send_task("lead", "Go", context=RunContext(trace_id=TRACE))
            for process in first:
                process.kill()
                process.wait()
            start()
            await client.approve(waiting.requests[0].id)
            assert (await client.wait(waiting.id, until_end=True)).state == "completed"
        await until(lambda: len(collector.spans) >= 9)
    assert repr(collector.outline()) == repr(OUTLINE).replace(
        "'execute_tool unlock'", "('execute_tool unlock', ['approval'])"
    )
    assert {span.trace for span in collector.spans} == {TRACE}
    [root], [approval] = collector.named("invoke_agent lead"), collector.named("approval")
    assert "task.resumed" in root.events
    assert root.start < approval.start < approval.end < root.end
    assert approval.attributes["protolink.verdict"] == "approve"


async def test_a_collector_that_hangs_holds_up_no_task_and_no_other_exporter(
    serve, client, collector, until, tmp_path, monkeypatch
):
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", 0.1)
    collector.status, file = None, TraceFile(tmp_path / "traces.jsonl", max_traces=100)
    await serve(*crew(), sinks=[OTLP(collector.url), file])
    await client.ask("lead", "Go")
    await until(lambda: collector.requests)
    await asyncio.gather(*(client.ask("lead", "Go") for _ in range(5)))
    await until(lambda: len(file.traces) == 6)
    assert not collector.spans


async def test_spans_wait_for_a_collector_to_come_back(serve, client, collector, until):
    collector.status = 503
    await serve(*crew(), sinks=[OTLP(collector.url)])
    await client.ask("lead", "Go")
    await until(lambda: collector.requests)
    collector.status = 200
    await until(lambda: collector.outline() == OUTLINE)


async def test_large_payloads_are_cut_and_split_among_requests(serve, client, collector):
    agent = Agent("a")

    @agent.tool
    def echo(text: str) -> str:
        return text

    @agent.handler
    async def repeat(task, run):
        for _ in range(40):
            await run.tool("echo", text="x" * 50_000)

    worker = await serve(agent, sinks=[OTLP(collector.url, capture_payloads=True)])
    await client.ask("a", "Go")
    await worker.stop()
    assert len(collector.named("execute_tool echo")) == 40
    assert len(collector.requests) > 1


async def test_feed_misses_nothing_and_goes_on_where_it_stopped(serve, client, collector, until, monkeypatch):
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", 0.01)
    await serve(*crew())
    await client.ask("lead", "Go")
    collector.status = 401
    feeding = asyncio.create_task(feed(client, "traces", OTLP(collector.url)))
    await until(lambda: collector.requests)
    feeding.cancel()
    await asyncio.wait([feeding])
    collector.status = 200
    for _ in range(2):
        await feed(client, "traces", OTLP(collector.url), follow=False)
        assert collector.outline() == OUTLINE
    assert list(await client.consumers()) == ["traces"]


async def test_presets_sign_in_and_never_get_another_collectors_headers(serve, client, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{collector.url}/own/?key=k")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-own=a%20b, x-more=c=")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
    monkeypatch.setenv("LANGSMITH_API_KEY", "ls-key\n")
    sinks = [
        OTLP(),
        Langfuse(public_key="pk", secret_key="sk", host=collector.url),
        LangSmith(project_name="demo", host=collector.url),
    ]
    worker = await serve(*crew(), sinks=sinks)
    await client.ask("lead", "Go")
    await worker.stop()
    headers = {request.path: request.headers for request in collector.requests}
    own, langfuse, langsmith = (headers[f"/{path}/v1/traces"] for path in ("own", "api/public/otel", "otel"))
    assert "/own/v1/traces?key=k" in [request.path_qs for request in collector.requests]
    assert (own["x-own"], own["x-more"]) == ("a b", "c=")
    assert base64.b64decode(langfuse["Authorization"].removeprefix("Basic ")) == b"pk:sk"
    assert (langsmith["x-api-key"], langsmith["Langsmith-Project"]) == ("ls-key", "demo")
    assert "x-own" not in langfuse and "x-own" not in langsmith
    assert {span.attributes.get("langsmith.span.kind") for span in collector.named("chat mock")} == {None, "llm"}
    assert collector.resource["service.name"] == "shop"


async def test_a_wrong_set_up_is_named_at_the_start(serve, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="LANGFUSE_PUBLIC_KEY"):
        Langfuse()
    with pytest.raises(UsageError, match="URL such as"):
        OTLP("localhost:4318")
    with pytest.raises(UsageError, match="Cannot write"):
        await serve(Agent("a"), sinks=[TraceFile(tmp_path)])
    with pytest.raises(UsageError, match="Keep one"):
        OTLP("http://me:secret@127.0.0.1:4318", headers={"Authorization": "Bearer secret"})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Basic secret==")
    with pytest.raises(UsageError, match="name=value") as caught:
        OTLP()
    assert "secret" not in str(caught.value)


@pytest.mark.usefixtures("no_proxy_variables")
@pytest.mark.parametrize(("no_proxy", "proxied"), [("elsewhere.test", True), ("127.0.0.1", False)])
async def test_the_proxy_variables_are_obeyed(serve, client, collector, monkeypatch, tmp_path, no_proxy, proxied):
    (tmp_path / "netrc").write_text("default login me password for-something-else")
    async with proxy_to(collector.url) as proxy:
        for name, value in {"ALL_PROXY": proxy.url, "NO_PROXY": no_proxy, "NETRC": str(tmp_path / "netrc")}.items():
            monkeypatch.setenv(name, value)
        worker = await serve(*crew(), sinks=[OTLP(collector.url)])
        await client.ask("lead", "Go")
        await worker.stop()
    assert collector.outline() == OUTLINE
    assert set(proxy.requests) == ({f"POST {collector.url}/v1/traces"} if proxied else set())
    assert "Authorization" not in collector.requests[0].headers


async def test_retry_after_is_obeyed_even_in_a_hurry_and_nothing_goes_twice(serve, client, collector, monkeypatch):
    monkeypatch.setattr(protobuf, "REQUEST_BYTES", 1)
    await serve(*crew())
    await client.ask("lead", "Go")
    collector.busy = [None, None, "1"]
    await feed(client, "traces", OTLP(collector.url), follow=False)
    assert collector.times[3] - collector.times[2] >= 0.99
    assert collector.outline() == OUTLINE


def boss():
    """Has the crew do its work, and then waits for a person."""
    agent = Agent("boss")

    @agent.handler
    async def delegate(task, run):
        await run.call("lead", "PRIVATE prompt")
        return await run.ask("Is that all?")

    return agent


WITH_BOSS = [("invoke_agent boss", [("invoke_agent lead", OUTLINE), "question"])]


@pytest.fixture
def long_wait(client, collector, until, monkeypatch):
    """Runs the boss, with a back end that has dropped the spans without a parent by the time of the reply."""
    monkeypatch.setattr(long_waits, "LONG_WAIT", timedelta(0))

    async def run(meanwhile=None):
        task = await client.send_task("boss", "Go")
        if meanwhile:
            await meanwhile()
        await until(lambda: collector.named("invoke_agent lead"))
        collector.spans.clear()
        collector.raw = b""
        await client.reply(task.id, "Yes.")
        await client.wait(task.id)

    return run


async def test_a_long_wait_loses_no_span(serve, client, collector, long_wait, tmp_path):
    crews = await serve(*crew(), sinks=[OTLP(collector.url)])
    file = TraceFile(tmp_path / "traces.jsonl")
    worker = await serve(boss(), sinks=[OTLP(collector.url, capture_payloads=True), file], linger=0)
    await long_wait(crews.stop)
    await worker.stop()
    assert collector.outline() == WITH_BOSS
    assert b"Yes." in collector.raw and b"PRIVATE" not in collector.raw  # the crew's worker has not allowed that
    assert len(file.path.read_text().splitlines()) == 3  # a file drops nothing, so it gets nothing twice


async def test_a_named_consumer_sends_it_again_with_payloads_for_its_agents_only(serve, client, collector, long_wait):
    def export():
        sink = OTLP(collector.url, capture_payloads=True, agents=["boss", "lead", "clerk"])
        return feed(client, "traces", sink, follow=False)

    await serve(boss(), *crew())
    await long_wait(export)
    await export()
    assert len(collector.named("chat mock")) == 2 and b"PRIVATE answer" in collector.raw
    assert not collector.named("execute_tool unlock")


async def test_after_a_short_wait_nothing_is_sent_twice(serve, client, collector):
    worker = await serve(boss(), *crew(), sinks=[OTLP(collector.url)], linger=0)
    task = await client.send_task("boss", "Go")
    await client.reply(task.id, "Yes.")
    await client.wait(task.id)
    await worker.stop()
    assert collector.outline() == WITH_BOSS


async def test_langsmith_gets_old_spans_within_its_day_and_with_their_true_times(serve, client, collector, monkeypatch):
    later = datetime.now(UTC) + timedelta(days=90)
    monkeypatch.setattr(otlp, "now", lambda: later)
    worker = await serve(*crew(), sinks=[LangSmith(api_key="key", host=collector.url)])
    task = await client.send_task("lead", "Go")
    await worker.stop()
    assert all((later - timedelta(days=1)).timestamp() < each.start / 1e9 <= each.end / 1e9 for each in collector.spans)
    [root] = collector.named("invoke_agent lead")
    assert datetime.fromisoformat(root.attributes["langsmith.metadata.ended_at"]) == task.updated_at
    assert all(root.start <= each.start and each.end <= root.end for each in collector.spans)
