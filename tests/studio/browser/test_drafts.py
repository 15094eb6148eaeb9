"""Nothing that was typed or drawn is lost, and no key is kept."""

import json

import pytest
from playwright.async_api import expect

from protolink_studio.blueprint import BlueprintError, load_blueprint, validate_blueprint
from protolink_studio.generate import generate
from protolink_studio.page import static_page
from tests.studio import keys
from tests.studio.browser.conftest import Studio
from tests.studio.making import SAMPLES, document, node

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]
FERRY = SAMPLES / "ferry_desk.studio.json"
STORED = "JSON.stringify([localStorage, sessionStorage])"
BAD_FILES = [
    b'{"version": 1, "node": [{"id": "a", "kind": "agent"}]}',
    b'{"nodes": [{"id": "a", "kind": "agent"}], "nodes": []}',
    b'{"nodes": [{"id": "a", "kind": "agent"},]}',
    b'{"project": {"name": "caf\xe9"}, "nodes": []}',
    b"",
]


async def another_tab(studio):
    page = await studio.page.context.new_page()
    await page.goto(studio.page.url)
    await page.locator(".canvas").wait_for()
    return Studio(page, None)


async def last_node_is(studio, label):
    await expect(studio.page.locator(".node b").last).to_have_text(label)


async def open_draft(studio, label):
    await studio.press("Drafts")
    await studio.page.locator("dialog tr", has_text=label).get_by_role("button", name="Open").click()


async def test_two_tabs_each_keep_their_work(studio):
    await studio.open()
    await studio.add("Tool", "Shared")
    second = await another_tab(studio)
    await second.add("Tool", "Second's")
    await studio.add("Tool", "First's")
    for tab, label in (studio, "First's"), (second, "Second's"):
        await tab.page.reload()
        await last_node_is(tab, label)
    await second.page.close()
    third = await another_tab(studio)
    await last_node_is(third, "First's")
    await open_draft(third, "Second's")
    await last_node_is(third, "Second's")
    await third.press("Drafts")
    await expect(third.page.locator("dialog tbody tr")).to_have_count(2)


async def test_an_idle_tab_keeps_what_another_deletes(studio):
    await studio.open()
    await studio.add("Tool", "Mine")
    second = await another_tab(studio)
    await second.node("Mine").click()
    await second.page.keyboard.press("Delete")
    await expect(studio.page.get_by_text("Another tab changed this draft")).to_be_visible()
    await studio.page.reload()
    await last_node_is(studio, "Mine")


async def test_under_a_file_a_reload_keeps_the_work_and_a_new_tab_has_it_one_undo_away(studio):
    await studio.open(document=document(node("a", "agent", "From the file"), node("m", "llm", "No layout")))
    await studio.add("Tool", "In the draft")
    for _ in range(2):
        await studio.page.reload()
        await last_node_is(studio, "In the draft")
    second = await another_tab(studio)
    for _ in range(2):
        await second.page.reload()
        await last_node_is(second, "No layout")
    await second.press("Undo")
    await last_node_is(second, "In the draft")
    await studio.press("Undo")
    await last_node_is(studio, "No layout")


async def test_what_an_import_or_clearing_replaced_outlasts_a_reload_until_it_is_deleted(studio):
    await studio.open()
    await studio.add("Tool", "Mine")
    await studio.load(FERRY.read_bytes())
    await last_node_is(studio, "Notes")
    await studio.press("Clear the canvas")
    await studio.press("Clear")
    await expect(studio.page.locator(".node")).to_have_count(0)
    await studio.page.reload()
    await open_draft(studio, "Mine")
    await last_node_is(studio, "Mine")
    await studio.press("Drafts")
    await studio.press("Delete the draft")
    await studio.page.get_by_role("button", name="Delete", exact=True).click()
    await expect(studio.page.locator("dialog tbody b")).to_have_text(["first_mesh"])


async def test_a_draft_of_0_1_0_opens_and_gives_up_its_keys(studio):
    await studio.open()
    old = json.loads(FERRY.read_text())
    old["nodes"][5]["config"]["model_params"] = {"key": keys.MARK}
    await studio.page.evaluate("(text) => localStorage.setItem('protolink.draft', text)", json.dumps(old))
    await studio.page.reload()
    await expect(studio.page.locator("dialog .notice")).to_contain_text("a credential in key")
    await studio.page.reload()
    assert validate_blueprint(await studio.export()) == load_blueprint(FERRY)
    assert keys.MARK not in await studio.page.evaluate(STORED)


async def test_a_full_storage_is_said_and_leaving_asks(studio):
    await studio.open()
    fill = "for (let n = 1 << 22; n; n >>= 1) try { localStorage.setItem(n, 'x'.repeat(n)) } catch {}"
    await studio.page.evaluate(fill)
    await studio.press("Add Tool")
    await expect(studio.page.get_by_role("alert")).to_contain_text("cannot keep the draft")
    async with studio.page.expect_event("dialog") as asked:
        await studio.page.close(run_before_unload=True)
    assert (await asked.value).type == "beforeunload"
    await (await asked.value).dismiss()


@pytest.mark.parametrize("typo", ['{"type": "object",}', '{"type": "object", "type": "array"}'])
async def test_text_with_a_typo_stays_and_nothing_runs_without_it(studio, typo):
    await studio.open(document=document(node("t", "tool", "Scales"), node("a", "agent", "Cook")), generator=generate)
    await studio.node("Scales").click()
    await studio.field("Arguments").fill(typo)
    await studio.node("Cook").click()
    await studio.health_is("1 error")
    await studio.press("Run")
    await expect(studio.page.get_by_role("alert")).to_contain_text("Scales · config.input_schema: Not saved.")
    await studio.page.reload()
    await studio.export()
    await expect(studio.page.get_by_role("alert")).to_contain_text("The export lacks")
    await studio.page.locator(".node.has-error").click()
    await expect(studio.field("Arguments")).to_have_value(typo)
    await studio.press("Discard this text")
    await expect(studio.field("Arguments")).to_have_value("")
    await studio.press("Undo")
    await expect(studio.field("Arguments")).to_have_value(typo)
    await studio.field("Arguments").fill('{"type": "object"}')
    await studio.health_is("2 warnings")
    assert (await studio.export())["nodes"][0]["config"] == {"input_schema": {"type": "object"}}


async def test_switching_a_type_and_back_keeps_the_settings(studio):
    config = {"module_type": "knowledge", "implementation": "sqlite", "path": "a.db", "sources": ["Much text"]}
    await studio.open(document=document(node("k", "module", "Facts", **config)))
    await studio.node("Facts").click()
    for module_type in "policy", "logger", "knowledge":
        await studio.field("Type").select_option(module_type)
    assert (await studio.export())["nodes"][0]["config"] == config


async def test_import_refuses_a_file_in_the_commands_words_and_keeps_the_draft(studio, tmp_path):
    await studio.open()
    await studio.add("Tool", "Mine")
    before, alert = await studio.export(), studio.page.get_by_role("alert")
    for content in BAD_FILES:
        (tmp_path / "a.json").write_bytes(content)
        with pytest.raises(BlueprintError) as refusal:
            load_blueprint(tmp_path / "a.json")
        await studio.load(content)
        await expect(alert).to_have_text(f"a.json did not open. {refusal.value}")
    for content, words in [({}, "has no nodes"), ({"nodes": [{"id": "a", "type": "agent"}]}, "None of its nodes")]:
        await studio.load(content)
        await expect(alert).to_contain_text(words)
    await studio.page.reload()
    assert await studio.export() == before
    await studio.load(FERRY.read_text().replace("\n", "\r\n").encode("utf-16"))
    await last_node_is(studio, "Notes")
    assert validate_blueprint(await studio.export()) == load_blueprint(FERRY)


async def test_the_static_file_refuses_those_files_too(studio, tmp_path):
    (file := tmp_path / "mesh.html").write_text(static_page(document=document(node("a", "agent", "Mine"))), "utf-8")
    await studio.page.goto(f"{file.as_uri()}#/studio")
    await last_node_is(studio, "Mine")
    for content, words in zip([*BAD_FILES, b"{}"], ["nodes", "twice", "JSON", "UTF-8", "JSON", "nodes"], strict=True):
        await studio.load(content)
        await expect(studio.page.get_by_role("alert")).to_contain_text(words)
    await last_node_is(studio, "Mine")


async def test_an_import_loses_its_keys_and_nothing_that_resembles_one(studio):
    await studio.open()
    cases = [*keys.HARMLESS, *keys.LEAKS]
    await studio.load(document(*(node(f"n{i}", kind, **values) for i, (kind, values) in enumerate(cases))))
    await studio.page.locator("dialog").wait_for()
    assert keys.MARK not in await studio.page.content()
    await studio.press("Close")
    exported = await studio.export()
    assert keys.MARK not in json.dumps(exported) + await studio.page.evaluate(STORED)
    configs = [each["config"] for each in exported["nodes"]]
    assert configs[: len(keys.HARMLESS)] == [values for _, values in keys.HARMLESS]
    assert [each.get("base_url") for each in configs].count("https://box/v1?v=1") == 2
    assert len(validate_blueprint(exported).nodes) == len(cases)


async def test_a_typed_key_reaches_neither_the_draft_nor_the_export(studio):
    await studio.open(document=document(node("m", "llm", "Brain", provider="lmstudio"), node("a", "agent", "Clerk")))
    await studio.node("Brain").click()
    await studio.page.get_by_text("Tuning").click()
    typed = {
        "API key variable": keys.GOOGLE,
        "Model": keys.OPAQUE,
        "Base URL": f"https://box/v1?key={keys.MARK}",
        "Other parameters": f'{{"vendor_key": "{keys.MARK}"}}',
        "Headers": f'{{"X-Team-Token": "{keys.MARK}",',  # not yet JSON
    }
    for label, text in typed.items():
        await studio.field(label).press_sequentially(text)
    await studio.node("Clerk").click()
    await studio.field("System prompt").press_sequentially(f"Be brief. {keys.OPENAI}")
    await studio.health_is("6 errors")
    exported = await studio.export()
    assert keys.MARK not in json.dumps(exported) + await studio.page.evaluate(STORED)
    assert exported["nodes"][1]["config"] == {"system_prompt": "Be brief. "}
    await studio.node("Brain").click()
    await expect(studio.field("Headers")).to_have_value(typed["Headers"])
