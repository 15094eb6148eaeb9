"""A value stays in its column, under its header."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protolink_bus.knowledge import Knowledge
from protolink_bus.knowledge.passages import cut
from protolink_bus.tools.readable import Readable, read_html
from protolink_bus.tools.textfile import UnreadableError


def text_of(markup):
    """Without the rule under a header, and with / for a new line."""
    return "/".join(line for line in read_html(markup).pages[0].splitlines() if line and "---" not in line)


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ("<tr><th><th>Pro<tr><th>Seats<td>9", "|  | Pro |/| Seats | 9 |"),
        ("<tr><td>A<td>B<tr><td rowspan=2>EU<td>1<tr><td>2", "| A | B |/| EU | 1 |/| EU | 2 |"),
        ("<tr><td>A<td>B<td>C<tr><td>x<td colspan=2>free", "| A | B | C |/| x | free | free |"),
        ("<tr><td><p>A<p>a<td><div>B</div><tr><td><p></p><td>1<br>2|3", r"| A a | B |/|  | 1 2\|3 |"),
        ("<tr><th rowspan=2>Y<th colspan=2>Q<tr><th>1<th>2<tr><td>a<td>b<td>c", "| Y | Q 1 | Q 2 |/| a | b | c |"),
        ("<caption>Fees</caption><tr><td colspan=99>2024<tr><th>A<th>B<tr><td>1", "Fees/2024/| A | B |/| 1 |  |"),
        ("<tr><th>A<th>B<tr><th colspan=2>EU<tr><td>1<td>2", "| A | B |/| EU |  |/| 1 | 2 |"),
        ("<tfoot><tr><td>Sum<td>3<thead><tr><td rowspan=9>A<td>B<tbody><td>x<td>3", "| A | B |/| x | 3 |/| Sum | 3 |"),
        ("<tr><th>A<th>B<tr><td rowspan=0 colspan=no>x<td>1<tr><td>2", "| A | B |/| x | 1 |/| x | 2 |"),
        ("<tr><th>A<th>B<tr><td><table><td>i<td>j</table><td>2", r"| A | B |/| \| i \| j \| | 2 |"),
        ("<tr><td><nav>Menu</nav><td><h1>Title</h1><table><td>a<td>b</table>", "# Title/| a | b |"),
        ("<tr><td>A<template><td>T</template><td>B<script>'<td>'</script>", "| A | B |"),
    ],
)
def test_an_html_table_keeps_its_columns(rows, text):
    found = text_of(f"Before<table>{rows}</table>After")
    assert found == f"Before/{text}/After"
    assert text_of(f"<table>{rows}") == text


TAGS = ["<table>", "</table>", "<tr>", "</tr>", "<td>", "</td>", "<th>", "<td rowspan=3>", "<th colspan=3>", "<thead>",
        "</thead>", "<tfoot>", "<caption>", "<p>", "<h2>", "<td rowspan=2 colspan=2>", "W", "W", "<td>W"]  # fmt: skip


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(TAGS), max_size=30))
def test_no_word_of_a_broken_table_is_lost(tags):
    words = {number: f"w{number}x" for number, each in enumerate(tags) if "W" in each}
    text = read_html("<table>" + "".join(each.replace("W", f"w{n}x ") for n, each in enumerate(tags))).pages[0]
    assert [word for word in words.values() if word not in text] == []


def test_huge_spans_are_refused_and_deep_tables_are_read():
    with pytest.raises(UnreadableError, match="span far more"):
        read_html("<table><tr>" + "<td rowspan=0 colspan=1000>x" * 50 + "<tr>" * 500)
    with pytest.raises(UnreadableError, match="span far more"):
        read_html("<table>" + "<tr><th>a<th>b" * 4000 + "<tr>" + "<td>c" * 4000)
    assert text_of("<table><td>a " * 2000).split("/") == ["a"] * 2000


HEADER = ["name", "cost, net", "price"]
ROWS = [[f"item{n}", f"{n},5", "# two\n\nlines" if n % 7 == 0 else "x" * (n % 50 + 1) ** 2] for n in range(300)]


def as_csv(above=(), **options):
    csv.writer(file := io.StringIO(), **options).writerows([*above, HEADER, *ROWS])
    return file.getvalue()


def as_lines(row_format, cell_format):
    cells = [[cell_format.format(" ".join(each.split())) for each in row] for row in [HEADER, *ROWS]]
    return [row_format.format("".join(row)) for row in cells]


def as_markdown():
    header, *rows = as_lines("|{}", " {} |")
    return "\n".join(["# Prices", "Text.", header, "|:--|--:|---|", *rows, "", "The end."])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", as_csv()),
        ("a.CSV", "\ufeff" + as_csv(delimiter=";", quoting=csv.QUOTE_ALL)),
        ("a.csv", as_csv([["Prices of 2024", "", ""], []])),
        ("a.csv", "sep=;\n" + as_csv(delimiter=";")),
        ("a.csv", as_csv([["What", "Money", ""]])),
        ("a.tsv", as_csv(delimiter="\t")),
        ("a.md", as_markdown()),
        ("a.html", "<table>" + "".join(as_lines("<tr>{}", "<td>{}"))),
    ],
    ids=range(8),
)
async def test_each_passage_of_a_table_has_its_header_and_whole_rows(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    knowledge = Knowledge(tmp_path / name)
    for number in 0, 49, 147, 250, 299:
        [passage] = await knowledge.search(f"item{number}")
        assert passage.text.count("cost, net") == 1
        assert passage.text.index("cost, net") < passage.text.index("item")
        assert ROWS[number][2].split()[-1] in passage.text.partition(f"item{number}")[2].partition("item")[0]
        assert ("item0" in passage.text) == (number == 0)


def test_a_repeated_header_is_not_cited_and_ends_with_its_table():
    rows = [f"| {n} | {'x' * 400} |" for n in range(4)]
    text = "\n".join(["| A | B |", "|-|-|", *rows, "", "y | z " * 150])
    _, second, third = cut("s", Readable("text", [text]))
    assert (second.text, second.citation) == ("\n".join(["| A | B |", "|-|-|", *rows[2:]]), "s, lines 5-6")
    assert third.text.startswith("y")
