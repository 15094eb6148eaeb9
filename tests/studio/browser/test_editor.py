import json
import re
from contextlib import suppress
from itertools import combinations, permutations
from random import Random

import pytest
from playwright.async_api import expect

from protolink_studio.blueprint import BlueprintError, Wiring, catalog, load_blueprint, validate_blueprint
from protolink_studio.page import static_page
from protolink_studio.server import Generated
from tests.studio.conftest import plain_script
from tests.studio.making import SAMPLES, document, edge, largest, node

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
HOSTILE = '</script><img src=x onerror="alert(1)"> $& {slug}'
FERRY, RECIPE = SAMPLES / "ferry_desk.studio.json", SAMPLES / "recipe_loop.studio.json"


async def test_build_a_pipeline_from_an_empty_canvas(studio):
    await studio.open()
    await studio.press("Clear the canvas")
    await studio.press("Clear")
    await expect(studio.page.get_by_text("An empty canvas")).to_be_visible()
    for kind, label in [("Flow", "Line"), ("Agent", "Writer"), ("Agent", "Editor"), ("LLM", "Model")]:
        await studio.add(kind, label)
    await studio.field("Reply").fill("Done.")
    await studio.health_is("4 warnings")
    for ends in [("Model", "Writer"), ("Editor", "Model"), ("Line", "Editor"), ("Line", "Writer")]:
        await studio.connect(*ends)
    await expect(studio.page.locator(".edge.selected")).to_have_text("2")
    await studio.field("Order").fill("0")
    await studio.field("Label").fill("draft")
    await expect(studio.page.locator(".edge.selected")).to_have_text("1 · draft")
    await studio.health_is("Valid")
    wiring = Wiring(validate_blueprint(await studio.export()))
    assert wiring.flows["line"].members == ("writer", "editor")
    assert wiring.agents["editor"].llm.config.default_response == "Done."


async def test_only_compatible_nodes_light_up(studio):
    await studio.open(document=json.loads(FERRY.read_text()))
    lit = studio.page.locator(".node.compatible b")
    await studio.grab(studio.node("Notes").locator(".port.left"))
    await expect(lit).to_have_text(["Clerk", "Timetable"])
    await studio.node("Switch").hover()
    await studio.page.mouse.up()
    await studio.node("Switch").locator(".port.left").click()
    await expect(lit).to_have_text(["Clerk"])  # not its members again, nor the flow that contains it
    await studio.page.keyboard.press("Escape")
    await expect(lit).to_have_count(0)
    await expect(studio.page.locator(".edge")).to_have_count(8)


async def test_drag_pan_and_zoom_about_the_pointer(studio):
    await studio.open()
    mouse, agent = studio.page.mouse, studio.node("Assistant")
    before = await agent.bounding_box()
    x, y = round(before["x"] + 60), round(before["y"] + 20)

    async def drag(x, y, dy):
        await mouse.move(x, y)
        await mouse.down()
        await mouse.move(x, y + dy, steps=3)
        await mouse.up()

    await drag(x, y, 160)
    await drag(x, 100, 40)
    assert (await agent.bounding_box())["y"] == pytest.approx(before["y"] + 200, abs=1)
    assert (await studio.export())["nodes"][1]["y"] == 200 + 160
    await mouse.move(x, y + 200)
    await studio.page.keyboard.down("Control")
    await mouse.wheel(0, -100)
    await studio.page.keyboard.up("Control")
    await expect(studio.page.locator(".zoom-level")).to_have_text("119%")
    after = await agent.bounding_box()
    assert (x - after["x"]) / after["width"] == pytest.approx((x - before["x"]) / before["width"], abs=0.01)
    await studio.page.get_by_label("Add Registry").drag_to(
        studio.page.locator(".canvas"), target_position={"x": 200, "y": 90}
    )
    canvas, dropped = await studio.page.locator(".canvas").bounding_box(), await studio.node("Registry").bounding_box()
    assert dropped["x"] + dropped["width"] / 2 == pytest.approx(canvas["x"] + 200, abs=8)


async def test_the_wheel_and_space_pan_and_keys_zoom(studio):
    await studio.open()
    page, agent, level = studio.page, studio.node("Assistant"), studio.page.locator(".zoom-level")
    start, saved = await agent.bounding_box(), await studio.export()

    async def moved_by(dx, dy):
        wanted = [start["x"] + dx, start["y"] + dy]
        test = "([node, [x, y]], box = node.getBoundingClientRect()) => Math.hypot(box.x - x, box.y - y) < 1"
        await page.wait_for_function(test, arg=[await agent.element_handle(), wanted])

    await agent.click()
    await page.mouse.wheel(30, 50)
    await moved_by(-30, -50)
    await page.mouse.move(start["x"] + 30, start["y"] - 30)
    await page.keyboard.down("Space")
    await page.mouse.down()
    await page.keyboard.down("Space")  # as a held key repeats
    await page.mouse.move(start["x"] + 130, start["y"] + 50, steps=4)
    await page.mouse.up()
    await page.keyboard.up("Space")
    await moved_by(70, 30)
    for key, text in [("-", "80%"), ("0", "100%"), ("+", "125%")]:
        await page.keyboard.press(key)
        await expect(level).to_have_text(text)
    await page.keyboard.press("f")
    await moved_by(0, 0)
    assert await studio.export() == saved


async def test_two_fingers_zoom_and_move_no_node(studio):
    await studio.open()
    box, saved = await studio.node("Assistant").bounding_box(), await studio.export()
    device = await studio.page.context.new_cdp_session(studio.page)
    await device.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})
    for kind, span in [("touchStart", 100), ("touchMove", 150), ("touchMove", 200), ("touchEnd", 0)]:
        points = [{"x": box["x"] + 80 + side * span / 2, "y": box["y"] + 30} for side in (-1, 1) if span]
        await device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    await expect(studio.page.locator(".zoom-level")).to_have_text("200%")
    assert await studio.export() == saved


async def test_the_keyboard_alone_with_undo_and_redo(studio):
    await studio.open()
    keys, start = studio.page.keyboard, await studio.export()
    await keys.press("/")
    await keys.type("web_se")
    for key in ("Enter", "Enter", "Control+a"):
        await keys.press(key)
    await keys.type("Finder")
    for key in ("Escape", "ArrowDown", "c", "Enter"):
        await keys.press(key)
    end = await studio.export()
    assert (end["nodes"][-1]["label"], end["nodes"][-1]["config"]["builtin"]) == ("Finder", "web_search")
    assert (end["edges"][-1]["from"], end["edges"][-1]["to"]) == ("tool-1", "assistant")
    await studio.node("Finder").click()
    await keys.press("Delete")
    await expect(studio.page.locator(".edge")).to_have_count(3)
    for _ in range(5):  # delete, connect, nudge, all the typing, add
        await keys.press("Control+z")
    assert await studio.export() == start
    for _ in range(4):
        await keys.press("Control+Shift+z")
    assert await studio.export() == end


async def test_seventy_steps_of_undo_and_a_restore_that_asks(studio):
    await studio.open()
    await studio.node("Calculator").click()
    for key, count in [("Control+d", 74), ("Control+z", 70)]:
        for _ in range(count):
            await studio.page.keyboard.press(key)
    for answer, count in [("Cancel", 8), ("Restore", 4)]:
        await studio.press("Restore the starter")
        await studio.press(answer)
        await expect(studio.page.locator("dialog")).to_have_count(0)
        await expect(studio.page.locator(".node")).to_have_count(count)
    await studio.press("Undo")
    await expect(studio.page.locator(".node")).to_have_count(8)


async def test_errors_mark_their_node_and_field(studio):
    await studio.open(document=document(node("a", "agent", "Clerk", colour="red", transport="http")))
    await studio.health_is("2 errors")
    await expect(studio.node("Clerk")).to_have_class(re.compile("has-error"))
    await studio.page.get_by_role("button", name="Clerk · url").click()
    await expect(studio.field("URL")).to_have_accessible_description(re.compile("http://"))
    await studio.field("URL").fill("http://127.0.0.1:9000")
    await studio.press("Remove colour")
    await studio.health_is("2 warnings")
    await expect(studio.node("Clerk")).not_to_have_class(re.compile("has-error"))


async def test_forms_follow_the_provider_and_the_module_type(studio):
    await studio.open()
    await studio.node("Mock model").click()
    await studio.field("Provider").select_option("openai")
    await expect(studio.field("Reply")).to_have_count(0)
    await studio.field("API key variable").fill("MY_KEY")
    await studio.field("Provider").select_option("ollama")
    await studio.add("Module", "Extra")
    await studio.field("Implementation").select_option("sqlite")
    await studio.field("Type").select_option("telemetry")
    await expect(studio.field("Implementation").locator("option")).to_have_text(["local", "langsmith", "langfuse"])
    nodes = validate_blueprint(await studio.export()).nodes
    assert (nodes[2].config.api_key_env, nodes[4].config.implementation) == (None, "local")


async def test_a_condition_on_a_graph_edge(studio):
    await studio.open(document=json.loads(RECIPE.read_text()))
    await studio.node("Cook").click()
    await expect(studio.page.locator(".connection", has_text="Kitchen")).to_contain_text("start")
    await studio.page.locator(".connection", has_text="Taster").last.click()
    await studio.press("Add a condition")
    await studio.health_is("1 error")
    await expect(studio.page.locator(".edge.selected")).to_have_class(re.compile("has-error"))
    await studio.field("Output").select_option("not_contains")
    await studio.field("Value").fill("approved")
    await expect(studio.page.locator(".edge.selected")).to_have_text("if it lacks “approved”")
    cases = Wiring(validate_blueprint(await studio.export())).flows["kitchen"].transitions["taster"].cases
    assert [(condition.test, target) for condition, target in cases] == [
        ("not_contains", "cook"),
        ("contains", "printer"),
    ]


async def test_the_draft_survives_a_reload_and_never_holds_a_secret(studio):
    await studio.open()
    schema = {"properties": {"token": {"type": "string"}}}
    llm = node("m", "llm", "Model", provider="vllm", api_key="hush1", base_url="http://me:hush2@box/v1")
    await studio.load(document(llm, node("t", "tool", input_schema=schema), node("x", "robot"), edge("x", "t")))
    await expect(studio.page.locator("dialog .notice")).to_contain_text(["api_key", "login", "robot", "edges[0]"])
    await studio.press("Close")
    await studio.node("Model").click()
    await studio.field("API key variable").fill("sk-hush3")
    await studio.field("Base URL").clear()
    await studio.field("Base URL").press_sequentially("http://me:hush5@box")
    await studio.page.get_by_text("Tuning").click()
    await studio.field("Headers").fill('{"Authorization": "Bearer hush4"}')
    await expect(studio.page.get_by_text("Not saved.")).to_have_count(3)
    await studio.field("Model").fill("tiny")
    assert "hush" not in await studio.page.evaluate("JSON.stringify(localStorage)")
    await studio.page.reload()
    llm, tool = (await studio.export())["nodes"]
    assert llm["config"] == {"provider": "vllm", "base_url": "http://box/v1", "model": "tiny"}
    assert tool["config"]["input_schema"] == schema


async def test_import_keeps_the_meaning_and_a_bad_file_loses_nothing(studio):
    await studio.open()
    await studio.load(FERRY.read_text().encode("utf-8-sig"))
    await expect(studio.page.locator(".edge", has_text="lost_bags")).to_have_count(1)
    for content, words in [(b'{"nodes": [', "did not open"), (b'{"name": 1}', "nodes and edges"), (b'"\xe9"', "UTF-8")]:
        await studio.load(content)
        await expect(studio.page.get_by_role("alert")).to_contain_text(words)
    assert validate_blueprint(await studio.export()) == load_blueprint(FERRY)
    await studio.load(document(node("m", "llm", model_params={"seed": 2**63 - 1})))
    await expect(studio.page.locator("dialog .notice")).to_contain_text("Rounded seed")


async def test_a_full_blueprint_with_no_layout_is_arranged_and_takes_no_more(studio):
    await studio.open(document=largest())
    await studio.press("Add Agent")
    await expect(studio.page.get_by_role("alert")).to_contain_text("200 nodes at most")
    nodes = (await studio.export())["nodes"]
    assert all(abs(a["x"] - b["x"]) >= 208 or abs(a["y"] - b["y"]) >= 64 for a, b in combinations(nodes, 2))


async def test_generate_run_logs_and_stop(studio):
    await studio.open(generator=plain_script)
    page, code = studio.page, studio.page.locator("dialog .code")
    await studio.press("Code")
    await expect(code).to_have_text(plain_script(validate_blueprint(catalog()["starter"])).source)
    await studio.press("Close")
    await studio.load(document(node("door", "module", HOSTILE, module_type="auth", secret_env="DOOR_KEY")))
    await studio.health_is("1 warning")
    await studio.press("Code")
    await expect(code).to_contain_text(HOSTILE)
    await studio.press("Close")
    await studio.press("Run")
    await expect(page.locator("dialog td")).to_have_text([HOSTILE, "reads the variable", "DOOR_KEY"])
    await studio.press("Run")
    await page.get_by_role("button", name="Running").click()
    await expect(code).to_contain_text(f"up: {[HOSTILE]}")
    await page.get_by_role("tab", name="Python").click()
    await expect(code).to_contain_text(HOSTILE)
    await page.reload()
    await studio.press("Stop")
    await expect(page.locator(".run-status")).to_have_text("Stopped")


@pytest.mark.parametrize("gap", [100, 200, 300])
async def test_a_double_click_runs_or_stops_but_not_both(studio, gap):
    await studio.open(generator=plain_script)
    page, asked = studio.page, []
    page.on("request", lambda request: request.url.endswith(("/run", "/stop")) and asked.append(request.url[-4:]))
    for name, state, other in [("Run", "Running", "Stop"), ("Stop", "Stopped", "Run")]:
        await page.get_by_role("button", name=name, exact=True).click()
        await page.wait_for_timeout(gap)  # the hand's own time
        await page.mouse.down()
        await page.mouse.up()
        await expect(page.locator(".run-status")).to_have_text(state)
        await expect(page.get_by_role("button", name=other, exact=True)).to_be_enabled()
    assert asked == ["/run", "stop"]


async def test_a_graphs_edges_at_a_nested_flow_are_steps_unless_told_otherwise(studio):
    nodes = [node("g", "flow", "Graph", flow_type="graph"), node("c", "flow", "Checks")]
    nodes += [node("w", "agent", "Writer"), node("k", "agent", "Checker")]
    await studio.open(document=document(*nodes, edge("g", "w"), edge("g", "c"), edge("c", "k")))
    selected = studio.page.locator(".edge.selected")

    async def flows():
        return Wiring(validate_blueprint(await studio.export())).flows

    await studio.connect("Writer", "Checks")
    await expect(selected).to_have_text("then")
    await studio.connect("Checks", "Writer")
    await studio.press("Add a condition")
    await studio.field("Value").fill("again")
    drawn = await flows()
    assert (drawn["checks"].members, drawn["graph"].transitions["checks"].targets) == (("checker",), ["writer"])
    await studio.press("Remove the condition")
    await studio.field("Meaning").select_option(label="Writer is a member of Checks")
    await expect(selected).to_have_text("2")
    drawn = await flows()
    assert (drawn["checks"].members, drawn["graph"].transitions["checks"].targets) == (("checker", "writer"), [])


async def test_the_canvas_reads_edges_as_the_generator_does(studio):
    await studio.open()
    random, labels = Random(1), ["", "", "A b", "a-b", "退款", "Возврат 1", "возврат 1", "Café", "👍", "?", "कि", "का"]
    blueprints = []
    for _ in range(150):
        types = random.choices(["graph", "graph", "router", "pipeline"], k=4)
        nodes = [node(f"n{i}", "flow", flow_type=each) for i, each in enumerate(types)]
        nodes += [node(f"n{i}", "agent", random.choice(labels)) for i in range(4, 8)]
        pairs = [(a, b) for a, b in permutations(range(8), 2) if random.random() < (0.5 if a < b else 0.05)]
        fields = ({"label": random.choice(labels), "relation": random.choice(["step"] * 5 + ["member"])} for _ in pairs)
        edges = [edge(f"n{a}", f"n{b}", **each) for (a, b), each in zip(pairs, fields, strict=True)]
        with suppress(BlueprintError):
            blueprints.append(validate_blueprint(document(*nodes, *edges)))
    script = """async (blueprints) => {
      const { members, captions } = await import("/static/studio/model/links.js");
      return blueprints.map((each) => Object.fromEntries(each.nodes.slice(0, 4).map(({ id }) =>
        [id, members(each, id).map(({ node, edge }) => [node.id, captions(each).get(edge.id)])])));
    }"""
    assert len(blueprints) > 100
    drawn = await studio.page.evaluate(script, [each.to_json() for each in blueprints])
    for blueprint, flows in zip(blueprints, drawn, strict=True):
        wiring = Wiring(blueprint)
        for flow in wiring.flows.values():
            assert tuple(wiring.names[id] for id, _ in flows[flow.node.id]) == flow.members
            assert not flow.routes or [caption for _, caption in flows[flow.node.id]] == list(flow.routes)


async def test_why_a_project_failed_stays_until_the_next_click(studio):
    page, alert = studio.page, studio.page.get_by_role("alert")
    await page.clock.install()
    await studio.open(generator=lambda _: Generated("project.py", "raise SystemExit('Set DOOR_KEY.')"))
    await studio.press("Run")
    await expect(alert).to_have_text("The project failed. Set DOOR_KEY.")
    await page.clock.fast_forward(60_000)
    await expect(alert).to_be_visible()
    await studio.node("Assistant").click()
    await expect(alert).to_have_count(0)


async def test_the_router_mounts_views_and_the_theme_is_kept(studio):
    page = studio.page
    views = """export const VIEWS = [
      {name: "studio", title: "Studio", load: () => import("./studio/view.js")},
      {name: "runs", title: "Runs", load: async () => ({mount: (root, {path}) => root.append(`runs:${path}`)})}]"""
    await page.route("**/views.js", lambda route: route.fulfill(body=views, content_type="text/javascript"))
    await studio.open()
    await studio.press("Add Tool")
    await page.get_by_role("link", name="Runs").click()
    await expect(page.locator("main")).to_have_text("runs:")
    await page.keyboard.press("Delete")
    await page.go_back()
    await expect(studio.node("Tool")).to_be_visible()
    await expect(page.get_by_label("Undo")).to_be_enabled()
    await studio.press("Switch between light and dark")
    await page.goto(page.url.replace("studio", "runs/a%2Fb"))
    await expect(page.locator("main")).to_have_text("runs:a/b")
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")


async def test_the_static_file_edits_imports_and_exports(studio, tmp_path):
    file = tmp_path / "mesh.html"
    file.write_text(static_page({"agents": [HOSTILE]}, document(node("a", "agent", HOSTILE))), "utf-8")
    await studio.page.goto(f"{file.as_uri()}#/studio")
    await expect(studio.page.locator(".node b")).to_have_text([HOSTILE])
    assert await studio.page.evaluate("import('web/shell/boot.js').then(m => m.boot.snapshot)") == {"agents": [HOSTILE]}
    await expect(studio.page.get_by_role("button", name="Run", exact=True)).to_have_count(0)
    await studio.load(RECIPE.read_bytes())
    await expect(studio.node("Taster")).to_be_visible()
    await studio.add("Tool", "Scales")
    await studio.connect("Scales", "Cook")
    cook = Wiring(validate_blueprint(await studio.export())).agents["cook"]
    assert [tool.label for tool in cook.tools] == ["Scales"]
