"""From a file or a JSON value to a `Blueprint`, or to every reason why not."""

import json
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files
from itertools import islice, pairwise
from os import PathLike
from typing import Any, TypeVar

from pydantic import ValidationError

from protolink_bus.errors import suggest

from .fields import JsonObject, Section
from .key_shapes import mask_keys
from .limits import MAX_BYTES, TOO_BIG, TOO_DEEP, breaches
from .model import NODES, PAIRS, Blueprint, Edge, Node
from .problems import MAX_PROBLEMS, BlueprintError, Location, Problem, locate
from .secrets import leaks
from .stray_keys import ignored, misspelt
from .transitions import without_transitions

Found = dict[Location, str]
S = TypeVar("S", bound=Section)
_SIGNS = {"`": "remove the Markdown fence around it"} | dict.fromkeys("/#", "JSON has no comments")
_SIGNS |= dict.fromkeys("'\u201c\u201d", 'put text in straight double quotes (")')
NO_NODES = "the blueprint has no nodes"


def load_blueprint(path: str | PathLike[str]) -> Blueprint:
    """Read and validate a file."""
    return validate_blueprint(read_document(path))


def starter_blueprint() -> Blueprint:
    """A mock model, a calculator, an agent and a pipeline. It runs offline."""
    return validate_blueprint(starter_document())


def starter_document() -> Any:
    return parse_document(files("protolink_studio.blueprint").joinpath("starter.json").read_bytes())


def read_document(path: str | PathLike[str]) -> Any:
    """A file's JSON, not yet validated."""
    try:
        with open(path, "rb") as file:
            return parse_document(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BlueprintError([Problem(f"cannot read {path}: {error.strerror}")]) from None


def parse_document(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise BlueprintError([Problem(TOO_BIG)])
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise BlueprintError([Problem(f"the JSON {TOO_DEEP}")]) from None
    except UnicodeDecodeError as error:
        raise BlueprintError([Problem(f"byte {error.start} is not UTF-8: save the file as UTF-8")]) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BlueprintError([Problem(f"not valid JSON ({place}): {_syntax_fault(error)}")]) from None
    except ValueError as error:
        raise BlueprintError([Problem(f"not valid JSON: {error}")]) from None


def screen_document(document: Any) -> JsonObject:
    """Refuse what is not even safe to show in the editor: a breach of the limits, or a secret."""
    _refuse(document, _screen(document))
    return dict(document)


def read_for_import(data: bytes) -> JsonObject:
    """A file's JSON, if it may take the place of what is on the canvas. The editor takes out its secrets."""
    _screen(document := parse_document(data))
    if document.get("nodes") is None:
        raise BlueprintError([Problem(NO_NODES)])
    return dict(document)


def validate_blueprint(document: Any) -> Blueprint:
    """Check a `Blueprint` or its JSON, and fill in defaults. Raises `BlueprintError`, with all the problems at once."""
    if isinstance(document, Blueprint):  # it may have been changed since it was checked
        document = document.to_json()
    found = _screen(document)
    head = _parse(Blueprint, {**document, "nodes": [], "edges": []}, (), found)
    raw_nodes, raw_edges = _objects(document, "nodes", found), _objects(document, "edges", found)
    nodes = {index: node for index, raw in raw_nodes.items() if (node := _node(raw, ("nodes", index), found))}
    edges = {index: edge for index, raw in raw_edges.items() if (edge := _edge(raw, index, found))}
    # A node with a bad field still has its id, so that its edges are not reported as well.
    node_ids = {index: raw["id"] for index, raw in raw_nodes.items() if isinstance(raw.get("id"), str)}
    found.update(_repeats("nodes", node_ids))
    found.update(_repeats("edges", {index: edge.id for index, edge in edges.items()}))
    found.update(_bad_edges(edges, {node.id: node for node in nodes.values()}, set(node_ids.values())))
    _refuse(document, found)
    assert head is not None
    blueprint = head.model_copy(update={"nodes": list(nodes.values()), "edges": list(edges.values())})
    blueprint._dropped = tuple(locate(document, *each) for each in islice(ignored(document), MAX_PROBLEMS))
    return blueprint


def _syntax_fault(error: json.JSONDecodeError) -> str:
    """Only a sign of what stands there, since the rest of the line might be a secret."""
    sign, before = error.doc[error.pos : error.pos + 1], error.doc[: error.pos].rstrip()
    if not sign:
        return "it ends too soon"
    if sign in "]}" and before.endswith(","):
        return f"remove the comma before {sign!r}"
    return _SIGNS.get(sign) or f"{error.msg}, at {sign!r}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {mask_keys(key)[:100]!r} stands twice in one object")
    return result


def _screen(document: Any) -> Found:
    if isinstance(document, dict):
        _refuse(document, dict(islice(breaches(document), MAX_PROBLEMS)))
        _refuse(document, dict(islice(misspelt(document), MAX_PROBLEMS)))
    # Unknown keys are dropped, so some other JSON file would otherwise pass as an empty blueprint.
    if not isinstance(document, dict) or (document and document.keys().isdisjoint(Blueprint.model_fields)):
        raise BlueprintError([Problem("a blueprint is a JSON object, with nodes and edges")])
    return dict(islice(leaks(document), MAX_PROBLEMS))


def _refuse(document: Any, found: Found) -> None:
    if found:
        raise BlueprintError([locate(document, at, message) for at, message in islice(found.items(), MAX_PROBLEMS)])


def _objects(document: JsonObject, group: str, found: Found) -> dict[int, JsonObject]:
    items = document.get(group)
    if not isinstance(items, list | None):
        found[(group,)] = "must be a list"
        return {}
    found.update({(group, i): "must be an object" for i, item in enumerate(items or []) if not isinstance(item, dict)})
    return {index: item for index, item in enumerate(items or []) if isinstance(item, dict)}


def _node(raw: JsonObject, at: Location, found: Found) -> Node | None:
    kind = str(raw.get("kind", "")).strip().lower()
    if kind not in NODES:
        found[(*at, "kind")] = f"is not a kind of node.{suggest(kind[:40], NODES)}"
        return None
    node: Any = _parse(NODES[kind], raw, at, found)
    return node  # type: ignore[no-any-return]


def _edge(raw: JsonObject, index: int, found: Found) -> Edge | None:
    defaults = {"id": f"edge-{index + 1}", "order": index + 1}
    given = {key: value for key, value in raw.items() if not Edge.is_unset(key, value)}
    return _parse(Edge, defaults | given, ("edges", index), found)


def _parse(model: type[S], raw: JsonObject, at: Location, found: Found) -> S | None:
    try:
        return model.model_validate(raw)
    except ValidationError as errors:
        for error in errors.errors(include_input=False)[: max(0, MAX_PROBLEMS - len(found))]:
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
            match error["type"], error["loc"]:
                case "extra_forbidden", ("config", str(key)):
                    known = model.model_fields["config"].annotation.model_fields  # type: ignore[union-attr]
                    message = f"is not a field here.{suggest(key[:40], (f.alias or k for k, f in known.items()))}"
                case "extra_forbidden", _:
                    message = "is not a field here"
                case "missing", _:
                    message = "is required"
                case "model_type", _:
                    message = "must be an object"
                case "string_pattern_mismatch", ("id",):
                    message = "must be 1 to 64 letters, digits, _ or -, and start with a letter or digit"
            found.setdefault((*at, *error["loc"]), message)
        return None


def _repeats(group: str, ids: dict[int, str]) -> Iterator[tuple[Location, str]]:
    first: dict[str, int] = {}
    for index, id_ in ids.items():
        if first.setdefault(id_, index) != index:
            yield (group, index, "id"), f"is also the id of {group}[{first[id_]}]"


def _bad_edges(edges: dict[int, Edge], nodes: dict[str, Node], ids: set[str]) -> Iterator[tuple[Location, str]]:
    first: dict[object, int] = {}
    sound: dict[int, Edge] = {}
    for index, edge in edges.items():
        at = ("edges", index)
        source, target = nodes.get(edge.source), nodes.get(edge.target)
        if missing := {end: id_ for end, id_ in (("from", edge.source), ("to", edge.target)) if id_ not in ids}:
            for end, id_ in missing.items():
                yield (*at, end), f"no node has the id {id_[:64]!r}"
        elif edge.source == edge.target:
            yield at, "joins a node to itself"
        elif (earlier := first.setdefault((edge.source, edge.target, edge.relation, edge.condition), index)) != index:
            yield at, f"repeats edges[{earlier}]"
        elif source and target and not _joinable(source, target):
            yield at, f"{source.label} ({_sort(source)}) cannot be joined to {target.label} ({_sort(target)})"
        elif source and target:
            sound[index] = edge
    yield from _nested_in_itself(sound, nodes)


def _nested_in_itself(edges: dict[int, Edge], nodes: dict[str, Node]) -> Iterator[tuple[Location, str]]:
    lasting = {edge.id for edge in without_transitions(list(edges.values()), nodes)}
    nesting = {
        (edge.source, edge.target): index
        for index, edge in edges.items()
        if edge.id in lasting and nodes[edge.source].kind == nodes[edge.target].kind == "flow"
    }
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for outer, inner in nesting:
        sorter.add(inner, outer)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        route = " > ".join(nodes[id_].label for id_ in cycle)
        yield ("edges", max(nesting[pair] for pair in pairwise(cycle))), f"makes a flow contain itself: {route}"


def _sort(node: Node) -> str:
    return f"module:{node.config.module_type}" if node.kind == "module" else node.kind


def _joinable(a: Node, b: Node) -> bool:
    return any((x, y) in PAIRS or (y, x) in PAIRS for x in (a.kind, _sort(a)) for y in (b.kind, _sort(b)))
