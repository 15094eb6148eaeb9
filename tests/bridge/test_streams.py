import asyncio
import contextlib
import json

import aiohttp
import pytest

from protolink_bridges import Bridge
from protolink_bus import Agent, Message, MockLLM, Task
from protolink_bus.flows import Pipeline, Step
from tests.bridge import crew
from tests.bridge.calling import Caller, Refused, Screen, message, state, text
from tests.bridge.crew import STORY, GatedLLM

HALF = STORY[: len(STORY) // 2]


def halfway(screen):
    return screen.result == HALF


async def test_tokens_arrive_before_the_model_has_finished(expose):
    call = await expose(Agent("teller", llm=(llm := GatedLLM())))
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates, halfway)
        assert screen.states == ["submitted", "working"]
        llm.gate.set()
        rest = [each async for each in updates]
    chunks = [each["artifactUpdate"] for each in rest[:-1]]
    assert all(each["append"] for each in chunks) and chunks[-1]["lastChunk"]
    for update in rest:
        screen.show(update)
    assert (screen.result, screen.states[-1]) == (STORY, "completed")


def chunks_of_result(updates):
    artifacts = (each["artifactUpdate"]["artifact"] for each in updates if "artifactUpdate" in each)
    return [text(each) for each in artifacts if each["artifactId"] == "result"]


@pytest.mark.parametrize("options", [{}, {"name": "inner", "never_calls": ["nobody"]}], ids=["in line", "own task"])
async def test_a_flow_streams_its_last_step_and_no_draft(expose, options):
    drafter, teller = Agent("drafter", llm=MockLLM(["A draft."])), Agent("teller", llm=(llm := GatedLLM()))
    call = await expose(Pipeline([drafter, Pipeline([drafter, teller], **options)], name="tale"))
    screen, seen = Screen(), []
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        async for update in updates:
            seen.append(update)
            screen.show(update)
            if halfway(screen):
                llm.gate.set()
    assert (screen.result, screen.states[-1]) == (STORY, "completed")
    assert "A draft." not in str([seen, await call("GetTask", id=screen.id)])


async def test_a_draft_that_a_flow_refuses_never_reaches_the_caller(expose):
    drafter = Agent("drafter", llm=MockLLM(["A draft."]))

    def check(draft, run):
        run.artifact("Checked.", "report")
        raise ValueError

    call = await expose(Pipeline([drafter, check], name="checked"))
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates)
    assert (list(screen.artifacts.values()), screen.states[-1]) == (["Checked."], "failed")
    assert [each["name"] for each in (await call("GetTask", id=screen.id))["artifacts"]] == ["report"]


async def test_what_a_flows_member_says_never_reaches_the_caller(expose):
    drafter = Agent("drafter")

    @drafter.handler
    async def draft(task, run):
        return Task(messages=[Message.agent("A draft.")])

    call = await expose(Pipeline([drafter, Step(lambda draft: "Redacted.", name="redact")], name="redacted"))
    answer = str(await call("SendMessage", message=message("Go.")))
    assert "Redacted." in answer and "A draft." not in answer


async def test_a_flows_last_step_streams_after_an_answer(expose):
    teller = Agent("teller", llm=(llm := GatedLLM()))

    @teller.handler
    async def tell(task, run):
        return await run.infer(await run.ask("About what?"))

    call = await expose(Pipeline([teller], name="tale"))
    reply = message("Bridges.", taskId=(await call.send("Go."))["id"])
    async with call.stream("SendStreamingMessage", message=reply) as updates:
        screen = await Screen().follow(updates, halfway)
        llm.gate.set()
        assert (await screen.follow(updates)).result == STORY


async def test_what_a_handler_or_a_function_may_yet_change_is_not_streamed(expose):
    drafter, editor = Agent("drafter", llm=MockLLM(["A draft."])), Agent("editor")

    async def shout(prompt, run):
        return (await run.call("drafter", prompt)).result.upper()

    @editor.handler
    async def edit(task, run):
        return (await Pipeline([drafter]).handle(task, run)).result.upper()

    call = await expose(editor, drafter, Pipeline([shout], name="loud"))
    for caller in call, Caller(call.http, call.url.replace("editor", "loud")):
        async with caller.stream("SendStreamingMessage", message=message("Go.")) as updates:
            assert chunks_of_result([each async for each in updates]) == ["A DRAFT."]


async def test_a_client_resumes_through_another_bridge_after_a_kill(serve, bridge_process, bridge, http):
    await serve(Agent("teller", llm=(llm := GatedLLM())))
    doomed = await asyncio.to_thread(bridge_process, "--agent", "teller")
    async with Caller(http, doomed.url).stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates, halfway)
        doomed.kill()
        with contextlib.suppress(aiohttp.ClientError):
            await screen.follow(updates)
    assert screen.states[-1] == "working"
    async with Caller(http, (await bridge("teller")).address).stream("SubscribeToTask", id=screen.id) as updates:
        screen.show(await anext(updates))
        llm.gate.set()
        async for update in updates:
            screen.show(update)
            assert STORY.startswith(screen.result)
    assert (screen.result, screen.states[-1], len(llm.calls)) == (STORY, "completed", 1)


async def test_other_text_from_a_resumed_model_replaces_what_was_streamed(serve, bridge, http):
    first = await serve(Agent("teller", llm=GatedLLM()))
    call = Caller(http, (await bridge("teller")).address)
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates, halfway)
        await first.stop()
        (llm := GatedLLM("Another tale.")).gate.set()
        await serve(Agent("teller", llm=llm))
        assert (await screen.follow(updates)).artifacts == {"result": "Another tale."}


async def test_a_disconnect_never_cancels_but_a_cancel_keeps_the_partial_text(expose, until, http):
    call = await expose(Agent("teller", llm=GatedLLM()))
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates, halfway)

    async def closed():
        return "open_streams 0" in await (await http.get(f"{call.bridge.address}/metrics")).text()

    await until(closed)
    async with call.stream("SubscribeToTask", id=screen.id) as updates:
        late = await Screen().follow(updates, lambda screen: screen.states)
        assert late.states == ["working"]
        await call("CancelTask", id=screen.id)
        await late.follow(updates)
    assert (late.result, late.states[-1]) == (HALF, "canceled")
    with pytest.raises(Refused, match="UNSUPPORTED_OPERATION"):
        async with call.stream("SubscribeToTask", id=screen.id):
            pass


async def test_a_send_stream_ends_at_a_childs_request_and_a_subscription_goes_on(expose, client):
    call = await expose(*crew.office()[:2])
    async with call.stream("SendStreamingMessage", message=message("70")) as updates:
        sent = await Screen().follow(updates)
    assert sent.states == ["submitted", "working", "input_required"]
    async with call.stream("SubscribeToTask", id=sent.id) as updates:
        screen = await Screen().follow(updates, lambda screen: screen.states)
        await client.approve(sent.id)
        await screen.follow(updates)
    assert (screen.states[0], screen.states[-1], screen.result) == ("input_required", "completed", "paid")


async def test_artifacts_and_progress_come_once_however_late_one_joins(expose):
    agent, gate = Agent("maker"), asyncio.Event()

    @agent.handler
    async def make(task, run):
        run.artifact("early", "one")
        await run.step("pause", gate.wait)
        run.progress("Nearly there.")
        run.artifact("late", "two")
        return "done"

    call = await expose(agent)
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        first = await Screen().follow(updates, lambda screen: screen.artifacts)
        async with call.stream("SubscribeToTask", id=first.id) as more:
            snapshot = (await anext(more))["task"]
            gate.set()
            rest = [each async for each in more]
        assert [each async for each in updates] == rest
    assert [each["name"] for each in snapshot["artifacts"]] == ["one"]
    assert rest[0]["statusUpdate"]["status"]["message"]["parts"] == [{"text": "Nearly there."}]
    assert [each["artifactUpdate"]["artifact"].get("name") for each in rest[1:-1]] == ["two", None]


async def test_a_reader_that_stalls_is_not_buffered_for_and_still_ends_right(expose, client):
    agent, piece, pieces, reading = Agent("flood"), "x" * 2**18, 256, asyncio.Event()

    @agent.handler
    async def flood(task, run):
        async def pour():
            for _ in range(pieces):
                run.stream(piece)
                await reading.wait()  # or the flood could push the first piece out before the bridge has read it
                await asyncio.sleep(0.001)

        await run.step("pour", pour)
        return "The end."

    call = await expose(agent)
    async with call.stream("SendStreamingMessage", message=message("Go.")) as updates:
        screen = await Screen().follow(updates, lambda screen: screen.result)
        reading.set()
        await client.wait(screen.id)
        rest = [each async for each in updates]
    assert len(rest) < pieces / 2
    assert rest[-2]["artifactUpdate"]["artifact"]["parts"] == [{"text": "The end."}]
    assert "append" not in rest[-2]["artifactUpdate"]


async def test_one_socket_carries_many_requests_at_once(expose, http):
    call = await expose(crew.helper())
    async with http.ws_connect(f"{call.url}/ws") as socket:

        async def ask(id, method, /, **params):
            await socket.send_json({"jsonrpc": "2.0", "id": id, "method": method, "params": params})

        await ask("slow", "SendStreamingMessage", message=message("wait"))
        waiting = (await socket.receive_json())["result"]["task"]
        assert state((await socket.receive_json())["result"]["statusUpdate"]) == "working"
        for number in range(50):
            await ask(number, "SendMessage", message=message(str(number)))
        answers = [await socket.receive_json() for _ in range(50)]
        echoed = {each["id"]: each["result"]["task"]["artifacts"][0]["parts"][0]["text"] for each in answers}
        assert echoed == {number: str(number) for number in range(50)}

        await socket.send_str("{")
        assert (await socket.receive_json())["error"]["code"] == -32700
        await ask("slow", "GetTask", id=waiting["id"])
        assert "still open" in (await socket.receive_json())["error"]["message"]
        await ask("slow", "CancelStream")
        assert await socket.receive_json() == {"jsonrpc": "2.0", "id": "slow", "streamEnd": True}
        await ask("slow", "GetTask", id=waiting["id"])
        assert state((await socket.receive_json())["result"]) == "working"


async def test_a_stopping_bridge_cuts_its_streams_and_finishes_its_sends(serve, settings, http):
    await serve(Agent("teller", llm=(llm := GatedLLM())), crew.helper())
    bridge = await Bridge(port=0, **settings).__aenter__()
    teller, helper = (Caller(http, f"{bridge.address}/agents/{name}") for name in ("teller", "helper"))
    sending = asyncio.create_task(teller.send("Go."))
    await llm.halfway.wait()
    async with helper.stream("SendStreamingMessage", message=message("wait")) as updates:
        stopping = asyncio.create_task(bridge.__aexit__())
        with contextlib.suppress(aiohttp.ClientError):
            await Screen().follow(updates)
    assert not stopping.done()
    llm.gate.set()
    assert state(await sending) == "completed"
    await stopping


@pytest.mark.parametrize(
    ("method", "params", "options", "code"),
    [
        ("tasks/resubscribe", {"id": "nope"}, {}, -32001),
        ("message/stream", {"message": {"role": "user", "parts": "none"}}, {}, -32602),
        ("message/stream", [], {}, -32602),
        ("message/stream", {}, {"legacy": False}, -32009),
    ],
)
async def test_a_client_of_0_3_gets_a_streaming_calls_error_as_an_event(expose, http, method, params, options, code):
    call = await expose(crew.helper(), **options)
    async with http.post(call.url, json={"jsonrpc": "2.0", "id": 7, "method": method, "params": params}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        event = await response.text()
    assert event.startswith("data: ") and event.endswith("\n\n")
    assert (json.loads(event[6:])["id"], json.loads(event[6:])["error"]["code"]) == (7, code)
    async with http.post(call.url, json={"jsonrpc": "2.0", "id": 7, "method": "tasks/get", "params": {}}) as response:
        assert response.content_type == "application/json"
