"""How much room text takes in a model's context, and how to make it take less."""

from collections.abc import Iterable

from protolink_bus.llm import Attachment, ChatMessage
from protolink_bus.llm.lenient_json import dump

CHARS_PER_TOKEN = 4
_PER_MESSAGE, _PER_FILE = 4, 1500


def tokens(messages: Iterable[ChatMessage]) -> int:
    """An estimate, which errs low for many languages. The loop corrects it by what the model reports."""
    total = 0
    for message in messages:
        chars = len(message.content) + (len(dump(message.tool_calls)) if message.tool_calls else 0)
        total += _PER_MESSAGE + chars // CHARS_PER_TOKEN + sum(map(_file_tokens, message.attachments))
    return total


def _file_tokens(file: Attachment) -> int:
    return len(file.data) // CHARS_PER_TOKEN if file.data and file.media_type.startswith("text/") else _PER_FILE


def shorten(text: str, limit: int) -> str:
    """Both ends of a long text, with a note between them."""
    if len(text) <= limit:
        return text
    head, tail = limit - limit // 4, limit // 4
    note = f"[Shortened: {len(text) - limit:,} of {len(text):,} characters are left out here.]"
    return f"{text[:head]}\n{note}\n{text[len(text) - tail :]}"
