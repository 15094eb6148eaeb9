"""A flow: a fixed shape of work."""

from typing import Annotated, Literal

from ..fields import NonBlank, Section, form


class FlowConfig(Section):
    """A pipeline, parallel block, router or graph."""

    name: Annotated[NonBlank, form("Name", derived="{slug}")]
    flow_type: Annotated[Literal["pipeline", "parallel", "router", "graph"], form("Type")] = "pipeline"
    routing_prompt: Annotated[
        str,
        form("Routing prompt", "Guides the step that picks the route.", widget="text", when={"flow_type": ["router"]}),
    ] = "Choose the best route."
    entry_node: Annotated[
        str | None, form("Starts at", "By default, the first member.", widget="member", when={"flow_type": ["graph"]})
    ] = None
