"""The key of each of a router's members. links.js draws the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from .model import Edge, Node
from .names import slug

Link = tuple[Edge, Node]


def route_key(text: str) -> str:
    """A slug that keeps the letters of any script: `Lost Property` gives `lost_property`, and `Возврат` `возврат`."""
    if text.isascii():
        return slug(text)
    text = unicodedata.normalize("NFC", text).lower()
    spaced = "".join(char if re.match("[LMN]|So", unicodedata.category(char)) else " " for char in text)
    return "_".join(spaced.split())[:45]  # a key may have 200 bytes


def wanted_key(edge: Edge, member: Node) -> str:
    return route_key(edge.label) or route_key(member.typed_name) or member.kind


def route_keys(links: Sequence[Link]) -> list[str]:
    """Each its own, so that every route can be taken. Of equal keys the last stays, as it wins in Protolink."""
    wanted = [wanted_key(*link) for link in links]
    taken, keys = {key.casefold() for key in wanted}, []
    for index, base in enumerate(wanted):
        key, count = base, 1
        if base.casefold() in map(str.casefold, wanted[index + 1 :]):
            while key.casefold() in taken:
                count += 1
                key = f"{base}_{count}"
            taken.add(key.casefold())
        keys.append(key)
    return keys


def ascii_keys(links: Sequence[Link]) -> dict[str, Node]:
    """Protolink's keys, where they differ and name one member. A saved prompt or reply may spell them out."""
    slugs = [slug(edge.label) or slug(member.name) for edge, member in links]
    counts, own = Counter(slugs), {key.casefold() for key in route_keys(links)}
    return {
        key: member for key, (_, member) in zip(slugs, links, strict=True) if counts[key] == 1 and key not in {"", *own}
    }
