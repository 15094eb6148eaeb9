"""Names that are safe in Python and on the bus, made from any text."""

import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping


def slug(text: str) -> str:
    """`Late Fees` gives `late_fees`. Empty if the text has no ASCII letter or digit."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_").lower()
    return (f"studio_{name}" if name[:1].isdigit() else name)[:80]


def unique_names(wanted: Iterable[str]) -> Iterator[str]:
    """Each slug as an identifier of its own: a keyword gets `_`, and a repeat `_2`, `_3`..."""
    taken: set[str] = set()
    for base in wanted:
        name, count = f"{base}_" if keyword.iskeyword(base) else base, 1
        while name in taken:
            count += 1
            name = f"{base}_{count}"
        taken.add(name)
        yield name


def kept_names(typed: Mapping[str, str], usable: Callable[[str], bool]) -> dict[str, str]:
    """For each runtime name, the name as it was typed, unless that is not usable or is another's."""
    taken, kept = set(typed), {}
    for name, wanted in typed.items():
        kept[name] = wanted if usable(wanted) and wanted not in taken else name
        taken.add(kept[name])
    return kept
