import pytest

from protolink_studio.mesh.markdown import MAX_CHARACTERS, parse


def elements(nodes):
    for node in nodes:
        if isinstance(node, dict):
            yield node
            yield from elements(node["children"])


@pytest.mark.parametrize(
    "text",
    [
        "<b onclick=x>bold</b> &lt; <!-- a comment -->",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/api/mesh/inbox) [d](//example.com) <file:///a>",
        "[total]: https://example.com/500",
    ],
)
def test_html_and_other_links_stay_text(text):
    [paragraph] = parse(text)
    assert "".join(paragraph["children"]) == text


def test_an_image_is_only_a_link():
    found = [(each["tag"], each.get("href")) for each in elements(parse("![cat](https://example.com/cat.png)"))]
    assert found == [("p", None), ("a", "https://example.com/cat.png")]


def test_a_list_keeps_its_numbers():
    assert [each["value"] for each in elements(parse("3. a\n500. b")) if each["tag"] == "li"] == ["3", "500"]


@pytest.mark.parametrize(
    "text",
    ["| a |\n|---|\n| 1 | 500 |", "> " * 50 + "deep", "*" * 9000 + "a" + "*" * 9000, "a" * (MAX_CHARACTERS + 1)],
    ids=["a cell too many", "deep blocks", "deep emphasis", "long"],
)
def test_what_cannot_be_drawn_whole_is_left_as_it_is(text):
    assert parse(text) is None


@pytest.mark.parametrize("text", ["2*3*4 = 24", "2**3**4", "a*b*c", "(1+2)*3*(4+5)", "长*宽*高"])
def test_asterisks_in_a_product_stay(text):
    assert parse(text) == [{"tag": "p", "children": [text]}]


@pytest.mark.parametrize(("text", "inner"), [("*2*3*", "2*3"), ("It is **24**.", "24"), ("这是**重点**内容", "重点")])
def test_emphasis_still_works(text, inner):
    assert [each["children"] for each in elements(parse(text)) if each["tag"] != "p"] == [[inner]]
