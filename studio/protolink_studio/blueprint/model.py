"""A blueprint: a project, its nodes and the edges between them."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, field_validator

from .fields import JsonObject, NonBlank, Section, form
from .kinds import AgentConfig, FlowConfig, LLMConfig, ModuleConfig, RegistryConfig, ToolConfig
from .names import slug
from .problems import Problem

ID = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
Id = Annotated[str, Field(pattern=ID)]
Coordinate = Annotated[float, Field(ge=-100_000, le=100_000)]


def _cut(length: int) -> AfterValidator:
    return AfterValidator(lambda text: text.strip()[:length].rstrip())


class Outline(Section):
    """The levels above `config`, where unknown keys are dropped and blank ones take their default."""

    model_config = ConfigDict(extra="ignore")

    @classmethod
    def is_unset(cls, key: str, value: object) -> bool:
        return value is None or (isinstance(value, str) and not value.strip())


class Project(Outline):
    name: Annotated[str, _cut(80), form("Name", "Names the generated module.")] = "my_protolink_mesh"
    description: Annotated[str, _cut(500), form("Description", widget="text")] = "A mesh of agents."

    @field_validator("name")
    @classmethod
    def _has_slug(cls, name: str) -> str:
        if not slug(name):
            raise ValueError("needs at least one ASCII letter or digit")
        return name


class BaseNode(Outline):
    id: Id
    kind: str
    label: Annotated[str, _cut(100)]
    x: Coordinate = 80
    y: Coordinate = 80
    config: Section

    @classmethod
    def config_model(cls) -> Any:
        return cls.model_fields["config"].annotation

    @classmethod
    def prepare(cls, data: JsonObject) -> JsonObject:
        """Fill in the defaults that follow from the label."""
        kind = data["kind"] = cls.model_fields["kind"].default
        label, config = data.setdefault("label", kind.capitalize()), data.get("config", {})
        if isinstance(config, dict):
            model, label = cls.config_model(), str(label).strip()[:100]
            data["config"] = config = dict(config)
            for key in model.model_fields:
                if (derived := model.hint(key, "derived")) and model.is_unset(key, config.get(key)):
                    config[key] = derived.format(label=label, slug=slug(label) or kind)
        return data

    @property
    def name(self) -> str:
        """The text that its runtime name is made from."""
        return str(getattr(self.config, "name", self.label))

    @property
    def typed_name(self) -> str:
        """Its name, or the label if the name only follows from that. A slug loses all but ASCII."""
        return self.label if self.name == (slug(self.label) or self.kind) else self.name


class AgentNode(BaseNode):
    kind: Literal["agent"] = "agent"
    config: AgentConfig


class LLMNode(BaseNode):
    kind: Literal["llm"] = "llm"
    config: LLMConfig


class ToolNode(BaseNode):
    kind: Literal["tool"] = "tool"
    config: ToolConfig

    @property
    def name(self) -> str:
        return self.config.tool_name

    @property
    def typed_name(self) -> str:
        return self.name if self.config.implementation == "builtin" else super().typed_name


class RegistryNode(BaseNode):
    kind: Literal["registry"] = "registry"
    config: RegistryConfig


class FlowNode(BaseNode):
    kind: Literal["flow"] = "flow"
    config: FlowConfig


class ModuleNode(BaseNode):
    kind: Literal["module"] = "module"
    config: ModuleConfig


Node = AgentNode | LLMNode | ToolNode | RegistryNode | FlowNode | ModuleNode
NODES: dict[str, type[Node]] = {
    "agent": AgentNode,
    "llm": LLMNode,
    "tool": ToolNode,
    "registry": RegistryNode,
    "flow": FlowNode,
    "module": ModuleNode,
}

# What may be joined, in either direction. A module may be narrowed to one type.
PAIRS = (
    ("agent", "llm"),
    ("agent", "tool"),
    ("agent", "registry"),
    ("agent", "module"),
    ("agent", "agent"),
    ("agent", "flow"),
    ("flow", "flow"),
    ("flow", "registry"),
    ("registry", "module:storage"),
)


class Condition(Section):
    """A test on the output of the graph member that an edge leaves. Case and outer spaces do not count."""

    test: Annotated[Literal["contains", "not_contains", "equals", "route"], form("Output")] = "contains"
    value: Annotated[NonBlank, form("Value", "Text to look for, or a route key. Case does not count.")]


class Edge(Outline):
    id: Id
    source: str = Field(alias="from")
    target: str = Field(alias="to")
    relation: Annotated[str, AfterValidator(lambda text: text.strip().lower().replace(" ", "_")[:32])] = "auto"
    label: Annotated[str, _cut(80), form("Label", "For a router, this is the route's key.")] = ""
    order: Annotated[int, form("Order", "Lower comes first.")]
    condition: Condition | None = None


class Blueprint(Outline):
    """A valid blueprint, with its defaults filled in. Get one from `validate_blueprint` or `load_blueprint`."""

    version: int = 1
    project: Project = Project()
    nodes: list[Annotated[Node, Field(discriminator="kind")]] = Field(default=[])
    edges: list[Edge] = Field(default=[])
    _dropped: tuple[Problem, ...] = ()

    @property
    def dropped(self) -> tuple[Problem, ...]:
        """A warning for each unknown key that its file had."""
        return self._dropped

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != 1:
            raise ValueError("only version 1 of the format is known")
        return version

    def to_json(self) -> JsonObject:
        return self.model_dump(mode="json")

    @property
    def digest(self) -> str:
        """Changes with anything but the layout."""
        content = self.model_dump(mode="json", exclude={"nodes": {"__all__": {"x", "y"}}})
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()
