"""A tool: a built-in one, or the outline of one's own."""

import json
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ..fields import JsonObject, Section, form

_CUSTOM = {"implementation": ["custom"]}


class ToolConfig(Section):
    """A built-in tool, or a function of your own."""

    implementation: Annotated[Literal["builtin", "custom"], form("Implementation")] = "custom"
    builtin: Annotated[
        Literal["calculator", "current_datetime", "fetch_url", "web_search"],
        form("Built-in tool", when={"implementation": ["builtin"]}),
    ] = "calculator"
    name: Annotated[str, form("Name", when=_CUSTOM, derived="{slug}")]
    description: Annotated[str, form("Description", widget="text", when=_CUSTOM, derived="{label} tool.")]
    input_schema: Annotated[JsonObject, form("Arguments", "A JSON Schema.", when=_CUSTOM)] = Field(
        default={"type": "object", "additionalProperties": True}
    )
    capabilities: Annotated[
        list[str], form("Capabilities", "What a policy judges, such as files.write.", when=_CUSTOM)
    ] = Field(default=[])
    response_template: Annotated[
        str, form("Placeholder reply", "Returned until you write the code.", when=_CUSTOM, derived="{label} completed.")
    ]
    output_schema: Annotated[JsonObject, form("Result", "A JSON Schema.", group="Card", when=_CUSTOM)] = Field(
        default={"type": "object"}
    )
    tags: Annotated[list[str], form("Tags", group="Card", when=_CUSTOM)] = Field(default=[])
    examples: Annotated[list[Any], form("Examples", group="Card", when=_CUSTOM)] = Field(default=[])
    args: Annotated[JsonObject, form("Sample arguments", "Never applied to a call.", group="Card", when=_CUSTOM)] = (
        Field(default={})
    )

    @property
    def tool_name(self) -> str:
        """What a model calls it."""
        return self.builtin if self.implementation == "builtin" else self.name

    @field_validator("name")
    @classmethod
    def _custom_is_named(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("implementation") == "custom" and not name.strip():
            raise ValueError("must not be blank")
        return name

    @field_validator("input_schema", "output_schema")
    @classmethod
    def _is_json_schema(cls, schema: JsonObject, info: ValidationInfo) -> JsonObject:
        if info.data.get("implementation") == "custom":
            _check_schema(json.dumps(schema))
        return schema


@lru_cache(maxsize=256)  # the check is slow, and the editor validates after every edit
def _check_schema(text: str) -> None:
    from jsonschema import Draft202012Validator, SchemaError, validators

    schema = json.loads(text, object_hook=_with_few_types)
    dialect = schema if isinstance(schema.get("$schema"), str) else {}
    try:
        validators.validator_for(dialect, default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"is not a JSON Schema: at {error.json_path}, {error.message[:200]}") from None


def _with_few_types(part: JsonObject) -> JsonObject:
    """The checker would compare each item of such a list with every other."""
    if isinstance(types := part.get("type"), list) and len(types) > 100:
        raise ValueError(f"is not a JSON Schema: a `type` lists {len(types):,} types")
    return part
