"""An agent: its card, its prompt and its memory."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from protolink_bus.addresses import is_plain_path

from ..fields import Count, JsonObject, NonBlank, Reserved, Seconds, Sparse, Verbosity, form
from .transport import Address, Reachable, Transport


class Capabilities(Sparse):
    """What the card claims. Anything left out follows from the agent itself."""

    streaming: bool | None = None
    push_notifications: bool | None = None
    state_transition_history: bool | None = None
    delegation: bool | None = None
    has_llm: bool | None = None
    message_batching: bool | None = None
    tool_calling: bool | None = None
    multi_step_reasoning: bool | None = None
    timeout_support: bool | None = None
    rag: bool | None = None
    code_execution: bool | None = None
    supports_inference: bool | None = None
    max_concurrency: Count | None = None


class Interface(Address):
    transport: Transport = "http"
    protocol_version: str | None = Field(default=None, alias="protocolVersion")


class AgentConfig(Reachable):
    """Takes tasks, with a model, tools or both."""

    name: Annotated[NonBlank, form("Name", "What callers and other agents call it.", derived="{slug}")]
    description: Annotated[
        NonBlank,
        form("Description", "Other models read this to decide when to call.", widget="text", derived="{label} agent."),
    ]
    system_prompt: Annotated[str, form("System prompt", widget="text")] = ""
    expose_chat: Annotated[bool, form("Allow chat")] = True
    override_system_prompt: Annotated[
        bool, form("Replace the built-in prompt", "Otherwise the system prompt is added to it.", group="Behaviour")
    ] = False
    retrieval: Annotated[
        Literal["auto", "always", "required"], form("Retrieval", "When it searches its knowledge.", group="Behaviour")
    ] = "auto"
    state: Annotated[list[Literal["conversation", "tools", "task", "flow"]], form("Remembers", group="Behaviour")] = (
        Field(default=[])
    )
    verbosity: Annotated[Verbosity, form("Verbosity", "0 is silent and 2 is debug.", group="Behaviour")] = 1
    advertise: Annotated[bool, form("Advertise", "If off, it is reachable but not listed.", group="Card")] = Field(
        default=True, alias="register"
    )
    role: Annotated[
        Literal["worker", "orchestrator", "gateway", "interface", "observer"], form("Role", group="Card")
    ] = "worker"
    version: Annotated[str, form("Version", group="Card")] = "1.0.0"
    tags: Annotated[list[str], form("Tags", group="Card")] = Field(default=[])
    skills: Annotated[Literal["auto", "fixed"], form("Skills", "With auto, each tool is a skill.", group="Card")] = (
        "auto"
    )
    input_formats: Annotated[list[str], form("Input formats", group="Card")] = Field(default=["text/plain"])
    output_formats: Annotated[list[str], form("Output formats", group="Card")] = Field(default=["text/plain"])
    capabilities: Annotated[Capabilities, form("Capabilities", group="Card", widget="json")] = Capabilities()
    security_schemes: Annotated[JsonObject, form("Security schemes", group="Card")] = Field(default={})
    interfaces: Annotated[list[Interface], form("Other interfaces", group="Card")] = Field(default=[])
    a2a: Annotated[bool, form("Speak A2A", group="Network", when={"transport": ["http"]})] = False
    discovery_ttl: Annotated[NonNegativeInt, form("Discovery cache", "In seconds.", group="Network")] = 0
    registry_heartbeat_interval: Annotated[Seconds | None, form("Heartbeat", "In seconds.", group="Network")] = None
    advanced: Reserved = Field(default={})

    @property
    def path(self) -> str | None:
        """The path of its `url`, if it has one that a bridge can serve."""
        path = urlsplit(self.url).path.rstrip("/")
        return path if self.transport != "runtime" and path and is_plain_path(path) else None

    @field_validator("a2a")
    @classmethod
    def _needs_http(cls, a2a: bool, info: ValidationInfo) -> bool:
        if a2a and info.data.get("transport", "http") != "http":
            raise ValueError("A2A needs the http transport")
        return a2a
