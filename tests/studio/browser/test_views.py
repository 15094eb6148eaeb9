import asyncio
import re

import pytest
from playwright.async_api import expect

from protolink_bus import Agent, AgentClient, Budget, CapabilityPolicy, MockLLM, Task, Tool, Worker
from protolink_bus.errors import OutcomeUnknownError
from protolink_bus.telemetry import RunStore
from protolink_bus.tools import Workspace
from protolink_bus.triggers import on_schedule
from protolink_studio.mesh import take_snapshot
from protolink_studio.page import static_page
from tests.studio.shop import ask, use

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
HOSTILE = '</script><img src=x onerror="alert(1)"> <b>bold</b>'


def echo(name="echo", **options):
    agent = Agent(name, "Says it again.", **options)
    agent.handler(lambda task, run: task.prompt if task.prompt != "fail" else 1 / 0)
    return agent


def editors(folder):
    """A boss that has a clerk change a file, which takes an approval."""
    (folder / "note.txt").write_text("-- one\ntwo\n")
    write = use("write_file", path="note.txt", content=f"{HOSTILE}\ntwo\n")
    policy = CapabilityPolicy({"files.write": "require_approval"})
    clerk = Agent("clerk", llm=MockLLM([write, "Saved."]), tools=[Workspace(folder)], policy=policy)
    return Agent("boss", llm=MockLLM([ask("clerk", "Mend the note."), HOSTILE])), clerk


class Dictating(MockLLM):
    """Streams each word that the test gives it, up to a None."""

    def __init__(self):
        super().__init__()
        self.words = asyncio.Queue()

    async def generate(self, request, on_token):
        said = ""
        while word := await self.words.get():
            said += word
            on_token(word)
        return await MockLLM([said]).generate(request, None)


async def test_the_registry_follows_replicas_and_queues(studio, bus):
    page = studio.page
    await studio.visit("", bus=bus.settings)
    await expect(page.get_by_text("No agents yet")).to_be_visible()
    agent = echo(tools=[Tool(lambda: 1, name="detect_encoding")])
    await bus.serve(echo("other"))
    card = page.get_by_role("article", name="echo")
    async with Worker(agent, **bus.settings), Worker(agent, **bus.settings):
        await expect(card).to_contain_text("2 replicas")
    for _ in range(3):
        await bus.client.submit("echo", "later")
    await expect(card).to_contain_text(re.compile("Down.*detect_encoding.*3 queued"))
    await expect(page.locator(".agent h2")).to_have_text(["other", "echo"])
    await page.get_by_label("Find an agent").fill("DETECT")
    await expect(page.locator(".agent h2")).to_have_text(["echo"])


async def test_the_registry_shows_the_next_and_last_runs_of_a_schedule(studio, bus):
    page, agent = studio.page, echo()
    on_schedule(agent, "0 2 1 1 *", tz="Europe/Berlin", task="A new year.", name="yearly")
    on_schedule(agent, "* * * * * *", task="Tick.", name="often")
    on_schedule(agent, "* * * * * *", task=lambda time: 1 / 0, name="broken")
    await studio.visit("", bus=bus.settings)
    yearly, often, broken = (page.get_by_role("region", name=name) for name in ("yearly", "often", "broken"))
    async with Worker(agent, **bus.settings):
        await expect(yearly).to_contain_text(re.compile(r"Europe/Berlin.*Next run.*\d:\d\d.*Last runNone yet"))
        await expect(often).to_contain_text("Completed")
        await expect(broken).to_contain_text("task= failed with ZeroDivisionError")
    await expect(often).to_contain_text("Needs a worker")
    await often.get_by_role("link").click()
    await expect(page.get_by_text("Tick.").first).to_be_visible()


async def test_search_and_page_through_runs(studio, bus):
    page, titles = studio.page, studio.page.locator(".runs td a")
    await bus.serve(echo())
    for prompt in ["fail", *(f"job {number}" for number in range(54))]:
        last = await bus.client.send_task("echo", prompt)
    await studio.visit("runs", bus=bus.settings)
    await expect(titles).to_have_text([f"job {number}" for number in range(53, 3, -1)])
    await studio.press("Older")
    await expect(titles).to_have_text(["job 3", "job 2", "job 1", "job 0", "fail"])
    await page.get_by_label("Search prompts").fill("JOB 5")
    await expect(titles).to_have_text(["job 53", "job 52", "job 51", "job 50", "job 5"])
    await page.get_by_label("Search prompts").fill(last.id)
    await expect(page.get_by_role("link", name=f"Open task {last.id}")).to_be_visible()
    await page.get_by_label("Search prompts").fill("")
    await page.get_by_label("State").select_option("Failed")
    await expect(titles).to_have_text(["fail"])
    await titles.press("Enter")
    await expect(page.locator(".span-detail .notice")).to_have_text("ZeroDivisionError: division by zero")
    await page.go_back()
    await expect(titles).to_have_text(["fail"])


async def test_a_long_search_shows_what_it_has_and_offers_to_go_on(studio, bus, monkeypatch):
    monkeypatch.setattr("protolink_studio.mesh.reader.REACH", 4)
    page, titles = studio.page, studio.page.locator(".runs td a")
    await bus.serve(echo())
    for number in range(14):
        await bus.client.send_task("echo", f"{'hay' if number % 3 else 'needle'} {number}")
    await studio.visit("runs", bus=bus.settings)
    await page.get_by_label("Search prompts").fill("needle")
    await expect(titles).to_have_text(["needle 12"])
    await expect(page.locator(".reach")).to_contain_text(re.compile(r"Searched back to .*\d"))
    await studio.press("Search further back")
    await expect(titles).to_have_text([f"needle {number}" for number in (12, 9, 6, 3, 0)])
    await expect(page.locator(".reach")).to_be_hidden()
    await page.get_by_label("Search prompts").fill("pin")
    await expect(page.get_by_text("No run matches so far")).to_be_visible()
    await studio.press("Search further back")
    await expect(page.get_by_text("No run matches", exact=True)).to_be_visible()


async def test_approve_a_diff_and_read_the_timeline(studio, bus, tmp_path):
    page = studio.page
    await bus.serve(*editors(tmp_path), linger=0)
    task = await bus.client.send_task("boss", Task.create_infer("Go", id="a/b c?", budget=Budget(max_llm_calls=9)))
    await studio.visit("runs/inbox", bus=bus.settings)
    await expect(page.locator(".diff .removed")).to_have_text("--- one")
    await expect(page.locator(".diff .added")).to_have_text(f"+{HOSTILE}")
    await page.get_by_role("link", name="Open run").click()
    await expect(page.locator(".page-header .badge")).to_have_text("Needs you")
    assert (tmp_path / "note.txt").read_text() == "-- one\ntwo\n"
    await page.get_by_label("Reason").fill("Looks right")
    await studio.press("Approve")
    await expect(page.locator(".page-header .badge")).to_have_text("Completed")
    assert (tmp_path / "note.txt").read_text() == f"{HOSTILE}\ntwo\n"
    tree = await bus.client.get_tree(task.id)
    for _ in ("as it happened", "after a reload"):
        steps = page.locator(".span:not([data-kind=restore]) b")
        model = "mock:mock"
        await expect(steps).to_have_text(["boss", model, "clerk", model, "write_file", "Approval", model, model])
        await expect(page.locator(".meter")).to_have_text("Model calls4 of 9")
        await expect(page.locator(".stats")).to_contain_text(f"{sum(t.usage.input_tokens for t in tree):,} in")
        await expect(page.locator(".span-detail .prose").last).to_have_text(HOSTILE)
        await steps.nth(4).click()
        await page.keyboard.press("ArrowDown")
        await expect(page.locator(".span-detail")).to_contain_text(re.compile("Approved by dashboard.*: Looks right"))
        await page.reload()


async def test_deny_reply_and_settle_in_the_inbox(studio, bus):
    page, agent = studio.page, Agent("teller", policy=CapabilityPolicy({"pay": "require_approval"}))

    @agent.tool(capabilities=["pay"])
    def pay(account: int, to: str) -> None: ...

    @agent.tool
    def wire() -> int:
        raise OutcomeUnknownError("The line went dead.")

    @agent.handler
    async def question(task, run):
        return await run.ask("Which colour?")

    await bus.serve(agent)
    payment = Task.create_tool_call("pay", {"account": 2**63 + 1, "to": "a\u202eb"})
    paid, asked = await bus.client.send_task("teller", payment), await bus.client.send_task("teller", "Go")
    await studio.visit("runs/inbox", bus=bus.settings)
    await page.get_by_label("Your reply").fill("teal")
    wired = await bus.client.send_task("teller", Task.create_tool_call("wire"))
    await expect(page.locator(".counter")).to_have_text("3")
    await expect(page.locator(".request .code").first).to_have_text(
        '{ "account": 9223372036854775809, "to": "a\\u{202e}b" }'
    )
    await page.keyboard.press("Enter")  # the new request took neither the focus nor the text
    await studio.press("Deny")
    await page.get_by_label("Its result").fill("seven")
    await studio.press("It ran")
    await expect(page.get_by_role("alert")).to_contain_text("as JSON")
    await page.get_by_label("Its result").fill("9007199254740993")
    await studio.press("It ran")
    await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    paid, asked, wired = [await bus.client.wait(each.id, until_end=True) for each in (paid, asked, wired)]
    assert (paid.failure.code, asked.result, wired.result) == ("denied", "teal", 9007199254740993)


async def test_cancel_a_run_with_its_child(studio, bus):
    page, slow = studio.page, Dictating()
    await bus.serve(Agent("boss", llm=MockLLM([ask("poet", "Write.")])), Agent("poet", llm=slow))
    task_id = await bus.client.submit("boss", "Go")
    await studio.visit(f"runs/task/{task_id}", bus=bus.settings)
    await expect(page.locator(".span[data-state=working]")).to_have_count(3)
    await studio.press("Cancel run")
    await studio.press("Cancel run")
    await expect(page.locator(".span[data-state=canceled]")).to_have_count(3)
    await expect(page.locator(".page-header .badge")).to_have_text("Canceled")
    await bus.client.wait((await bus.client.get_tree(task_id))[1].id, until_end=True)
    assert [task.state for task in await bus.client.get_tree(task_id)] == ["canceled", "canceled"]


async def test_a_retry_shows_what_it_reused(studio, bus):
    agent, attempts = Agent("loader"), iter([0, 1])

    @agent.handler
    async def load(task, run):
        await run.step("fetch", lambda: "rows", idempotent=True)
        return await run.step("divide", lambda: 1 / next(attempts), idempotent=True)

    await bus.serve(agent)
    again = await bus.client.retry((await bus.client.send_task("loader", "Go")).id)
    await studio.visit(f"runs/task/{again}", bus=bus.settings)
    await expect(studio.page.locator(".span b")).to_have_text(["loader", "Reused fetch", "divide"])


async def test_a_chat_streams_and_a_reload_attaches_again(studio, bus):
    page, llm, answer = studio.page, Dictating(), studio.page.locator(".answer")
    await bus.serve(Agent("poet", llm=llm), echo("private", expose_chat=False), Agent("tools_only"))
    await studio.visit("chat", bus=bus.settings)
    await expect(page.locator(".chat-side a b")).to_have_text(["poet"])
    await page.get_by_role("link", name="poet").click()

    async def say(word):
        """Again and again, since tokens from before the page follows the run are not kept for it."""
        while word.strip() not in "".join(await answer.all_text_contents()):
            llm.words.put_nowait(word)
            said.append(word)
            await asyncio.sleep(0.1)

    said = []
    await page.get_by_label("Message poet").fill("A poem, please")
    await page.keyboard.press("Enter")
    await say("🌹roses ")
    await page.reload()
    await expect(page.locator(".said")).to_have_text("A poem, please")
    await say("violets ")
    await expect(answer).to_have_text(re.compile(r"^… (violets ?)+$"))
    llm.words.put_nowait(None)
    await expect(answer).to_have_text("".join(said))
    await page.get_by_label("Message poet").fill("Another")
    await page.keyboard.press("Enter")
    await studio.press("Stop")
    await expect(answer.last).to_contain_text("canceled")
    second, first = await bus.client.list_tasks()
    assert second.context.session_id == first.context.session_id == page.url.rpartition("/")[2]


async def test_a_chat_shows_delegations_and_takes_an_approval(studio, bus, tmp_path):
    page = studio.page
    await bus.serve(*editors(tmp_path))
    await studio.visit("chat/boss", bus=bus.settings)
    await page.get_by_label("Message boss").fill(HOSTILE)
    await studio.press("Send")
    await expect(page.locator(".step b")).to_have_text(["clerk", "write_file", "Approval"])
    await studio.press("Approve")
    await expect(page.locator(".answer")).to_have_text(HOSTILE)
    await expect(page.locator(".said")).to_have_text(HOSTILE)
    await expect(page.locator(".request .verdict")).to_contain_text("Approved by dashboard")
    await expect(page.locator(".request button, img")).to_have_count(0)


async def test_charts_state_their_window_and_survive_a_reload(studio, bus):
    page = studio.page
    unmeasured = Agent("hermit", llm=MockLLM(metrics_enabled=False))
    await bus.serve(echo(), unmeasured, Agent("poet", llm=MockLLM(["Roses."], model="tiny")))
    poem = await bus.client.send_task("poet", "Go")
    await studio.visit("telemetry", bus=bus.settings)
    await expect(page.locator(".figures tbody tr")).to_have_count(1)
    for prompt in ("a", "b", "fail"):
        await bus.client.send_task("echo", prompt)
    for _ in ("live", "after a reload"):
        await expect(page.locator(".figures td:nth-child(-n+3)")).to_have_text(["echo", "3", "1", "poet", "1", "0"])
        await expect(page.locator(".page-header")).to_contain_text(re.compile(r"From .*\d to .*\d, in steps of 1 min"))
        await page.reload()
    await bus.client.ask("hermit", "Go")
    await page.get_by_role("link", name="By model").click()
    await expect(page.locator(".figures td:is(:first-child, :nth-child(n+6)):visible")).to_have_text(
        ["mock:tiny", str(poem.usage.input_tokens), str(poem.usage.output_tokens)]
    )
    await page.locator(".plot").first.press("ArrowLeft")
    await expect(page.locator(".tip").first).to_be_visible()


async def test_a_bus_that_goes_away_shows_as_such_and_recovers(studio, server):
    page, bus, agent = studio.page, {"url": server.url}, Agent("asker")

    @agent.handler
    async def question(task, run):
        return await run.ask("Still there?")

    server.kill()
    await studio.visit("runs", bus=bus)
    await expect(page.locator(".bus-banner")).to_contain_text(f"Cannot connect to NATS at {server.url}")
    server.start()
    async with Worker(agent, **bus, drain_timeout=0.2), AgentClient(**bus) as client:
        await client.submit("asker", "Go")
        await page.get_by_role("link", name="Go").click()
        await page.get_by_label("Your reply").fill("Yes")
        await expect(page.locator(".bus-light")).to_have_text("Live")  # or the first outage would pass for the second
        server.kill()
        await expect(page.locator(".bus-light")).to_have_text("Offline")
        server.start()
        await expect(page.locator(".bus-banner")).to_be_hidden()
        await studio.press("Reply")
        await expect(page.locator(".span-detail .prose")).to_have_text(["Go", "Yes"])
        await expect(page.locator(".span[data-kind=person]")).to_have_count(1)


async def test_the_archive_opens_with_no_bus(studio, bus, tmp_path):
    page, store = studio.page, RunStore(tmp_path / "runs.db")
    async with Worker(Agent("boss", llm=MockLLM([ask("echo", "Hi"), "Done."])), echo(), **bus.settings, sinks=[store]):
        await bus.client.ask("boss", "Old work")
    await studio.visit("runs/archive", bus={"url": "memory://empty"}, archive=store)
    await page.get_by_role("link", name="Old work").click()
    spans = ["boss", "mock:mock", "echo", "handler", "mock:mock"]
    await expect(page.locator(".span[data-state=completed] b")).to_have_text(spans)


async def test_the_static_file_shows_the_mesh_and_cannot_act(studio, bus, tmp_path):
    page, file = studio.page, tmp_path / "mesh.html"
    await bus.serve(*editors(tmp_path), echo())
    await bus.client.send_task("boss", "Waits")
    await bus.client.send_task("echo", HOSTILE)
    file.write_text(static_page(await take_snapshot(bus.client)), "utf-8")
    await page.goto(file.as_uri())
    await expect(page.locator(".bus-banner")).to_contain_text(f"A snapshot of {bus.settings['url']}")
    await expect(page.locator(".agent h2")).to_have_text(["boss", "clerk", "echo"])
    await page.locator(".rail").get_by_text("Telemetry").click()
    await expect(page.locator(".figures td").first).to_have_text("echo")
    await page.locator(".rail").get_by_text("Runs").click()
    await expect(page.locator(".runs td a")).to_have_text([HOSTILE, "Waits"])
    await page.get_by_label("Search prompts").fill("wait")
    await expect(page.locator(".runs td a")).to_have_text(["Waits"])
    await page.get_by_role("link", name="Waits").click()
    await expect(page.locator(".diff .added")).to_have_text(f"+{HOSTILE}")
    await expect(page.get_by_role("button", name=re.compile("^(Approve|Cancel run)$"))).to_have_count(0)
