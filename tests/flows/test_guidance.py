"""Semantic context injection."""

from protolink_bus import Agent, CapabilityPolicy, Task
from protolink_bus.flows import END, Graph, Parallel, Pipeline, Router, Step
from tests.flows.making import echo, model, told


async def test_a_step_learns_of_the_next_from_the_registry_for_that_task_only(serve, client):
    writer, editor = model("writer"), model("editor", input_formats=["text/markdown"])
    await serve(editor)
    await serve(Pipeline([writer, "editor"], name="flow"))
    await client.ask("flow", "go")
    assert "The editor agent." in told(writer) and "text/markdown" in told(writer) and "person" not in told(writer)
    assert "a person will read it" in told(editor)
    await client.ask("writer", "go")
    assert "editor" not in told(writer)


async def test_it_looks_through_nesting_both_ways():
    lead, a, b, c, last = map(model, ["lead", "a", "b", "c", "last"])
    await Pipeline([lead, Pipeline([Parallel([Pipeline([a, b]), c])]), Pipeline([last, str])]).execute("go")
    assert "committee" in told(lead) and "The a agent." in told(lead) and "The c agent." in told(lead)
    assert "The b agent." not in told(lead)
    assert "The b agent." in told(a) and "The last agent." not in told(a)
    assert "The last agent." in told(b) and "The last agent." in told(c) and "committee" in told(c)
    assert 'the function "str"' in told(last)


async def test_the_last_step_of_a_flow_called_by_name_learns_of_the_step_after_it(serve, client):
    inner = model("inner")
    await serve(Pipeline([inner], name="part"), Pipeline(["part", echo("after")], name="flow"))
    await client.ask("flow", "go")
    assert "The after agent." in told(inner)


async def test_a_classifier_learns_the_keys_and_the_chosen_member_what_follows():
    triage, desk = model("triage", "[ROUTE: b]"), model("desk")
    await Pipeline([triage, Router({"a": echo("other"), "b": desk}, "Mind the tone."), echo("after")]).execute("go")
    assert all(each in told(triage) for each in ("Mind the tone.", '- b, for the agent "desk"', "[ROUTE: key]"))
    assert "The after agent." in told(desk)


async def test_a_node_learns_every_way_that_its_output_may_go():
    write, check = model("write"), model("check")
    graph = Graph().add_node("w", write).add_node("c", check).add_edge("w", "c")
    await Pipeline([graph.add_conditional_edge("c", lambda _: END, ["w", END]), echo("after")]).execute("go")
    assert "The check agent." in told(write) and "The after agent." not in told(write)
    assert "The write agent." in told(check) and "The after agent." in told(check)


async def test_a_step_learns_what_a_tool_or_a_map_needs():
    def double(number: int) -> int:
        return number * 2

    lister, caller = model("lister", '["two"]'), model("caller", '{"number": 2}')
    each = Pipeline([caller, Step(Agent("maths", tools=[double]), tool="double")])
    assert (await Pipeline([lister, Parallel.map(each)]).execute("go")).result == [4]
    assert "JSON array" in told(lister) and '"number"' in told(caller)


async def test_it_can_be_switched_off_for_a_flow_and_all_in_it():
    a, b, c = echo("a"), echo("b"), echo("c")
    task = Task.create("go")
    task.flow_state = {"tenant": "acme"}
    await Pipeline([Pipeline([a, Parallel([b])], inject_context=False), c]).execute(task)
    assert a.seen[0].flow_state == b.seen[0].flow_state == {"tenant": "acme"}
    assert c.seen[0].flow_state.keys() == {"tenant", "prompt"}


async def test_a_resume_sees_the_same_text_though_the_card_has_changed(serve, client, until):
    writer = model("writer")
    flow = Pipeline([writer, "editor"], name="flow", policy=CapabilityPolicy({"agent.delegate": "require_approval"}))
    workers = [await serve(Agent("editor", "The old editor.")), await serve(flow)]
    waiting = await client.send_task("flow", "go")
    for worker in workers:
        await worker.stop()
    await serve(Agent("editor", "The new editor."), flow)
    await client.approve(waiting.requests[0].id)
    await until(lambda: writer.llm.calls)
    assert "The old editor." in told(writer)
