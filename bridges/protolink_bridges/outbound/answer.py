"""A remote task's answer, put together from the artifacts and messages over which an agent may spread it."""

from itertools import groupby, pairwise

import regex
from msgspec.structs import replace

from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.parts import from_a2a, text_of
from protolink_bus import Artifact, Part

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…]\W*$")


def artifacts_of(remote: a2a.Task) -> list[Artifact]:
    """Its artifacts and, unless one of them is all there is, a last one with the whole: models and flows read that.

    What the agent said comes first in it, so that the last part, which is the task's result, is an artifact's.
    """
    made = [Artifact(incoming(each.parts), name=each.name, metadata=each.metadata) for each in remote.artifacts]
    closing = incoming(remote.status.message.parts) if remote.status.message else []
    parts = [part for each in made for part in each.parts]
    said = _not_in(list(map(from_a2a, _pieces(remote.history))), [*closing, *parts])
    said += _not_in(_not_in(closing, parts), said[-1:])
    filled = [each for each in made if each.parts]
    if not said and len(filled) <= 1:
        return made
    for each in filled:
        said += [Part.text(f"[{each.name}]"), *each.parts] if each.name and len(filled) > 1 else each.parts
    return [*made, Artifact(said, name="answer" if made else None)]


def joined(parts: list[a2a.Part]) -> list[a2a.Part]:
    """Chunks of text, each a part of its own on the wire, as one text again."""
    whole: list[a2a.Part] = []
    for is_text, group in groupby(parts, lambda part: part.text is not None):
        run = list(group)
        whole += [replace(run[0], text=text_of(run))] if is_text else run
    return whole


def incoming(parts: list[a2a.Part]) -> list[Part]:
    return list(map(from_a2a, joined(parts)))


def _pieces(messages: list[a2a.Message]) -> list[a2a.Part]:
    """A2A does not say how a row of messages makes a text, and agents do it in three ways."""
    parts = [part for each in messages for part in joined(each.parts) if part.text != ""]
    texts = [part.text for part in parts if part.text]
    if all(len(after) > len(before) and after.startswith(before) for before, after in pairwise(texts)):
        return [part for part in parts if not part.text or part.text == texts[-1]]  # each is the text so far
    if len({each.message_id for each in messages}) == 1 or _are_tokens(texts):
        return joined(parts)
    return parts  # whole sentences


def _are_tokens(texts: list[str]) -> bool:
    """A space at an edge shows it. In a script that has no spaces, a break inside a sentence does."""
    if any(text[0] == " " or text[-1] == " " for text in texts):
        return True
    is_unspaced = any(map(_UNSPACED.search, texts)) and not any(" " in text for text in texts)
    return is_unspaced and not all(_SENTENCE_END.search(text[-8:]) for text in texts[:-1])


def _not_in(parts: list[Part], others: list[Part]) -> list[Part]:
    """Agents often end by repeating what they have sent."""
    texts = ["".join(_text(each).split()) for each in others]
    repeated = "".join(word for each in parts for word in _text(each).split()) in ("".join(texts), *texts)
    return [each for each in parts if not (repeated if each.type == "text" else each in others)]


def _text(part: Part) -> str:
    return part.content if part.type == "text" else ""
