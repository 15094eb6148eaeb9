"""Made-up keys in each place where people paste one, and values that only resemble a key."""

MARK = "hU5h"
GOOGLE = f"AIza{'Sy' + MARK}_{'aB3d_' * 5}xyz"
OPENAI = f"sk-proj-{MARK * 10}"
OPAQUE = MARK * 8
_SERVER = {"provider": "vllm", "model": "small"}

LEAKS = [
    ("llm", {"provider": "gemini", "api_key_env": GOOGLE}),
    ("llm", {"model": OPENAI}),
    ("llm", {"model": OPAQUE}),
    ("llm", {"advanced": {"model": GOOGLE}}),
    ("llm", _SERVER | {"base_url": f"https://box/v1?key={MARK}&v=1"}),
    ("llm", _SERVER | {"base_url": f"https://box/v1?v=1&Subscription-Key={MARK}"}),
    ("llm", _SERVER | {"base_url": f"https://box/v1?code={OPAQUE}"}),
    ("llm", _SERVER | {"base_url": f"https://box/{OPENAI}/v1"}),
    ("llm", {"model_params": {"key": MARK}}),
    ("llm", {"model_params": {"extra_body": {"vendorApiKey": MARK}}}),
    ("llm", {"model_params": {"anything": [OPAQUE]}}),
    ("llm", {"model_params": {OPENAI: 1}}),
    ("llm", _SERVER | {"headers": {"Ocp-Apim-Subscription-Key": MARK}}),
    ("llm", _SERVER | {"headers": {"CF-Access-Client-Secret": MARK}}),
    ("llm", _SERVER | {"headers": {"X-Gate": f"Bearer {MARK}"}}),
    ("llm", _SERVER | {"headers": {"X-Key_env": GOOGLE}}),
    ("agent", {"system_prompt": f"Call it with {GOOGLE}, please."}),
    ("agent", {"tags": [f"ghp_{OPAQUE}"]}),
    ("tool", {"examples": [{"accessToken": MARK}]}),
    ("module", {"module_type": "knowledge", "sources": [f"https://box/a.pdf?sv=1&sig={OPAQUE}"]}),
    ("module", {"module_type": "telemetry", "implementation": "langfuse", "host": f"https://box?token={MARK}"}),
]
HARMLESS = [
    ("llm", {"model": "meta-llama/Meta-Llama-3.1-405B-Instruct-FP8"}),
    ("llm", {"model": f"owner/model:{'ab12' * 16}"}),
    ("llm", {"model_params": {"max_tokens": 5, "eos_token": "</s>", "prompt_cache_key": "a", "user": "ab12" * 16}}),
    ("llm", _SERVER | {"base_url": f"https://box/{'ab12' * 8}/v1?api-version=2024-06-01"}),
    ("llm", _SERVER | {"headers": {"X-Project-Id": "ab12" * 8, "X-Title": "Monkey", "X-Key_env": "TEAM_KEY"}}),
    (
        "agent",
        {"system_prompt": "Use sk-learn-and-other-such-libraries. A key looks like sk-xxxxxxxxxxxxxxxxxxxxxxxx."},
    ),
    ("module", {"module_type": "knowledge", "sources": ["https://box/issue?key=PROJ-12"]}),
]
