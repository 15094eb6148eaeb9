"""A2A's parts and the mesh's, into each other."""

from protolink_bridges.a2a import types as a2a
from protolink_bus import Part


def from_a2a(part: a2a.Part) -> Part:
    # In the mesh, that key replaces the type of answer that an agent has declared, which no outsider may do.
    metadata = {key: value for key, value in part.metadata.items() if key != "output_schema"}
    if part.text is not None:
        kind, content = "text", part.text
    elif part.raw is not None:
        return Part("file", part.raw, part.media_type or "application/octet-stream", part.filename, metadata)
    elif part.url is not None:
        kind, content = "uri", part.url
    else:
        kind, content = "json", part.data
    return Part(kind, content, part.media_type, part.filename, metadata)


def to_a2a(part: Part) -> a2a.Part:
    content, rest = part.content, (part.media_type, part.filename, part.metadata)
    if part.type == "tool_call":
        return a2a.Part(data={"tool": content["tool_name"], "args": content.get("args", {})})
    if part.type == "file":
        return a2a.Part(None, content, None, None, *rest)
    if part.type == "uri":
        return a2a.Part(None, None, content, None, *rest)
    if isinstance(content, str) and part.type != "json":
        return a2a.Part(content, None, None, None, *rest)
    return a2a.Part(None, None, None, content, *rest)


def text_of(parts: list[a2a.Part]) -> str:
    return "".join(part.text or "" for part in parts)
