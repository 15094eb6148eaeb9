"""Tool calls from the pieces of a stream, each once, however a server cuts, labels and repeats them."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from protolink_bus.data.surrogates import mend
from protolink_bus.llm.lenient_json import load_object, load_strict_object
from protolink_bus.llm.providers.nesting import Nesting

Json = dict[str, Any]

_NOT_SPACE = re.compile(r"\S")
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass
class Piece:
    """What one event says of a call. Any part may be missing."""

    index: Any = None
    id: str | None = None
    name: str | None = None
    arguments: Any = None
    """JSON text or a part of it, or else the whole value."""
    extra: Json | None = None
    """What the server wants back with the call."""
    event: int | None = None
    """Calls that one event lists are separate, even with no id or index to say so."""
    telling: int = 0
    """It changes when the server has ended its reply, or begins it again. What follows may be a repeat."""
    is_done: bool = False
    """The server has called it finished, so `{}` does not stand in for arguments that are yet to come."""


@dataclass
class DraftCall:
    index: Any = None
    event: int | None = None
    telling: int = 0
    is_done: bool = False
    ids: dict[str, None] = field(default_factory=dict)
    """All that it has had, the first one first."""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    extra: Json | None = None
    args: Json | None = None
    """Once it is assembled. None if they are not one JSON object."""
    nesting: Nesting = field(default_factory=Nesting)

    @property
    def id(self) -> str:
        return next(iter(self.ids), "")

    def goes_on_with(self, arguments: Any) -> bool:
        """Whether this is more of the call's arguments, and cannot be the start of another call's."""
        if not self.fragments or not isinstance(text := arguments or "", str):
            return False
        last = self.fragments[-1]
        if text and (not text.lstrip().startswith("{") or (text != last and _extends(text, last))):
            return True
        if last.rstrip()[-1:] not in "}":
            return True
        if _extends(last, self.fragments[0]) and _only_object(last) is not None:  # it holds all of the text
            return False
        return self.nesting.is_open(self.fragments)

    def may_be(self, other: "DraftCall") -> bool:
        """Whether nothing that the server said tells the two apart."""
        if self.ids and other.ids:
            return not self.ids.keys().isdisjoint(other.ids)
        if None not in (self.index, other.index):
            return bool(self.index == other.index)
        return self.event is None or self.event != other.event

    def stands_beside(self, other: "DraftCall") -> bool:
        """Whether the two are surely separate. An id alone does not show that: servers make up new ones."""
        if self.may_be(other) or self.telling != other.telling:
            return False
        if self.is_done and self.index is None and not _equal(self.args, other.args):
            return True
        is_one_event = self.event is not None and self.event == other.event
        return is_one_event or (None not in (self.index, other.index) and self.index != other.index)


def assemble(pieces: Sequence[Piece], tools: Collection[str] = ()) -> list[DraftCall]:
    """`tools` are the names on offer, which tell a part of a name from the name of another call."""
    calls: list[DraftCall] = []
    newest: dict[Any, DraftCall] = {}
    for call in _split(pieces, tools):
        before = newest.get(call.index)
        if before is None and calls and (not call.ids or call.may_be(calls[-1])):
            before = calls[-1]  # some servers count the pieces in `index`
        if before and not call.name:
            before.fragments += call.fragments
            before.ids |= call.ids
            before.extra = before.extra or call.extra
        elif call.name or call.fragments:
            calls.append(call)
            newest[call.index] = call
    for call in calls:
        call.name, call.args = mend(call.name), _arguments(call.fragments)
    return _without_repeats(calls)


def restated(earlier: list[DraftCall], later: list[DraftCall]) -> list[DraftCall]:
    """A server's later list of calls corrects its earlier one, but may leave out some that were complete."""
    if not later or not all(call.name for call in later):
        return earlier or later
    pairs, unpaired = _pair(earlier, later)
    for number, new in pairs.items():
        if (old := earlier[number]).name == new.name:
            new.ids, new.extra = new.ids or old.ids, new.extra or old.extra
            new.args = old.args if new.args == {} else new.args
    omitted = {
        number: old
        for number, old in enumerate(earlier)
        if number not in pairs and old.args is not None and not any(_covers(new, old) for new in later)
    }
    return [call for _, call in sorted((pairs | omitted).items())] + unpaired if omitted else later


def _pair(earlier: list[DraftCall], later: list[DraftCall]) -> tuple[dict[int, DraftCall], list[DraftCall]]:
    """The later calls by the place of the earlier one that each restates, and the rest. The surest signs go first."""
    signs: list[Callable[[DraftCall, DraftCall], bool]] = [
        lambda old, new: old.name == new.name and _equal(old.args, new.args),
        lambda old, new: new.id in old.ids,
        lambda old, new: old.name == new.name,
    ]
    pairs: dict[int, DraftCall] = {}
    for is_same in signs:
        left, later = later, []
        for new in left:
            found = (number for number, old in enumerate(earlier) if number not in pairs and is_same(old, new))
            if (number := next(found, None)) is None:
                later.append(new)
            else:
                pairs[number] = new
    return pairs, later


def _covers(call: DraftCall, other: DraftCall) -> bool:
    """Whether the other says nothing that this one does not."""
    return call.name == other.name and (other.args == {} or _equal(call.args, other.args))


def _split(pieces: Sequence[Piece], tools: Collection[str]) -> list[DraftCall]:
    """Begins a call wherever one may begin. What turns out to be part of another is merged later."""
    calls: list[DraftCall] = []
    newest: dict[Any, DraftCall] = {}
    named: dict[tuple[Any, str | None], DraftCall] = {}
    last_seen = {piece.id: position for position, piece in enumerate(pieces)}
    for position, piece in enumerate(pieces):
        call = named.get((piece.index, piece.id)) or newest.get(piece.index)
        if call is None or _begins_another(piece, call, tools, last_seen.get(call.id, 0) > position):
            calls.append(call := DraftCall(piece.index, piece.event, piece.telling, piece.is_done))
        newest[piece.index] = call
        if piece.id:
            call.ids[piece.id], named[piece.index, piece.id] = None, call
        if piece.name:
            call.name = piece.name if _repeats_name(piece.name, call.name, tools) else call.name + piece.name
        if isinstance(piece.arguments, str):
            if piece.arguments.strip() not in ("", "null") or (piece.arguments and call.fragments):
                call.fragments.append(piece.arguments)
        elif piece.arguments is not None:
            call.fragments.append(json.dumps(piece.arguments, ensure_ascii=False))
        call.extra = piece.extra or call.extra
    return calls


def _begins_another(piece: Piece, call: DraftCall, tools: Collection[str], id_comes_again: bool) -> bool:
    has_new_id = bool(piece.id and call.ids and piece.id not in call.ids)
    if not call.name:
        return False
    if not piece.name:
        return has_new_id and bool(call.fragments) and not call.goes_on_with(piece.arguments)
    if has_new_id and call.name in tools and (id_comes_again or (piece.name in tools and piece.name != call.name)):
        return True
    if piece.event is not None and piece.event == call.event and (has_new_id or piece.index is None):
        return True
    if piece.name == call.name and (piece.id in call.ids or not call.fragments):  # the name with each piece
        return has_new_id and not piece.arguments and call.name in tools
    if piece.name == call.name and not has_new_id and call.fragments == ["{}"]:  # the arguments are yet to come
        return False
    if call.name not in tools and _begins_a_name(piece.name, tools) and piece.name.startswith(call.name):
        return False
    is_rest_of_name = _begins_a_name(call.name + piece.name, tools) and not (call.name in tools and call.fragments)
    return not (is_rest_of_name or call.goes_on_with(piece.arguments))


def _begins_a_name(text: str, tools: Collection[str]) -> bool:
    return any(name.startswith(text) for name in tools)


def _repeats_name(piece: str, so_far: str, tools: Collection[str]) -> bool:
    return piece.startswith(so_far) and (piece in tools or not _begins_a_name(so_far + piece, tools))


def _arguments(fragments: list[str]) -> Json | None:
    """The one object that the text holds, be it more than once or beside empty ones."""
    if (found := _only_object("".join(fragments))) is not None:
        return found
    # Each piece may hold all of the text so far, or the last may begin anew.
    if (whole := _only_object(fragments[-1])) is None:
        return None
    read = [(each, _only_object(each)) for each in fragments]
    texts = {each for each, value in read if _equal(value, whole)}
    rest = [each for each, value in read if value != {} and each not in texts]
    is_restated = any(_extends(text, "".join(rest)) or all(_extends(text, each) for each in rest) for text in texts)
    return whole if is_restated else None


def _extends(text: str, start: str) -> bool:
    """`start` may end in half a character."""
    return mend(text).startswith(mend(start).removesuffix("\ufffd"))


def _only_object(text: str) -> Json | None:
    try:
        values = [load_strict_object(mend(json.dumps(each, ensure_ascii=False))) for each in _values(text)]
    except (ValueError, RecursionError):
        return load_object(mend(text).strip())
    first, *others = [each for each in values if each != {}] or [{}]
    return first if all(_equal(first, each) for each in others) else None


def _values(text: str) -> list[Any]:
    """The JSON values that stand side by side in it."""
    values, end = [], 0
    while start := _NOT_SPACE.search(text, end):
        value, end = _decode(text, start.start())
        values.append(value)
    return values


def _equal(one: Json | None, other: Json | None) -> bool:
    """`==` alone takes 1 for true."""
    return one == other and json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def _without_repeats(calls: list[DraftCall]) -> list[DraftCall]:
    kept: list[DraftCall] = []
    for call in calls:
        namesakes = [earlier for earlier in reversed(kept) if earlier.name == call.name]
        namesakes.sort(key=lambda earlier: call.id not in earlier.ids)
        if not any(_merge(earlier, call) for earlier in namesakes):
            kept.append(call)
    return kept


def _merge(earlier: DraftCall, call: DraftCall) -> bool:
    """Take `call` into the earlier one of its name, if it is that one again."""
    if earlier.stands_beside(call):
        return False
    same_place = earlier.index == call.index and (call.event is None or call.event != earlier.event)
    if _covers(earlier, call):
        pass
    elif earlier.args == {}:
        earlier.args, earlier.fragments = call.args, call.fragments
    elif same_place and earlier.may_be(call) and earlier.ids and call.ids:
        earlier.args = None  # one call with two sets of arguments
    else:
        return False
    earlier.ids |= call.ids
    earlier.extra = earlier.extra or call.extra
    return True
