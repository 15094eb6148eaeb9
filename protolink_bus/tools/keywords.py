"""The arguments that `**kwargs: Unpack[SomeTypedDict]` stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import pydantic

from protolink_bus.errors import UsageError

ABSENT = object()
"""The default of a key that is not required. The function does not get such a key."""


def unpacked(annotation: Any) -> Any:
    """The `TypedDict` in an `Unpack`, or None."""
    inner = get_args(annotation)[0] if _origin_name(annotation) == "Unpack" else None
    return inner if hasattr(inner, "__required_keys__") else None


def keys_of(keywords: Any, tool: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Each key, with its type and its default."""
    try:
        annotations = get_type_hints(keywords, include_extras=True)
    except NameError as error:
        raise UsageError(f"The annotations of tool {tool!r} cannot be read: {error}.") from None
    for key, annotation in annotations.items():
        kind, qualifiers = _unqualified(annotation)
        # The class itself does not see the qualifiers of quoted annotations.
        is_required = "Required" in qualifiers or (
            "NotRequired" not in qualifiers and key in keywords.__required_keys__
        )
        yield key, (kind, ... if is_required else pydantic.Field(default_factory=lambda: ABSENT))


def _unqualified(annotation: Any) -> tuple[Any, list[str]]:
    name, args = _origin_name(annotation), get_args(annotation)
    if name not in ("Annotated", "Required", "NotRequired", "ReadOnly"):
        return annotation, []
    kind, qualifiers = _unqualified(args[0])
    return (Annotated[kind, *args[1:]], qualifiers) if name == "Annotated" else (kind, [*qualifiers, name])


def _origin_name(annotation: Any) -> str:
    """By name, since `typing_extensions` has its own of each."""
    return str(getattr(get_origin(annotation), "__name__", ""))
