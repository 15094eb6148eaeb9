"""All that the scripted models know of Python: where a docstring is missing, a guess at its text, and where it goes."""

import ast
import re
import warnings

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_VERBS = re.compile(
    "add|apply|build|check|clear|close|compute|convert|create|delete|fetch|find|format|get|handle|load|make|open|parse"
    "|read|remove|render|reset|run|save|send|set|show|start|stop|take|test|update|validate|write"
)


def missing(source: str) -> list[tuple[int, str, str]]:
    """The line, the name and a docstring for each function and class that has none."""
    return [(node.lineno, node.name, _guess(node)) for node in _undocumented(source)]


def insert(source: str, texts: dict[int, str]) -> str:
    """Give the definition on each of these lines its docstring."""
    lines = source.split("\n")
    for node in _undocumented(source):
        if node.lineno not in texts:
            continue
        body, text = node.body[0], texts[node.lineno].replace("\\", "\\\\").replace('"', '\\"')
        at = min(each.lineno for each in [body, *getattr(body, "decorator_list", [])]) - 1
        line = lines[body.lineno - 1].encode()  # columns count bytes
        before, after = line[: body.col_offset].decode(), line[body.col_offset :].decode()
        if before.strip():  # the body is on the header's line
            outer = lines[node.lineno - 1][: node.col_offset]
            indent = outer + ("\t" if "\t" in outer else "    ")
            lines[at] = f'{before.rstrip()}\n{indent}"""{text}"""\n{indent}{after}'
            continue
        while lines[at - 1].lstrip()[:1] in ("", "#"):  # comments stay with the code under them
            at -= 1
        gap = "\n" if isinstance(node, ast.ClassDef) and lines[at].strip() else ""
        lines[at - 1] += f'\n{before}"""{text}"""{gap}'
    return "\n".join(lines)


def _undocumented(source: str) -> list[Definition]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, Definition)
        and ast.get_docstring(node) is None
        and not any(ast.unparse(each).endswith("overload") for each in node.decorator_list)
    ]
    return sorted(found, key=lambda node: node.lineno)


def _guess(node: Definition) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", node.name).replace("_", " ").lower().split() or ["helper"]
    phrase = " ".join(words)
    if isinstance(node, ast.ClassDef):
        return f"{'An' if phrase[0] in 'aeiou' else 'A'} {phrase}."
    if node.name.startswith("__") and node.name.endswith("__"):
        return "Set up a new instance." if phrase == "init" else f"Implement `{node.name}`."
    if words[0] in ("is", "has", "can", "needs"):
        return f"Tell whether it {phrase}."
    if _VERBS.fullmatch(words[0]):
        return f"{words[0].capitalize()} the {' '.join(words[1:])}." if words[1:] else f"{phrase.capitalize()}."
    returns = any(isinstance(each, ast.Return) and each.value for each in ast.walk(node))
    return f"Return the {phrase}." if returns else f"{phrase.capitalize()}."
