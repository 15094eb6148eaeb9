import asyncio
import io
import sqlite3
import subprocess
import sys
import unicodedata
from contextlib import aclosing, closing

import pypdf
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from protolink_bus.errors import ModelError
from protolink_bus.knowledge import IndexReport, Knowledge, KnowledgeError, OllamaEmbedder, OpenAIEmbedder, Text
from protolink_bus.knowledge.passages import PASSAGE_CHARS, cut
from protolink_bus.storage import SQLiteStorage
from protolink_bus.tools import ToolSource
from protolink_bus.tools.readable import Readable
from tests.web_server import serve

POLICY = (
    "# Policy\n\n## Refunds\n\nThe café refunds orders\nwithin 30 days.\n\n## Shipping\n\nParcels leave on Monday.\n"
)


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/policy.md").write_text(POLICY)
    (tmp_path / "docs/pets.html").write_text("<title>Pets</title><script>refund()</script><p>Dogs are welcome.")
    return tmp_path / "docs"


def pdf(*pages, password=None):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = pypdf.PdfWriter()
    for text in pages:
        page = writer.add_blank_page(300, 300)
        font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = names(Font=names(F=font))
        content = ContentStream(None, writer)
        content.set_data(f"BT /F 12 Tf 10 10 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password:
        writer.encrypt(password)
    writer.write(file := io.BytesIO())
    return file.getvalue()


async def cited(knowledge, query):
    return [passage.citation for passage in await knowledge.search(query)]


async def test_the_tool_gives_passages_with_citations(docs):
    (docs / "manual.pdf").write_bytes(pdf("Contents", "Hold the reset button."))
    knowledge = Knowledge(["docs", Text("Wifi is free", "notice"), "Parking costs two euros."], name="shop")
    assert isinstance(knowledge, ToolSource)
    async with knowledge.open() as [tool]:
        assert (tool.name, tool.idempotent) == ("search_shop", True)
        assert tool.capabilities == ("knowledge.read", "knowledge.shop.read")
        assert await tool.call(tool.validate({"query": "Can I get a refund?"})) == [
            {
                "text": "# Policy\n\n## Refunds\n\nThe café refunds orders\nwithin 30 days.",
                "source": "docs/policy.md",
                "citation": "docs/policy.md, lines 1-6",
            }
        ]
        assert await tool.call(tool.validate({"query": "What is the capital of Mars?"})) == []
    assert await cited(knowledge, "dog") == ["docs/pets.html, Pets"]
    assert await cited(knowledge, "resetting") == ["docs/manual.pdf, page 2"]
    assert await cited(knowledge, "wifi") == ["notice, line 1"]
    assert [passage.text for passage in await knowledge.search("parking")] == ["Parking costs two euros."]


async def test_ranking_and_the_limits_on_what_is_returned():
    texts = [Text("red apple pie", "both"), *(Text(f"red car {n}", f"car{n}") for n in range(9))]
    knowledge = Knowledge(texts, default_k=3, context_max_chars=25)
    assert [passage.source for passage in await knowledge.search("red apple")] == ["both", "car0", "car1"]
    assert len(await knowledge.tool.call({"query": "red apple", "k": 9})) == 2
    assert (await Knowledge(texts, context_max_chars=4).tool.call({"query": "apple"}))[0]["text"] == "red…"


@pytest.mark.parametrize(
    ("text", "query"),
    [("退货期限是三十天", "什么是退货期限"), ("Crème brûlée", "creme"), ("the \ufb01nal word", "final"),
     ("हिन्दी भाषा", "भाषा"), ("Ask IT for help", "what is IT"), ("NEAR the dock", 'NEAR("dock* -x:\0 AND \ud800')],
    ids=range(6),
)  # fmt: skip
async def test_a_query_is_plain_text_in_any_script(text, query):
    assert await cited(Knowledge([Text(text, "it"), Text("भी 天 what else")]), query) == ["it, line 1"]


@pytest.mark.parametrize("source", ["dosc", "my notes", "my notes/a b.md", "docs/*.md", "", "../my docs/."])
async def test_a_missing_path_is_never_indexed_as_text(docs, source):
    with pytest.raises(KnowledgeError, match="no file, folder or URL"):
        await Knowledge([source]).index()


@pytest.mark.parametrize(
    "data",
    [POLICY.replace("\n", "\r\n").encode("utf-8-sig"), POLICY.replace("\n", "\r").encode(), POLICY.encode("utf-16"),
     POLICY.replace("The café ", "The\xa0\x1b[1;32mcafé\x1b[0m ").encode(),
     unicodedata.normalize("NFD", POLICY).encode(), POLICY.replace("\n", "  \n").encode()],
    ids=range(6),
)  # fmt: skip
async def test_a_file_reads_the_same_however_it_was_saved(docs, data):
    clean = await Knowledge("docs").search("café parcels")
    (docs / "policy.md").write_bytes(data)
    assert await Knowledge("docs").search("café parcels") == clean != []


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [("a.txt", "café".encode("cp1252"), "not UTF-8"), ("a.html", "café".encode("cp1252"), "not UTF-8"),
     ("a.md", b"", "no text"),
     ("a.docx", b"PK\x03\x04", "office"), ("a.pdf", b"%PDF-1.4", "damaged"), ("a.pdf", pdf(""), "OCR"),
     ("a.pdf", pdf("x", password="p"), "password"), ("a.html", b"<script>go()</script>", "no text")],
    ids=range(8),
)  # fmt: skip
async def test_a_file_that_cannot_be_read_is_named(docs, name, data, cause, caplog, capsys):
    (docs / name).write_bytes(data)
    report = await Knowledge("docs").index()
    assert report.indexed == 2
    assert cause in report.skipped[f"docs/{name}"]
    assert [each.fields["source"] for each in caplog.records if each.name == "protolink_bus"] == [f"docs/{name}"]
    assert capsys.readouterr().out == ""
    with pytest.raises(KnowledgeError, match=f"docs/{name}.*{cause}"):
        await Knowledge(["docs", f"docs/{name}"]).index()


async def test_a_pdf_without_the_extra_says_what_to_install(docs, monkeypatch):
    (docs / "a.pdf").write_bytes(pdf("x"))
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert "protolink-bus[pdf]" in (await Knowledge("docs").index()).skipped["docs/a.pdf"]


async def test_only_what_changed_is_indexed_again(docs):
    steps = []
    first = Knowledge("docs", path="docs/index.db", on_progress=lambda *step: steps.append(step))
    assert await first.index() == IndexReport(indexed=2)
    assert steps == [("reading", 0, 2), ("reading", 2, 2)]
    await Knowledge(Text("Cats on Monday"), path="docs/index.db", namespace="other").index()
    later = Knowledge(["docs", "./docs/pets.html"], path="docs/index.db")
    assert await later.index() == IndexReport(unchanged=2)
    (docs / "policy.md").write_text(POLICY.replace("Monday", "Friday"))
    (docs / "pets.html").unlink()
    later = Knowledge("docs", path="docs/index.db")
    assert await later.index() == IndexReport(indexed=1, removed=1)
    assert await cited(first, "Monday dogs cats") == []
    assert await cited(first, "Friday") == ["docs/policy.md, lines 8-10"]


async def test_replicas_can_build_one_index_at_once(docs):
    replicas = [Knowledge("docs", path="index.db") for _ in range(6)]
    assert await asyncio.gather(*(cited(each, "dogs") for each in replicas)) == [["docs/pets.html, Pets"]] * 6


async def test_a_search_is_whole_while_another_replica_indexes(docs, caplog):
    reader, other = (Knowledge("docs", path="index.db") for _ in range(2))
    await reader.index()

    async def rewrite():
        for version in range(50):
            (docs / "pets.html").write_text(f"<title>Pets</title>Dogs {version}")
            await other.index()

    writer = asyncio.create_task(rewrite())
    while not writer.done():
        assert await cited(reader, "dogs") == ["docs/pets.html, Pets"]
    await writer
    assert not caplog.records


@pytest.mark.parametrize("at_once", [False, True])
async def test_other_sources_under_the_same_name_are_never_found(docs, caplog, at_once):
    public = Knowledge("docs", path="index.db")
    private = Knowledge(["docs/policy.md", Text("Dogs bit Ann.", "secret")], path="index.db")
    if at_once:
        await asyncio.gather(public.index(), private.index())
    for _ in range(2):
        assert await asyncio.gather(*(cited(public, "dogs") for _ in range(3))) == [["docs/pets.html, Pets"]] * 3
        assert await cited(private, "dogs") == ["secret, line 1"]
    assert caplog.text.count("moves to memory") == 1


async def test_an_index_is_private_and_a_later_format_is_refused(docs):
    async with Knowledge("docs", path=(path := docs.parent / "index.db")).open():
        assert path.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(path)) as db, db:
        [(table,)] = db.execute("SELECT name FROM sqlite_master WHERE name LIKE '%format'")
        db.execute(f"UPDATE {table} SET version = 2")
    before = path.read_bytes()
    with pytest.raises(KnowledgeError, match=r"index\.db has format 2.*Upgrade"):
        await Knowledge("docs", path=path).index()
    assert path.read_bytes() == before


async def test_an_open_database_in_a_folder_loses_no_write(docs):
    code = "import sqlite3; db = sqlite3.connect('docs/state.db'); "
    code += "print(len(db.execute('SELECT * FROM protolink_storage').fetchall())); db.close()"
    async with aclosing(SQLiteStorage(docs / "state.db")) as storage:
        for count in 1, 2:
            await storage.put(str(count), b"")
            assert "SQLite" in (await Knowledge("docs").index()).skipped["docs/state.db"]
            assert int(subprocess.check_output([sys.executable, "-c", code])) == count


async def test_a_file_that_is_no_index_is_left_alone(docs):
    with pytest.raises(KnowledgeError, match="not a database"):
        await Knowledge("docs", path="docs/policy.md").index()
    assert (docs / "policy.md").read_text() == POLICY


async def test_a_url_is_cited_without_its_secrets_and_outlasts_its_server(docs):
    async def page(request):
        return web.Response(text="<h1>Hours</h1>Open at nine.", content_type="text/html")

    async with serve(page) as server:
        url = f"http://me:hush@127.0.0.1:{server.port}/hours?key=hush"
        knowledge = Knowledge(["docs", url, Text("Last")])
        assert await knowledge.index() == IndexReport(indexed=4)
    assert "no connection" in str((await knowledge.index()).skipped)
    [citation] = await cited(knowledge, "open")
    assert citation.startswith(f"{server.url}/hours") and citation.endswith(", Hours") and "hush" not in citation
    with pytest.raises(KnowledgeError, match="no connection"):
        await Knowledge(url).index()
    with pytest.raises(KnowledgeError, match="malformed host"):
        await Knowledge(url.replace("me:hush", "me:[hush")).index()


def topics(texts):
    groups = [("dog", "pupp"), ("refund", "money"), ("parcel",), ("model",)]
    return [[sum(word in text.lower() for word in group) for group in groups] for text in texts]


async def test_an_embedder_finds_by_meaning_and_embeds_each_passage_once(docs):
    seen = []

    async def counting(texts):
        seen.extend(texts)
        return topics(texts)

    assert await cited(Knowledge("docs", path="index.db"), "puppy") == []
    hybrid = Knowledge("docs", path="index.db", embedder=counting)
    assert await cited(hybrid, "puppy") == ["docs/pets.html, Pets"]
    assert await cited(hybrid, "Monday") == ["docs/policy.md, lines 8-10"]
    assert await cited(hybrid, "Mars") == []
    (docs / "new.txt").write_text("Puppies nap.")
    await hybrid.index()
    assert await cited(hybrid, "dog") == ["docs/pets.html, Pets", "docs/new.txt, line 1"]
    assert sum("Dogs are welcome" in text for text in seen) == 1
    other_model = Knowledge("docs", path="index.db", embedder=lambda texts: [row[::-1] for row in topics(texts)])
    for each in other_model, hybrid:
        assert await cited(each, "money") == ["docs/policy.md, lines 1-6"]


@pytest.mark.parametrize("vectors", [[], [[float("nan")]], [[]], [1.0], None])
async def test_an_embedder_that_gives_no_vectors_is_an_error(vectors):
    with pytest.raises(KnowledgeError, match="one vector"):
        await Knowledge(Text("a"), embedder=lambda texts: vectors).index()


async def test_the_embedders_speak_to_their_servers(docs, monkeypatch):
    async def api(request):
        body = await request.json()
        if len(server.seen) == 1 or body["model"] != "m":
            return web.Response(status=429 if body["model"] == "m" else 404, text="no such model")
        vectors = topics(body["input"])
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)][::-1]
        return web.json_response(
            {"/v1/embeddings": {"data": data}, "/api/embed": {"embeddings": vectors}}[request.path]
        )

    monkeypatch.setenv("OPENAI_API_KEY", "for OpenAI only")
    async with serve(api) as server:
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
        for embedder in OpenAIEmbedder("m", base_url=f"{server.url}/v1"), OllamaEmbedder("m"):
            assert await cited(Knowledge("docs", embedder=embedder), "puppy") == ["docs/pets.html, Pets"]
        with pytest.raises(ModelError, match="404: no such model"):
            await OllamaEmbedder("other", base_url=server.url)(["a"])
    assert not any("Authorization" in request.headers for request in server.seen)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["\n", "\n\n", "\r\n", "# ", "```", "a. ", "word " * 90, "x" * 700, " "])).map("".join))
def test_passages_lose_nothing_stay_small_and_cite_their_lines(text):
    passages = list(cut("s", Readable("text", [text])))
    assert "".join("".join(each.text for each in passages).split()) == "".join(text.split())
    for each in passages:
        assert len(each.text) < 2 * PASSAGE_CHARS
        span = each.citation.split()[-1].split("-")
        assert "".join(each.text.split()) in "".join(
            "".join(text.splitlines()[int(span[0]) - 1 : int(span[-1])]).split()
        )


def test_importing_knowledge_loads_nothing_heavy():
    code = "import sys, protolink_bus.knowledge; print({'aiohttp', 'mcp', 'pypdf', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
