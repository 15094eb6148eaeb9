"""A module: storage, telemetry, a logger, a run store, a policy, knowledge or authentication."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from protolink_bus import CapabilityPolicy
from protolink_bus.storage import MemoryStorage, SQLiteStorage
from protolink_bus.telemetry import RunStore

from ..fields import Count, EnvName, Reserved, Section, WebUrl, form

ModuleType = Literal["storage", "telemetry", "logger", "run_store", "policy", "knowledge", "auth"]
Effect = Literal["allow", "deny", "require_approval"]
IMPLEMENTATIONS = {
    "storage": ["memory", "sqlite"],
    "telemetry": ["local", "langsmith", "langfuse"],
    "logger": ["console", "file", "quiet"],
    "run_store": ["sqlite"],
    "policy": ["capability"],
    "knowledge": ["memory", "sqlite"],
    "auth": ["bearer"],
}
_DEFAULT_PATHS = {
    ("storage", "sqlite"): "storage.db",
    ("telemetry", "local"): "traces.jsonl",
    ("logger", "file"): "protolink.log",
    ("run_store", "sqlite"): "runs.db",
    ("knowledge", "sqlite"): "knowledge.db",
}


def _of(module_type: str, *implementations: str) -> dict[str, list[str]]:
    return {"module_type": [module_type], "implementation": [*implementations] or IMPLEMENTATIONS[module_type]}


def source_kind(source: str) -> Literal["url", "path", "text"]:
    """What a knowledge source is, seen from the working directory."""
    if re.fullmatch(r"\s*https?://\S+\s*", source, re.IGNORECASE):
        return "url"
    return "path" if os.path.exists(os.path.expanduser(source)) else "text"


class ModuleConfig(Section):
    """Storage, knowledge, policy, logs and more."""

    module_type: Annotated[ModuleType, form("Type")] = "storage"
    implementation: Annotated[str, form("Implementation", choices=("module_type", IMPLEMENTATIONS))] = ""
    name: Annotated[str, form("Name", derived="{slug}")]
    path: Annotated[
        str, form("File", "Relative to the working directory.", when={"implementation": ["sqlite", "local", "file"]})
    ] = ""
    namespace: Annotated[str, form("Namespace", when={"module_type": ["storage", "knowledge"]}, derived="{slug}")]
    ttl: Annotated[Count | None, form("Lifetime", "In seconds.", when=_of("storage", "memory"))] = None
    table_name: Annotated[str, form("Table", when=_of("storage", "sqlite"))] = "storage"
    max_traces: Annotated[Count, form("Traces kept in memory", when=_of("telemetry", "local"))] = 1000
    capture_payloads: Annotated[bool, form("Record prompts and results", when=_of("telemetry", "local"))] = True
    api_key_env: Annotated[EnvName | None, form("API key variable", when=_of("telemetry", "langsmith"))] = None
    project_name: Annotated[str | None, form("Project", when=_of("telemetry", "langsmith"))] = None
    public_key_env: Annotated[EnvName | None, form("Public key variable", when=_of("telemetry", "langfuse"))] = None
    secret_key_env: Annotated[EnvName | None, form("Secret key variable", when=_of("telemetry", "langfuse"))] = None
    host: Annotated[WebUrl | None, form("Host", when=_of("telemetry", "langfuse"))] = None
    level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], form("Level", when=_of("logger", "console", "file"))
    ] = "INFO"
    table_prefix: Annotated[str, form("Table prefix", when=_of("run_store"))] = "protolink"
    default_effect: Annotated[Effect, form("Default effect", when=_of("policy"))] = "allow"
    rules: Annotated[
        dict[str, Effect], form("Rules", 'Such as {"files.*": "require_approval"}.', when=_of("policy"))
    ] = Field(default={})
    description: Annotated[str, form("Description", widget="text", when=_of("knowledge"))] = ""
    sources: Annotated[list[str], form("Sources", "URLs, files, folders or plain text.", when=_of("knowledge"))] = (
        Field(default=[])
    )
    default_k: Annotated[int, Field(ge=1, le=50), form("Passages a search", when=_of("knowledge"))] = 5
    context_max_chars: Annotated[Count, form("Characters a search", when=_of("knowledge"))] = 12000
    secret_env: Annotated[
        EnvName | None, form("Secret variable", "Holds the key that signs the tokens.", when=_of("auth"))
    ] = None
    algorithm: Annotated[Literal["HS256", "HS384", "HS512"], form("Algorithm", when=_of("auth"))] = "HS256"
    issuer: Annotated[str | None, form("Issuer", when=_of("auth"))] = None
    audience: Annotated[str | None, form("Audience", when=_of("auth"))] = None
    leeway_seconds: Annotated[NonNegativeInt, form("Clock leeway", "In seconds.", when=_of("auth"))] = 0
    advanced: Reserved = Field(default={})

    @property
    def file(self) -> str | None:
        """The file that it writes, if it writes one."""
        default = _DEFAULT_PATHS.get((self.module_type, self.implementation))
        return default and (self.path or default)

    @classmethod
    def is_unset(cls, key: str, value: object) -> bool:
        # Saved files carry blank leftovers of other module types.
        return key in cls.model_fields and value in (None, "")

    @field_validator("level", mode="before")
    @classmethod
    def _any_case(cls, level: Any) -> Any:
        return level.upper() if isinstance(level, str) else level

    @field_validator("implementation")
    @classmethod
    def _fits_type(cls, implementation: str, info: ValidationInfo) -> str:
        if (known := IMPLEMENTATIONS.get(info.data.get("module_type", ""))) is None:
            return implementation
        if implementation not in ("", *known):
            raise ValueError(f"must be {' or '.join(known)} for {info.data['module_type']}")
        return implementation or known[0]

    @field_validator("project_name")
    @classmethod
    def _fits_a_header(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and not name.strip().isprintable() and cls.applies("project_name", info.data):
            raise ValueError("must be one line of printable text")
        return name

    @field_validator("secret_env")
    @classmethod
    def _auth_needs_it(cls, name: str | None, info: ValidationInfo) -> str | None:
        if not name and info.data.get("module_type") == "auth":
            raise ValueError("name the environment variable that holds the signing key")
        return name

    @field_validator("path", "namespace", "ttl", "table_name", "table_prefix", "rules")
    @classmethod
    def _runtime_takes_it(cls, value: Any, info: ValidationInfo) -> Any:
        """The runtime's own classes judge. Making one touches no file."""
        if not cls.applies(field := str(info.field_name), info.data):
            return value
        if field == "path" and os.path.expanduser(value).startswith("~"):
            raise ValueError("starts at the home folder of a user who does not exist")
        match info.data.get("module_type"), field:
            case "storage", "path" if value:
                SQLiteStorage(value)
            case "storage", "namespace" | "ttl":
                MemoryStorage(**{field: value})
            case _, "table_name":
                SQLiteStorage("any.db", table_name=value)
            case _, "table_prefix":
                RunStore(table_prefix=value)
            case _, "rules":
                CapabilityPolicy(value)
        return value
