"""A task as the messages that open a turn."""

import binascii
import mimetypes
from collections.abc import Sequence

from protolink_bus.data.content import Message, Part
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import RejectedError
from protolink_bus.llm import Attachment, ChatMessage

_UNKNOWN = "application/octet-stream"


def opening(task: Task) -> list[ChatMessage]:
    """Turn a task into chat messages: its earlier messages, any artifacts that they do not repeat, then the prompt."""
    *earlier, prompt = [chat_message(each) for each in task.messages] or [ChatMessage("user")]
    prompt.role = "user"
    if not earlier and not task.artifacts:
        return [prompt]
    said = [message.content for message in (*earlier, prompt)]
    for artifact in task.artifacts:
        message = _message(artifact.parts)
        if artifact.kind != "preview" and (message.attachments or not any(message.content in each for each in said)):
            message.content = f"Made earlier ({artifact.name or artifact.kind}):\n{message.content}"
            earlier.append(message)
    if earlier and earlier[0].role == "assistant":  # some APIs let only a user begin
        earlier[0] = ChatMessage("user", f"An agent said earlier:\n{earlier[0].content}")
    return [*earlier, prompt]


def chat_message(source: Message) -> ChatMessage:
    """A caller's "system" message is a caller's text all the same, and a model's own messages carry no files."""
    message = _message(source.parts)
    if step := source.metadata.get("output_of"):
        message.content = f'Output of the step "{step}":\n{message.content}'
    elif source.role in ("agent", "assistant") and not message.attachments:
        message.role = "assistant"
    return message


def _message(parts: Sequence[Part]) -> ChatMessage:
    if len(parts) == 1 and parts[0].type in ("infer", "text"):
        return ChatMessage("user", as_text(parts[0].content))
    texts, files = [], []
    for part in parts:
        kind = part.media_type
        if part.type == "file":
            if kind in (None, _UNKNOWN):
                kind = mimetypes.guess_type(part.filename or "")[0]
            files.append(Attachment(kind or _UNKNOWN, _data(part), filename=part.filename))
        elif (
            part.type == "uri"
            and (kind := kind or mimetypes.guess_type(as_text(part.content))[0])
            and _fetchable(part, kind)
        ):
            files.append(Attachment(kind, url=part.content, filename=part.filename))
        else:
            texts.append(as_text(part.content))
    return ChatMessage("user", "\n\n".join(texts), files or ())


def _fetchable(part: Part, media_type: str) -> bool:
    """Providers fetch pictures and PDFs from the web. Any other link is text, for the model's tools to open."""
    on_the_web = isinstance(part.content, str) and part.content.startswith(("http://", "https://"))
    return on_the_web and (media_type.startswith("image/") or media_type == "application/pdf")


def _data(part: Part) -> bytes:
    try:
        return part.data
    except (binascii.Error, TypeError, ValueError):
        raise RejectedError(f"The content of the file {part.filename or '(unnamed)'} is not base64.") from None
