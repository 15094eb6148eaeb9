import asyncio

from protolink_bus import Artifact, Message, Part, Run, Task
from protolink_bus.flows import END, Graph, Parallel, Pipeline, Step
from protolink_bus.flows.progress import Progress
from tests.flows.making import echo, events, fail, handler, progress


async def test_branches_run_at_once_and_the_next_step_sees_each_labelled(serve, client):
    second_done = asyncio.Event()

    async def first(task):
        await second_done.wait()
        return "one"

    second, reader = handler("b", lambda _: second_done.set() or {"n": 2}), echo("reader")
    await serve(Pipeline([Parallel([handler("a", first), second, second]), reader], name="flow"))
    task = await client.send_task("flow", "go")
    assert task.result == 'reader({"a":"one","b":{"n":2},"b_2":{"n":2}})'
    assert [each.name for each in task.artifacts] == ["a", "b", "b_2", "reader"] and len(second.seen) == 2


async def test_messages_and_artifacts_merge_by_id_in_branch_order():
    def branch(name):
        def answer(task):
            task.messages = [*task.messages, Message("agent", [Part.text("hi")], id="same"), Message.agent(name)]
            task.artifacts = [Artifact([Part.text("rules")], "output", id="rules"), Artifact([Part.text(name)])]
            return task

        return handler(name, answer)

    task = await Parallel({"left": branch("a"), "right": branch("b")}).execute("go")
    assert [each.parts[0].content for each in task.messages] == ["go", "hi", "a", "b"]
    assert [each.parts[0].content for each in task.artifacts] == ["rules", "a", "b", {"left": "a", "right": "b"}]


async def test_a_branchs_file_reaches_the_next_step():
    reader = echo("reader")
    await Pipeline([Parallel({"chart": lambda _: Part.file(b"\x89PNG", "image/png", "a.png")}), reader]).execute("go")
    file, labels = reader.seen[0].messages[-1].parts
    assert file.data == b"\x89PNG" and labels.content == {"chart": {"file": "a.png", "media_type": "image/png"}}


async def test_a_failed_branch_cancels_the_rest_and_starts_no_more(serve, client, until):
    slow, never = handler("slow", lambda _: asyncio.Event().wait()), echo("never")

    async def fail_later(task):
        await until(lambda: slow.seen)
        fail(task)

    await serve(Parallel([slow, handler("bad", fail_later), never], max_concurrency=2, name="flow"))
    task = await client.send_task("flow", "go")
    assert task.state == "failed" and "it broke" in task.error and not never.seen
    assert (await client.wait(slow.seen[0].id)).state == "canceled"


async def test_failures_can_be_collected():
    task = await Parallel([fail, echo("a")], collect_failures=True).execute("go")
    assert task.result == {"fail": {"error": "RuntimeError: it broke"}, "a": "a(go)"}


async def test_a_cancel_reaches_every_branch(serve, client, until):
    slow = handler("slow", lambda _: asyncio.Event().wait())
    await serve(Parallel([slow, Pipeline([str, Parallel([slow, slow])])], name="flow"))
    task_id = await client.submit("flow", "go")
    await until(lambda: len(slow.seen) == 3)
    await client.cancel_task(task_id)
    assert [(await client.wait(each.id)).state for each in slow.seen] == ["canceled"] * 3


async def test_a_map_keeps_to_its_cap_and_to_the_lists_order():
    running, peak, full = 0, 0, asyncio.Event()

    async def square(number):
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        if running == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.01 * (number % 3))
        running -= 1
        return number**2

    task = await Parallel.map(square, max_concurrency=3).execute("[5, 4, 3, 3, 2, 1, 0]")
    assert (task.result, peak) == ([25, 16, 9, 9, 4, 1, 0], 3)


async def test_a_map_takes_its_list_from_a_function_or_as_given():
    assert (await Parallel.map(echo("a"), lambda task: task.prompt.split()).execute("x y")).result == ["a(x)", "a(y)"]
    assert (await Parallel.map(str, range(2)).execute("go")).result == ["0", "1"]
    assert (await Parallel.map(str).execute("[]")).result == []
    assert "needs a list, and got: tea" in (await Parallel.map(str).execute("tea")).error


async def test_a_map_reports_its_start_and_each_items_end(serve, client):
    invert = Step(lambda number: 1 / number, retries=1, retry_delay=0)
    patient = Parallel.map(invert, max_concurrency=1, collect_failures=True, name="patient")
    await serve(patient, Parallel.map(invert, max_concurrency=1, name="strict"))
    counts = [(0, 0, 3), (1, 0, 3), (1, 1, 3), (2, 1, 3)]
    assert await progress(client, await client.submit("patient", "[1, 0, 2]")) == counts
    assert await progress(client, await client.submit("strict", "[1, 0, 2]")) == counts[:3]
    assert await progress(client, await client.submit("strict", "[]")) == [(0, 0, 0)]


async def test_maps_inside_a_map_report_under_their_own_paths(serve, client):
    await serve(Parallel.map(Parallel.map(str), name="flow"))
    reports = await events(client, await client.submit("flow", "[[1], [1], [2, 3]]"), "workflow.progress")
    newest = {tuple(each.payload["path"]): each.payload["done"] for each in reports}
    assert newest == {(): 3, ("map[0]",): 1, ("map[1]",): 1, ("map[2]",): 2}


async def test_a_retried_map_reports_its_own_counts(serve, client):
    broken = {2}
    check = Step(lambda number: fail(number) if number in broken else 0, idempotent=True)
    await serve(Parallel.map(check, max_concurrency=1, name="flow"))
    failed = await client.send_task("flow", "[1, 2, 3]")
    broken.clear()
    assert await progress(client, await client.retry(failed.id)) == [(done, 0, 3) for done in range(4)]


async def test_a_map_that_began_in_a_release_without_progress_goes_on(serve, client, monkeypatch):
    calls = []

    async def ask_once(number, run: Run):
        return await run.ask("Go on?") if number == 2 else calls.append(number)

    flow = Parallel.map(Step(ask_once, idempotent=True), max_concurrency=2, name="flow")
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "_report", lambda _: None)
        worker = await serve(flow, linger=0)
        task = await client.send_task("flow", "[1, 2, 3]")
        await worker.stop()
    await serve(flow)
    await client.reply(task.id, "yes")
    assert await progress(client, task.id) == [(done, 0, 3) for done in range(4)]
    assert (await client.wait(task.id)).result == [None, "yes", None] and calls == [1, 3]


async def test_what_is_stored_grows_in_step_with_the_work(serve, client):
    def loop(count):
        graph = Graph(max_iterations=count, name=f"loop{count}").add_node("a", "same")
        return graph.add_conditional_edge("a", lambda task: len(task.artifacts) > count, {True: END, False: "a"})

    async def size(name, task):
        done = (await client.send_task(name, task)).raise_for_state()
        return sum([len(repr(each)) async for each in client.events(done.id)])

    wide = (Parallel(["same"] * count, name=f"wide{count}") for count in (10, 100))
    await serve(handler("same", lambda _: "x" * 100), loop(10), loop(100), *wide, Parallel.map("same", name="map"))
    for shape in "wide", "loop":
        assert 5 < await size(f"{shape}100", "go") / await size(f"{shape}10", "go") < 11
    few, many = [await size("map", Task.create(Message.user(["y" * 100] * count))) for count in (10, 100)]
    assert 5 < many / few < 11
