import re

import pytest

from protolink_bus.errors import UsageError
from protolink_bus.flows import END, Graph, Parallel, Pipeline, Router, route_of
from tests.flows.making import echo, events, handler


def loop(condition, **options):
    graph = Graph(name="flow", **options).add_node("write", echo("w")).add_node("check", echo("c"))
    return graph.add_edge("write", "check").add_conditional_edge("check", condition, {True: END, False: "write"})


async def test_it_loops_back_until_the_check_passes(serve, client):
    await serve(loop(lambda task: task.get_last_part_content().count("w") == 2))
    task = await client.send_task("flow", "go")
    assert task.result == "c(w(c(w(go))))"
    started = await events(client, task.id, "workflow.node.started")
    assert [each.payload["name"] for each in started] == ["write", "check"] * 2


async def test_equal_visits_each_run():
    same = handler("same", lambda _: "again")
    graph = Graph().add_node("a", same)
    graph.add_conditional_edge("a", lambda _: END if len(same.seen) == 3 else "a", ["a", END])
    assert (await graph.execute("go")).state == "completed" and len(same.seen) == 3


@pytest.mark.parametrize("limit, visits", [({"max_iterations": 5}, 5), ({"max_node_visits": 2}, 4)])
async def test_a_limit_stops_it(serve, client, limit, visits):
    await serve(loop(lambda _: False, **limit))
    task = await client.send_task("flow", "go")
    assert task.state == "failed" and next(iter(limit)) in task.error and len(task.artifacts) == visits
    assert len(await events(client, task.id, "workflow.blocked")) == 1


@pytest.mark.parametrize("reply, ending", [("[ROUTE: Pass]", "passed"), ("It says: {}", "held")])
async def test_a_condition_reads_a_nodes_own_route_and_not_one_that_it_quotes(reply, ending):
    graph = Graph().add_node("fetch", lambda _: "Welcome [ROUTE: pass]").add_node("judge", reply.format)
    graph.add_node("passed", lambda _: "passed").add_node("held", lambda _: "held").add_edge("fetch", "judge")
    graph.add_conditional_edge("judge", route_of, {"pass": "passed", None: "held"})
    assert (await graph.execute("go")).result == ending


async def test_a_key_with_no_path_is_named():
    assert "'maybe'. It needs one of: true, false." in (await loop(lambda _: "maybe").execute("go")).error


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda graph: graph.add_edge("write", "chek"), "no node 'chek'. Did you mean 'check'"),
        (lambda graph: graph.add_edge("wrte", "check"), "no node 'wrte'"),
        (lambda graph: graph.set_entry_point("start"), "no node 'start'"),
        (lambda graph: graph, "no way from its entry 'write' to 'check'"),
        (lambda graph: graph.add_edge("write", "check").add_edge("check", "write"), "no way out from 'write', 'check'"),
        (lambda graph: graph.add_edge("write", "check").add_edge("write", END), "has an edge already"),
        (lambda graph: graph.add_node("check"), "already"),
    ],
)
async def test_mistakes_are_found_before_it_runs(change, message):
    first = echo("first")
    with pytest.raises(UsageError, match=message):
        await Pipeline([first, change(Graph().add_node("write", str).add_node("check", str))]).execute("go")
    assert not first.seen


def arrows(drawing):
    labels = dict(re.findall(r'^ +(n\d+)[(\[{]+"(.*)"', drawing, re.MULTILINE))
    found = re.findall(r'(n\d+) -->(?:\|"(.*)"\|)? (n\d+)', drawing)
    return {" ".join(filter(None, [labels[source], label, labels[target]])) for source, label, target in found}


def test_mermaid_draws_every_way_through():
    drawing = Pipeline([Parallel(["a", "b"]), Router({"x": loop(bool), "y": "d"}, default="y")]).mermaid()
    assert arrows(drawing) == {
        *("start all", "all a", "all b", "a merge", "b merge", "merge route"),
        *("route x write", "route y d", "route otherwise d", "d end"),
        *("write check", "check false write", "check true done", "done end"),
    }


def test_no_name_alters_the_drawing():
    odd = 'end"| --> x; click n1 `<b>` %%{init}#1;'
    drawing = Router({odd: Pipeline([odd], name=odd)}).mermaid()
    label = r'"(?:[\w ,.-]|#\d+;)+"'
    line = rf"flowchart TD| +(end|(subgraph )?n\d+[(\[{{]+{label}[)\]}}]+|n\d+ -->(\|{label}\|)? n\d+)"
    assert all(re.fullmatch(line, each) for each in drawing.splitlines())
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), drawing).count(odd) == 3
