"""What a tool's author wrote for the model: in its docstring, and in `Annotated` types."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic.json_schema import GenerateJsonSchema

_HEADING = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params|Attributes)"
_EMPTY_SECTION = re.compile(
    rf"^( *){_HEADING}:[ \n]*?(?:\Z|\n(?!\1 )(?= *\S))|^{_HEADING}\n-+\s*(?:\Z|^(?=.+\n-+$))", re.MULTILINE
)


def split_docstring(function: Callable[..., Any], parameters: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The docstring as it was written, less the entries of `parameters`, and those entries by name.

    `parameters` has their annotations. A parser knows only some sections, so it only finds the entries.
    """
    text = _docstring(function)
    notes: dict[str, str] = {}
    for each in docstring_parser.parse(text).params:
        if (name := each.arg_name) in parameters and each.description:
            text = _without_entry(text, name, each.description)
            notes[name] = joined([notes.get(name), each.description])
            # As in `amount (int, in cents): ...`
            if _words(each.type_name or "") - _words(f"{parameters[name]} optional or of"):
                notes[name] += f" ({each.type_name})"
    return re.sub(r"\n{3,}", "\n\n", _EMPTY_SECTION.sub("", text)).strip(), notes


def _docstring(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    call = type(function).__call__
    return joined([inspect.getdoc(function), inspect.cleandoc(call.__doc__ or "") if inspect.isfunction(call) else ""])


def _without_entry(text: str, name: str, description: str) -> str:
    """An entry is a line that names the parameter, in any style, with the lines that are indented under it."""
    head = rf"(?:[:@]\w+ (?:.*? )?)?{name}(?: *\(.*?\))? *(?::|$)"
    for entry in re.finditer(rf"^( *){head}(.*)((?:\n+\1 +.*)*)\n?", text, re.MULTILINE):
        # In NumPy's style, the first line has only the type.
        if description.split() in ((entry[2] + entry[3]).split(), entry[3].split()):
            return text[: entry.start()] + text[entry.end() :]
    return text


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def annotated_texts(annotation: Any) -> Iterator[str]:
    """The strings and `Doc`s in `Annotated`, at any depth of the type, which pydantic passes over."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        texts = (getattr(each, "documentation", each) for each in args[1:])
        yield from (inspect.cleandoc(each) for each in texts if isinstance(each, str))
    for each in args[:1] if origin is Annotated else () if origin is Literal else args:
        yield from annotated_texts(each)


def joined(texts: Iterable[str | None]) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def add_description(schema: dict[str, Any], texts: Collection[str | None]) -> None:
    if any(texts):
        schema["description"] = joined([schema.get("description"), *texts])


class SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Titles only repeat the names, and cost tokens."""
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _described(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _described(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _described(super().typed_dict_schema(schema), schema.get("cls"))


def _described(schema: dict[str, Any], kind: Any) -> dict[str, Any]:
    annotations: dict[str, Any] = {}
    if fields := getattr(kind, "__pydantic_fields__", None):
        for name, field in fields.items():
            alias = field.validation_alias
            annotations[alias if isinstance(alias, str) else name] = field.rebuild_annotation()
    elif kind:
        with suppress(NameError):  # pydantic also knows the names of the scope where the class was made
            annotations = get_type_hints(kind, include_extras=True)
    for name, each in schema.get("properties", {}).items():
        add_description(each, [*annotated_texts(annotations.get(name))])
    return schema
