"""A word that is in a document is found, however either is written."""

# ruff: noqa: RUF001

import shutil
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus.knowledge import IndexReport, Knowledge, Text, indexer, terms
from protolink_bus.knowledge.passages import Passage
from protolink_bus.knowledge.store import Store
from tests.web_server import serve

ALIKE = [
    ("Αθήνα", "ΑΘΗΝΑ"), ("οδός", "ΟΔΟΣ"), ("كِتَاب", "كتاب"), ("أحمد", "احمد"), ("كتـــاب", "كتاب"),
    ("שָׁלוֹם", "שלום"), ("Ёлка", "елка"), ("за́мок", "замок"), ("IŞIK", "ışık"), ("İzmir", "izmir"), ("Łódź", "lodz"),
    ("Straße", "STRASSE"), ("Tromsø", "tromso"), ("cœur", "coeur"), ("Đà Nẵng", "da nang"), ("ज़रूर", "जरूर"),
    ("ᲗᲑᲘᲚᲘᲡᲘ", "თბილისი"), ("ｶﾞｲﾄﾞ", "ガイド"), ("re\xadfund", "refund"), ("re\u2060fund", "refund"), ("thé", "THÉ"),
]  # fmt: skip
WITHIN = [
    ("\u26a0\ufe0fWarning", "warning"), ("\uf0b7Refunds", "refund"), ("party\U0001f973time", "party"),
    ("Acme™", "acme"), ("one\u200btwo", "two"), ("គោលការណ៍សងប្រាក់វិញ", "សងប្រាក់"), ("ນະໂຍບາຍການຄືນເງິນ", "ຄືນເງິນ"),
    ("ငွေပြန်အမ်းခြင်း", "ပြန်အမ်း"), ("𠮷野家の牛丼", "𠮷野"), ("the reim-\r\nbursement", "reimbursement"),
    ("a well-\nknown rule", "known"), ("воз\xad\nврат", "возврат"), ("环保⽅案", "方案"), ("환불정책은", "환불"),
]  # fmt: skip


async def sources(knowledge, query):
    return [each.source for each in await knowledge.search(query)]


@pytest.mark.parametrize(("text", "query"), [*ALIKE, *(each[::-1] for each in ALIKE), *WITHIN], ids=ascii)
async def test_a_word_is_found(text, query):
    assert await sources(Knowledge([Text(text, "it"), Text("other", "other")]), f"{query} absent") == ["it"]


@pytest.mark.parametrize(("text", "query"), [("काम", "कम"), ("ข้าว", "ข่า"), ("バス", "パス")], ids=ascii)
async def test_marks_that_are_letters_tell_words_apart(text, query):
    assert await sources(Knowledge(Text(text)), query) == []


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text(st.characters(categories=["Lu", "Ll", "Lo"]), min_size=1, max_size=4), st.text(max_size=5))
def test_any_word_is_found_in_any_case(word, noise):
    store = Store(None, "words")
    store.claim("", b"", [])
    store.replace({"it": ("", [Passage(f"{noise} {word} {noise}", "it", "")])}, [])
    for query in word, word.upper(), word.lower():
        assert not terms.match_expression(word) or store.search(query, 1, None, 0)


async def test_an_index_of_the_first_release_is_searched_by_today_s_rules(tmp_path):
    """The file was written by 0.1.0, from these sources and with this embedder."""
    rows = "name,cost,price\n" + "".join(f"item{n},{n},{n + 7}\n" for n in range(100))
    texts = [Text("Łódź", "city"), Text("ນະໂຍບາຍການຄືນເງິນ", "refunds"), Text(rows, "prices.csv")]
    embedded = []

    def embedder(texts):
        embedded.extend(texts)
        return [[len(each), 1] for each in texts]

    path = shutil.copy(Path(__file__).with_name("from_0_1_0.db"), tmp_path)
    knowledge = Knowledge(texts, path=path, embedder=embedder, min_similarity=2)
    assert await knowledge.index() == IndexReport(indexed=3)
    assert [each[:15] for each in embedded[1:]] == ["name,cost,price"]  # the one passage that has changed
    assert await sources(knowledge, "lodz") == ["city"]
    assert await sources(knowledge, "ຄືນເງິນ") == ["refunds"]
    assert (await knowledge.search("item99"))[0].text.startswith("name,cost,price\n")
    assert await knowledge.index() == IndexReport(unchanged=3)


async def test_so_is_the_old_copy_of_a_page_that_is_down(tmp_path, monkeypatch):
    async def page(request):
        return web.Response(text="Łódź")

    async with serve(page) as server:
        with monkeypatch.context() as earlier:
            earlier.setattr(indexer, "_RULES", "")
            earlier.setattr(terms, "indexed", str)
            await Knowledge(server.url, path=tmp_path / "index.db").index()
    assert await sources(Knowledge(server.url, path=tmp_path / "index.db"), "Łódź") == [server.url]
