"""What Protolink's users type first."""

import pytest

from protolink_bus import Agent, AgentCard, AgentClient
from protolink_bus.errors import UsageError
from protolink_bus.flows import Graph, Parallel, Pipeline, Router

CARD = {"name": "weather", "description": "Tells it.", "url": "http://127.0.0.1:8010"}
FIELDS = r"Agent\('name', 'description', role="


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: Agent(card=CARD), FIELDS),
        (lambda: Agent("weather", card=CARD), FIELDS),
        (lambda: Agent(CARD, "http"), FIELDS),
        (lambda: Agent(AgentCard("weather")), FIELDS),
        (lambda: Agent("a", transport="http"), "Leave it out.*protolink-bus bridge"),
        (lambda: Agent("a", instructions="Be brief."), "Write system_prompt="),
        (lambda: Agent("a", model="gpt-4o"), "Write llm="),
        (lambda: Agent("a", verbosity=2), r"sinks=\[Log"),
        (lambda: Agent("a", crad=CARD), "no option 'crad'. (?!.*'card')"),
        (lambda: Agent(description="Nameless."), "An agent's name must be"),
        (lambda: Pipeline(registry=object()), "A flow has no option 'registry'. Leave it out.*by name"),
        (lambda: Parallel(["a"], client=object()), "A flow has no option 'client'. Leave it out"),
        (lambda: Router({"a": "a"}, registry=None), "A flow has no option 'registry'"),
        (lambda: Graph(max_iteration=3), "A flow has no option 'max_iteration'. Did you mean 'max_iterations'"),
        (lambda: Pipeline(step=["a"]), "Did you mean 'steps'"),
        (lambda: AgentClient(transport="http"), r"no option 'transport'.*AgentClient\(url\)"),
    ],
)
def test_the_error_says_what_to_write_instead(make, advice):
    with pytest.raises(UsageError, match=advice):
        make()


def test_all_that_must_change_is_told_at_once():
    with pytest.raises(UsageError) as caught:
        Agent(card=CARD, transport="http", registry="http", registry_url="http://me:s3cret@127.0.0.1", llm="mock")
    named = [line.split(". ")[0].removeprefix("An agent has no option ") for line in str(caught.value).splitlines()]
    assert named == ["'card'", "'transport'", "'registry' or 'registry_url'"]
    assert "s3cret" not in str(caught.value)
