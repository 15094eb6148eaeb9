"""Writes docs/reference/ from the docstrings. Run it with `make reference`."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs/reference"
PACKAGES = {"protolink_bus": ROOT, "protolink_bridges": ROOT / "bridges", "protolink_studio": ROOT / "studio"}
MODULES = [
    "protolink_bus",
    "protolink_bus.adapters",
    "protolink_bus.doctor",
    "protolink_bus.flows",
    "protolink_bus.health",
    "protolink_bus.knowledge",
    "protolink_bus.llm",
    "protolink_bus.outbound",
    "protolink_bus.payloads",
    "protolink_bus.rehearsal",
    "protolink_bus.storage",
    "protolink_bus.telemetry",
    "protolink_bus.testing",
    "protolink_bus.tools",
    "protolink_bus.triggers",
    "protolink_bridges",
    "protolink_studio",
]
"""The public modules. Their public names are those in `__all__`, or else their own classes and functions."""
NOT_EXPORTED = {"protolink_bus": ["run.state.State", "run.state.Store"]}
"""Classes that users are handed but never import, by the page that shows them."""
INTERNAL = re.compile(
    r".*\.(served_agents|State\.take_over|(Run|State|Store)\.__init__|BlockingMethods\..*|flows\.step\.Step\..*)"
)
"""Members that only the library or a type checker uses."""
ERRORS = "protolink_bus.errors"
NOTICE = "<!-- Generated from the docstrings. Edit those, then run `make reference`. -->"
WIDTH = 100


class Reference:
    """The pages by file name, and the path of everything on them that lacks a docstring."""

    def __init__(self, packages: dict[str, Path] = PACKAGES, modules: list[str] = MODULES) -> None:
        loader = griffe.GriffeLoader(search_paths=list(packages.values()), allow_inspection=False)
        self.packages = [loader.load(name, try_relative_path=False) for name in packages]
        self.modules = [loader.modules_collection[name] for name in modules]
        self.exports = {module.path: public_names(module) for module in self.modules}
        self.undocumented: set[str] = set()
        self.pages = {f"{module.path}.md": self.module_page(module) for module in self.modules}
        self.pages |= {"errors.md": self.errors_page(), "README.md": self.index()}

    def text(self, thing: griffe.Object) -> str:
        if not thing.docstring:
            self.undocumented.add(thing.path)
        return docstring(thing)

    def home(self, thing: griffe.Object) -> str | None:
        """The first public module that exports it."""
        return next((module for module, names in self.exports.items() if thing in names.values()), None)

    def index(self) -> str:
        summaries = {each.path: one_line(self.text(each).partition("\n\n")[0]) for each in self.modules}
        rows = [f"| [`{name}`]({name}.md) | {summary} |" for name, summary in summaries.items()]
        rows.append("| [Errors](errors.md) | Every exception, with its code and its base classes. |")
        note = "`BlockingClient` has all the methods of `AgentClient`, without `await`. They are listed only there."
        return page("API reference", "\n".join(["| Module | Contents |", "|---|---|", *rows]), note)

    def module_page(self, module: griffe.Module) -> str:
        links, sections = [], []
        for name, thing in sorted(self.exports[module.path].items(), key=lambda item: item[0].lower()):
            where = "errors.md" if is_error(thing) else f"{self.home(thing)}.md"
            if where == f"{module.path}.md":
                where = ""
                sections += [f"## {name}", *self.describe(name, thing)]
            links.append(f"[`{name}`]({where}#{name.lower()})")
        return page(f"`{module.path}`", self.text(module), ", ".join(links), *sections)

    def describe(self, name: str, thing: griffe.Object) -> Iterator[str]:
        if isinstance(thing, griffe.Function):
            yield from (code(signature(name, thing)), self.text(thing), options(thing))
        elif isinstance(thing, griffe.Class):
            yield from self.describe_class(name, thing)
        else:
            yield self.text(thing)

    def describe_class(self, name: str, cls: griffe.Class) -> Iterator[str]:
        members = {key: target(each) for key, each in cls.all_members.items()}
        init = members.get("__init__")
        # The one that a dataclass generates has no line number, and only repeats the fields.
        if isinstance(init, griffe.Function) and init.lineno and not INTERNAL.fullmatch(init.path):
            yield from (code(signature(name, init)), self.text(cls), docstring(init), options(init))
        else:
            yield self.text(cls)
        # What a public base class has is described there, unless an override has more to say.
        base = next((each for each in cls.mro() if self.home(each)), None)
        if base:
            yield f"A subclass of [`{base.name}`]({self.home(base)}.md#{base.name.lower()})."
        for key, each in list(members.items()):
            is_in_base = base and key in base.all_members and not (each.parent is cls and each.docstring)
            if is_in_base or key[0] == "_" or INTERNAL.fullmatch(each.path):
                del members[key]
        yield bullets([each for each in members.values() if is_shown_attribute(each)])
        for key, each in members.items():
            if isinstance(each, griffe.Function):
                yield from (f"### {name}.{key}", *self.describe(key, each))

    def errors_page(self) -> str:
        errors = {each.name: each for package in self.packages for each in classes(package) if is_error(each)}
        sections = ["Catch an error by its class. If it fails a task, the caller sees its code in `task.failure.code`."]
        for name, error in sorted(errors.items()):
            bases = [
                f"[`{each}`](#{each.lower()})" if each in errors else f"`{each}`" for each in map(str, error.bases)
            ]
            module = error.module.path if error.module.path == ERRORS else self.home(error) or error.module.path
            stable_code = ast.literal_eval(str(target(error["code"]).value))
            facts = f"Code `{stable_code}`. Import it from `{module}`. A subclass of {' and '.join(bases)}."
            attributes = [each for each in error.members.values() if each.is_attribute and each.docstring]
            sections += [f"## {name}", self.text(error), facts, bullets(attributes)]
        return page("Errors", *sections)


def public_names(module: griffe.Module) -> dict[str, griffe.Object]:
    defined = [
        name
        for name, each in module.members.items()
        if isinstance(each, griffe.Class | griffe.Function) and name[0] != "_"
    ]
    paths = [*map(str, module.exports or defined), *NOT_EXPORTED.get(module.path, ())]
    return {path.rpartition(".")[2]: target(module[path]) for path in paths}


def target(thing: griffe.Object | griffe.Alias) -> griffe.Object:
    return thing.final_target if isinstance(thing, griffe.Alias) else thing


def classes(module: griffe.Module) -> Iterator[griffe.Class]:
    for name, each in module.members.items():
        if isinstance(each, griffe.Module):
            yield from classes(each)
        elif isinstance(each, griffe.Class) and name[0] != "_":
            yield each


def is_error(thing: griffe.Object) -> bool:
    return isinstance(thing, griffe.Class) and any(
        each.path == f"{ERRORS}.ProtolinkError" for each in (thing, *thing.mro())
    )


def is_shown_attribute(thing: griffe.Object) -> bool:
    """Fields, properties and enum values. What `__init__` assigns is shown only if it has a docstring."""
    return isinstance(thing, griffe.Attribute) and (bool(thing.docstring) or not is_set_in_init(thing))


def is_set_in_init(attribute: griffe.Object) -> bool:
    return attribute.source.startswith("self.")


def docstring(thing: griffe.Object) -> str:
    text = thing.docstring.value if thing.docstring else ""
    return re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)  # the lines under "Args:"


def signature(name: str, function: griffe.Function) -> str:
    kinds, parts = griffe.ParameterKind, []
    parameters = [each for each in function.parameters if each.name not in ("self", "cls")]
    for before, each in zip([None, *parameters], parameters, strict=False):
        if before and before.kind is kinds.positional_only and each.kind is not kinds.positional_only:
            parts.append("/")
        if each.kind is kinds.keyword_only and not (
            before and before.kind in (kinds.keyword_only, kinds.var_positional)
        ):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        annotation = f": {each.annotation}" if each.annotation else ""
        parts.append(f"{stars}{each.name}{annotation}{f' = {each.default}' if each.default and not stars else ''}")
    if function.name == "__init__":
        start, end = f"class {name}(", ")"
    else:
        start = f"{'async ' * ('async' in function.labels)}def {name}("
        start = "".join(f"@{each}\n" for each in ("classmethod", "staticmethod") if each in function.labels) + start
        end = f") -> {function.returns}" if function.returns else ")"
    line = start + ", ".join(parts) + end
    return line if len(line) <= WIDTH else "\n".join([start, *(f"    {each}," for each in parts), end])


def options(function: griffe.Function) -> str:
    """The keys of the `TypedDict` in `**options: Unpack[...]`."""
    for each in function.parameters:
        if isinstance(each.annotation, griffe.ExprSubscript) and each.annotation.canonical_name == "Unpack":
            keys = target(function.modules_collection[each.annotation.slice.canonical_path])
            members = [target(key) for key in keys.all_members.values()]
            names = ", ".join(f"`{key.name}: {key.annotation}`" for key in members)
            return f"`**{each.name}` takes {names}.\n\n{bullets([key for key in members if key.docstring])}".strip()
    return ""


def bullets(attributes: list[griffe.Object]) -> str:
    lines = []
    for each in attributes:
        default, note = None if is_set_in_init(each) else each.value, docstring(each)
        if isinstance(default, griffe.ExprCall) and str(default.function) == "_setting":
            default, note = default.arguments[0], ast.literal_eval(str(default.arguments[1]))
        elif isinstance(default, griffe.ExprCall):
            default = "..."
        declared = (
            each.name + (f": {each.annotation}" if each.annotation else "") + (f" = {default}" if default else "")
        )
        lines.append(f"- `{declared}`: {one_line(note)}" if note else f"- `{declared}`")
    return "\n".join(lines)


def one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def code(text: str) -> str:
    return f"```pyi\n{text}\n```"


def page(title: str, *blocks: str) -> str:
    return "\n\n".join(filter(None, [NOTICE, f"# {title}", *blocks])) + "\n"


if __name__ == "__main__":
    reference = Reference()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, content in reference.pages.items():
        (FOLDER / file).write_text(content)
    if reference.undocumented:
        sys.exit("These need a docstring:\n" + "\n".join(sorted(reference.undocumented)))
