"""The keys and tokens that are known by their look, wherever they stand. The pattern is also valid JavaScript."""

import re

_SHAPES = (
    r"AIza[\w-]{16,}",  # Google
    r"(?:ya29\.|AQ\.Ab)[\w.-]{20,}",
    # OpenAI, Anthropic and many more. Neither words with hyphens nor a row of x's is a key.
    r"(?:sk|csk|xai|pplx|nvapi|glpat|tvly|xox[abps])-(?![xX]{8})(?=[\w-]{0,99}?(?:\d{3}|[A-Z]|[a-z0-9]{16}))[\w-]{20,}",
    r"(?:hf|gsk|gh[opsu]|r8|fw|[sr]k_live|[sr]k_test|lsv2_pt|lsv2_sk|github_pat)_(?![xX]{8})[A-Za-z0-9]{20}\w*",
    r"tgp_v1_[\w-]{20,}",
    r"(?:AKIA|ASIA)(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}(?![A-Z0-9])",  # AWS
    r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",  # a JWT
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s*[A-Za-z0-9+/=]{20}[A-Za-z0-9+/=\s]*",
)
KEY_SHAPE = rf"(?<![A-Za-z0-9])(?:{'|'.join(_SHAPES)})"


def mask_keys(text: str) -> str:
    return re.sub(KEY_SHAPE, "***", text, flags=re.ASCII)
