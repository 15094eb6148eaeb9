"""What others can discover about an agent."""

from collections.abc import Sequence
from typing import Any, Protocol, TypedDict, cast

from msgspec import Struct


class AgentSkill(Struct, omit_defaults=True, repr_omit_defaults=True):
    """One thing that an agent can do, as listed on its card."""

    id: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    """Present if the skill is a tool that can be called directly."""
    output_schema: dict[str, Any] | None = None
    tags: list[str] = []
    examples: list[Any] = []


class AgentCard(Struct, omit_defaults=True, repr_omit_defaults=True):
    """An agent's entry in the registry: its name, description, skills and running replicas."""

    name: str
    description: str = ""
    role: str = "worker"
    version: str = "1.0.0"
    tags: list[str] = []
    input_formats: tuple[str, ...] = ("text/plain",)
    output_formats: tuple[str, ...] = ("text/plain",)
    skills: list[AgentSkill] = []
    capabilities: dict[str, Any] = {}
    """The runtime sets `has_llm`, `tool_calling`, `supports_inference`, `streaming` and `delegation`."""
    metadata: dict[str, Any] = {}
    advertised: bool = True
    """If not, it can be reached by name, but models and `discover` are not told of it."""
    expose_chat: bool = True
    expose_a2a: bool = True

    # The registry fills in the rest for its readers.
    replicas: list[str] = []
    """The ids of the workers that are up."""
    outdated_replicas: list[str] = []
    """Those among them that serve another card than this, the newest."""


class CardOptions(TypedDict, total=False):
    """The fields that an agent's author gives as keywords."""

    role: str
    version: str
    tags: Sequence[str]
    input_formats: Sequence[str]
    output_formats: Sequence[str]
    capabilities: dict[str, Any]
    metadata: dict[str, Any]
    advertised: bool
    expose_chat: bool
    expose_a2a: bool


class _Served(Protocol):
    def served_agents(self) -> object: ...


Addressee = str | AgentCard | _Served
"""An agent or a named flow, its card, or its name."""


def name_of(agent: Addressee) -> str:
    return cast(str, getattr(agent, "name", agent))
