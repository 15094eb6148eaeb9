"""A model: its provider and its settings."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from ..fields import Count, EnvName, JsonObject, Section, Sparse, WebUrl, as_number, form

Provider = Literal[
    "mock",
    "openai",
    "anthropic",
    "gemini",
    "grok",
    "deepseek",
    "huggingface",
    "ollama",
    "lmstudio",
    "openai-compatible",
    "vllm",
    "llama.cpp-server",
    "llama.cpp-local",
]
MOCK_MODEL = "mock-gpt"
_SERVERS = ("ollama", "lmstudio", "openai-compatible", "vllm", "llama.cpp-server")
_NUMERIC_PARAMS = ("temperature", "max_tokens", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_MOCK = {"provider": ["mock"]}


def _all_but(*providers: str) -> dict[str, list[str]]:
    return {"provider": [provider for provider in get_args(Provider) if provider not in providers]}


class LLMAdvanced(Sparse):
    sequential_responses: Annotated[
        list[Any] | None, form("Scripted replies", "A JSON list of answers or actions, used in turn.", when=_MOCK)
    ] = None
    mock_responses: Annotated[
        JsonObject | None, form("Replies by keyword", "A JSON object from a word in the prompt to a reply.", when=_MOCK)
    ] = None
    metrics_profile: Annotated[
        Any,
        form("Metrics profile", "Its context_window, input_cost_per_million, output_cost_per_million and currency."),
    ] = None


class LLMConfig(Section):
    """A hosted, local or mock language model."""

    provider: Annotated[Provider, form("Provider")] = "mock"
    model: Annotated[str, form("Model", "Leave it blank for the provider's default.")] = ""
    default_response: Annotated[
        str, form("Reply", "What the mock answers, unless Advanced has scripted replies.", widget="text", when=_MOCK)
    ] = "Studio mock response"
    api_key_env: Annotated[
        EnvName | None,
        form(
            "API key variable",
            "The name of an environment variable, never the key.",
            when=_all_but("mock", "ollama", "llama.cpp-server", "llama.cpp-local"),
        ),
    ] = None
    base_url: Annotated[WebUrl | None, form("Base URL", when=_all_but("mock", "huggingface", "llama.cpp-local"))] = None
    temperature: Annotated[float | None, form("Temperature", group="Tuning")] = None
    max_tokens: Annotated[Count | None, form("Output token limit", group="Tuning")] = None
    model_params: Annotated[JsonObject, form("Other parameters", group="Tuning")] = Field(default={})
    supports_tool_calling: Annotated[
        bool,
        form(
            "Native tool calls", group="Tuning", when={"provider": [*_SERVERS, "grok", "deepseek", "llama.cpp-local"]}
        ),
    ] = False
    headers: Annotated[
        dict[str, str],
        form(
            "Headers",
            'For a secret, name its variable: {"X-Key_env": "MY_KEY"}.',
            group="Tuning",
            when={"provider": _SERVERS},
        ),
    ] = Field(default={})
    max_parse_failures: Annotated[NonNegativeInt, form("Malformed replies allowed", group="Tuning")] = 3
    metrics_enabled: Annotated[bool, form("Collect metrics", group="Tuning")] = True
    advanced: Annotated[LLMAdvanced, form("Advanced", group="Advanced")] = LLMAdvanced()

    @property
    def params(self) -> JsonObject:
        """`model_params`, overwritten by `temperature` and `max_tokens`."""
        return self.model_params | self.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)

    @property
    def header_variables(self) -> dict[str, str]:
        """The variable that holds each secret header, by the header's name."""
        return {key.removesuffix("_env"): name for key, name in self.headers.items() if key.endswith("_env") and name}

    @property
    def url(self) -> str | None:
        """`base_url`, with the format's default for the one provider that has none of its own."""
        return self.base_url or ("http://localhost:1234/v1" if self.provider == "openai-compatible" else None)

    @property
    def profile(self) -> JsonObject:
        """What `metrics_profile` sets, as a model's options. Its other keys only describe the model."""
        given = self.advanced.metrics_profile if isinstance(self.advanced.metrics_profile, dict) else {}
        found: JsonObject = {}
        if type(window := as_number(given.get("context_window"))) is int and window > 0:
            found["context_window"] = window
        for name in "input_cost_per_million", "output_cost_per_million":
            if type(price := as_number(given.get(name))) in (int, float) and 0 <= price < 1e15:
                found[name] = price
        if isinstance(given.get("currency"), str):
            found["currency"] = given["currency"]
        return found

    @classmethod
    def prepare(cls, data: JsonObject) -> JsonObject:
        """`advanced` may repeat the plain fields, which win unless they are empty."""
        if not isinstance(data.get("advanced"), dict):
            return data
        advanced = data["advanced"] = dict(data["advanced"])
        advanced.pop("default_response", None)
        names = "model model_params max_parse_failures metrics_enabled base_url headers supports_tool_calling"
        for name in names.split():
            if (value := advanced.pop(name, None)) not in (None, "") and data.get(name) in (None, "", {}):
                data[name] = value
        return data

    @field_validator("model_params")
    @classmethod
    def _numbers_are_numbers(cls, params: JsonObject) -> JsonObject:
        return {key: as_number(value) if key in _NUMERIC_PARAMS else value for key, value in params.items()}

    @field_validator("headers")
    @classmethod
    def _http_can_carry_them(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(text.isascii() and text.strip().isprintable() for pair in headers.items() for text in pair):
            raise ValueError("may hold only printable ASCII")
        return headers

    @field_validator("model")
    @classmethod
    def _has_default(cls, model: str, info: ValidationInfo) -> str:
        provider, model = info.data.get("provider"), model.strip()
        if not model and provider in ("vllm", "llama.cpp-local"):
            raise ValueError(f"{provider} has no default model, so name one")
        return model or (MOCK_MODEL if provider == "mock" else "")

    @field_validator("api_key_env", "base_url", "headers", "supports_tool_calling")
    @classmethod
    def _provider_has_it(cls, value: Any, info: ValidationInfo) -> Any:
        if value and "provider" in info.data and not cls.applies(str(info.field_name), info.data):
            raise ValueError(f"the {info.data['provider']} provider has no use for this, so clear it")
        return value
