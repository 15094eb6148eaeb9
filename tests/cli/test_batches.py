"""A map's progress."""

import json

import pytest

from tests.cli.shell import finish


def test_a_log_gets_a_line_for_each_tenth_of_a_batch(office):
    shown = office("task", "submit", "batch", json.dumps(list(range(30)))).stderr
    lines = [line.partition("batch  ")[2] for line in shown.splitlines() if " of 30 " in line]
    assert lines == [f"{done} of 30 done, 1 failed" for done in range(2, 30, 3)]


def test_a_terminal_gets_a_bar_and_get_tells_how_far_it_is(office):
    terminal = office.terminal("task", "submit", "batch", "[1, 0, 2, -1]", "--id", "stuck", NO_COLOR="1")
    terminal.expect(r"█{18}\S*░{6}\S* 2 of 4 done, 1 failed")
    assert "batch  2 of 4 done, 1 failed" in office("task", "get", "stuck").stdout
    [batch] = office.json("task", "get", "stuck")["batches"]
    assert (batch["done"], batch["failed"], batch["total"]) == (2, 1, 4)
    terminal.sendintr()
    finish(terminal)


@pytest.mark.parametrize(
    ("flow", "lines"),
    [
        ("twice", ["map: 1 of 2 done, 1 failed", "map #2: 3 of 3 done"]),
        ("rounds", ["each: 1 of 2 done, 1 failed", "each #2: 1 of 1 done"]),
    ],
)
def test_maps_at_one_path_are_told_apart(office, flow, lines):
    followed = office("task", "submit", flow, "[1, 0]", "--id", flow).stderr
    shown = office("task", "get", flow).stdout
    assert all(line in followed and line in shown for line in lines)
    assert [(each["number"], each["failed"]) for each in office.json("task", "get", flow)["batches"]] == [
        (1, 1),
        (2, 0),
    ]
