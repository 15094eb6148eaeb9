"""From the text that a model wrote to tool calls, an answer, or a problem to send back to it."""

import re
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from protolink_bus.llm.chat import AGENT_CALL, AGENT_HANDOFF, ChatMessage, Reply, Request, ToolCall
from protolink_bus.llm.lenient_json import dump, load_object, load_strict_object, object_end

EMPTY = "Your reply was empty. Answer, or call a tool."
CUT_OFF = "Your reply was cut off before its end, so nothing was run. Send it again, shorter."
MALFORMED = "Your reply was not a valid action, so nothing was run. Send it again as one complete JSON object."
AMBIGUOUS = "Your reply held several different actions, so nothing was run. Send only the one that you mean."

THINKING = re.compile(r"\s*<(think|thinking)>")
_OBJECT = re.compile(r"""\{(?=\s*+(?:["'\u201c]|\w++\s*+:|//))""")
_OBJECT_OR_END_OF_THINKING = re.compile(rf"{_OBJECT.pattern}|(?<!`)</think(?:ing)?>")
_END_OF_THINKING = re.compile(r"^</think(?:ing)?>", re.MULTILINE)
_QUOTED_THINKING = re.compile(r"`\w*+\s*+<think(?:ing)?>")
_TYPED_ACTION = re.compile(r"""\btype["'\u201d]?\s*+:\s*+["'\u201c]?(?:tool_call|agent_call|final)\b""")
_UNTYPED_CALL = re.compile(r"""\{\s*+["']?(?:type|name|tool|function|tool_calls)["']?\s*+(?::|$)""")
CALL_TAG = re.compile(
    r"(?<!`)(?:<\|?(?:tool_call(?:_start)?|function_call|python_tag)\|?>|<function=|\[TOOL_(?:CALLS|REQUEST)]|```tool_c)"
)
_WRAPPING = re.compile(
    r"(?:[\s,;\[\]]|```(?:json)?|</?\|?(?:tool|function|python_tag)\w*+\|?>|(?:END_)?TOOL_[A-Z]++|functools)*+"
)
_CALL_AS_CODE = re.compile(rf"{_WRAPPING.pattern}(?P<name>[\w.-]++)\((?:\w++=|\{{).*\){_WRAPPING.pattern}", re.DOTALL)
_ARGUMENT_KEYS = ("args", "arguments", "parameters", "input")
_HAS_ARGUMENTS = re.compile(r"""\b(?:args|arguments|parameters|params|\w*input)["']?\s*+:""")
_CALL_KEYS = {"type", "id", "thought", "name", "tool", *_ARGUMENT_KEYS}
_SYNONYMS = {
    **dict.fromkeys(("tool_name", "function", "action"), "name"),
    **dict.fromkeys(("params", "tool_input", "action_input"), "args"),
}

_Call = tuple[str, dict[str, Any]]
_Action = str | list[_Call]
"""An answer, or calls."""


class _UnusableError(Exception):
    """Its message is for the model."""


def parse_reply(text: str, request: Request) -> Reply:
    """Read a reply in the JSON-action protocol. Text that holds no action is the answer."""
    try:
        whole = load_strict_object(text) if text.startswith("{") else None
        action = _search(text, request) if whole is None else _action(whole, request)
        if isinstance(action, list):
            number = request.call_number
            calls = [ToolCall(f"call_{number}_{index}", name, args) for index, (name, args) in enumerate(action)]
            return Reply(ChatMessage("assistant", tool_calls=calls))
        answer = text if action is None else action
        if not answer or answer.isspace():
            raise _UnusableError(EMPTY)
        return Reply(ChatMessage("assistant", answer if request.output_schema is None else _bare_json(answer)))
    except _UnusableError as problem:
        return Reply(ChatMessage("assistant", text), problem=str(problem))


def check_native(message: ChatMessage, request: Request) -> Reply:
    """Read a reply from a model with native tools."""
    text = _without_thinking(message.content)
    if text is None:
        return Reply(ChatMessage("assistant", message.content), problem=CUT_OFF)
    # Some chat templates open the thinking themselves, so only its end shows.
    closing = _END_OF_THINKING.search(text)
    if closing and "<think" not in text[: closing.start()] and not _in_fence(text, closing.start()):
        text = text[closing.end() :].lstrip()
    if message.tool_calls:
        calls: dict[str, ToolCall] = {}
        for call in message.tool_calls:
            call_id = call.id if call.id and call.id not in calls else f"call_{uuid4().hex[:16]}"
            calls[call_id] = replace(call, id=call_id)
        return Reply(replace(message, content=text, tool_calls=list(calls.values())))
    if not (bare := text.strip()):
        return Reply(ChatMessage("assistant"), problem=EMPTY)
    if request.tools and (reply := _left_in_text(bare, request)):
        return reply
    return Reply(replace(message, content=text if request.output_schema is None else _bare_json(text)))


def _left_in_text(text: str, request: Request) -> Reply | None:
    """A server leaves in the text any call that it did not recognise. One that is quoted among prose stays text."""
    tag = CALL_TAG.search(text)
    tagged = tag and text[: tag.start()][-1:] in "\n" and not _in_fence(text, tag.start())
    if tagged or text.endswith("</tool_call>") or _is_call_as_code(text, request):
        return parse_reply(text, request)
    start = text.find("{")
    if start < 0 or not _WRAPPING.fullmatch(text, 0, start) or not _HAS_ARGUMENTS.search(text):
        return None
    reply = parse_reply(text, request)
    if reply.problem:
        named = any(f'"{tool.name}"' in text for tool in request.tools)
        return reply if named and _UNTYPED_CALL.match(text, start) else None
    offered = any(_offered(call.name, request) for call in reply.message.tool_calls)
    return reply if offered and _WRAPPING.fullmatch(text, text.rindex("}") + 1) else None


def _in_fence(text: str, position: int) -> bool:
    return text.count("```", 0, position) % 2 == 1


def _is_call_as_code(text: str, request: Request) -> bool:
    """Whether all of the text is such as `[add(a=1, b=2)]`, which some models are trained to write."""
    code = _CALL_AS_CODE.fullmatch(text)
    return bool(code and _offered(code["name"], request))


def _offered(name: Any, request: Request) -> bool:
    return any(tool.name == name for tool in request.tools)


def may_be(kind: str, schema: Mapping[str, Any]) -> bool:
    """Whether a JSON Schema names this type, for itself or as one of its choices."""
    defined = schema.get("$defs", {})
    for choice in schema, *schema.get("anyOf", ()), *schema.get("oneOf", ()):
        if isinstance(choice, Mapping):
            target = defined.get(choice.get("$ref", "").rpartition("/")[2], choice)
            if isinstance(target, Mapping) and kind in target.get("type", ()):
                return True
    return False


def _without_thinking(text: str) -> str | None:
    """What follows a leading block of thinking. None if that block never ends."""
    if opened := THINKING.match(text):
        _, closed, rest = text.partition(f"</{opened[1]}>")
        return rest.lstrip() if closed else None
    return text


def _bare_json(answer: str) -> str:
    """A typed answer without the code fence that models like to put around it."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", answer.strip(), re.DOTALL)
    return fenced[1].strip() if fenced else answer


def _search(reply: str, request: Request) -> _Action:
    """Find the action among thinking, prose, fences and tags."""
    text = _without_thinking(reply)
    if text is None:
        raise _UnusableError(CUT_OFF)
    found: list[_Action] = []
    problem = None
    side_by_side = True
    begin = position = last_end = 0
    first = _OBJECT if _QUOTED_THINKING.search(text.partition("</think")[0]) else _OBJECT_OR_END_OF_THINKING
    while landmark := (_OBJECT if begin else first).search(text, position):
        start = landmark.start()
        end = object_end(text, start) if landmark[0] == "{" else None
        if end is None:
            # Some chat templates open the thinking themselves, so only its end shows. All before it was a draft.
            closing = _END_OF_THINKING.search(text, start) if landmark[0] == "{" else landmark
            if closing is None or begin:
                problem = CUT_OFF if _meant_as_action(text, start, len(text), request) else problem
                break
            found, problem, side_by_side = [], None, True
            begin = position = closing.end()
            continue
        position = end
        try:
            value = load_object(text[start:end])
            if value is None and _meant_as_action(text, start, end, request):
                problem = MALFORMED
            if value is not None and (action := _action(value, request)) is not None:
                side_by_side = side_by_side and (not found or bool(_WRAPPING.fullmatch(text, last_end, start)))
                found.append(action)
                last_end = end
        except _UnusableError as error:
            problem = str(error)
    if problem:
        raise _UnusableError(problem)
    if found:
        return _choose(found, side_by_side)
    barely_begun = text.rstrip().endswith("{") and _WRAPPING.fullmatch(text, begin, text.rindex("{"))
    if request.tools and (barely_begun or CALL_TAG.search(text, begin) or _is_call_as_code(text[begin:], request)):
        raise _UnusableError(MALFORMED)
    return text[begin:].lstrip() if begin else text


def _choose(found: list[_Action], side_by_side: bool) -> _Action:
    """Calls side by side are parallel calls. With prose between them, one may be an example or a rejected idea."""
    if side_by_side and all(isinstance(action, list) for action in found):
        return [call for action in found if isinstance(action, list) for call in action]
    if any(action != found[0] for action in found):
        raise _UnusableError(AMBIGUOUS)
    return found[0]


def _meant_as_action(text: str, start: int, end: int, request: Request) -> bool:
    if _TYPED_ACTION.search(text, start, end):
        return True
    if not request.tools:
        return False
    if _WRAPPING.fullmatch(text, 0, start):
        return True
    return bool(_UNTYPED_CALL.match(text, start, end)) and any(tool.name in text[start:end] for tool in request.tools)


def _action(value: dict[str, Any], request: Request) -> _Action | None:
    """None for an object that is only data."""
    kind = value.get("type")
    if kind == "tool_call":
        return [_call(_usual(value, request))]
    if kind in ("final", "final_answer"):
        content = value.get("content")
        if content is None and not ("content" in value and may_be("null", request.output_schema or {})):
            raise _UnusableError('A "final" action needs its answer in "content".')
        return content if isinstance(content, str) else dump(content)
    if kind == AGENT_CALL:
        args = {key: value[key] for key in ("agent", "action", "prompt", "tool") if value.get(key) is not None}
        args.setdefault("action", "tool_call" if "tool" in args else "infer")
        if args["action"] == "tool_call":
            args["args"] = _arguments(value)
        return [(AGENT_CALL, args)]
    if kind == "handoff" and _offered(AGENT_HANDOFF, request):
        return [(AGENT_HANDOFF, {"agent": value.get("agent")})]
    if not request.tools:
        return None
    # Models fall back on the shapes that they were trained on.
    listed = value.get("tool_calls")
    entries = listed if isinstance(listed, list) and listed else [value]
    entries = [_usual(entry, request) if isinstance(entry, dict) else entry for entry in entries]
    return [_call(entry) for entry in entries] if all(_is_call(entry, request) for entry in entries) else None


def _usual(value: dict[str, Any], request: Request) -> dict[str, Any]:
    """A call out of its envelope, under the usual keys. Data has the rarer keys too, so they need a tool's name."""
    if "tool" in value and value.keys() <= {"type", "tool", "args"}:
        return value
    for envelope in "tool_call", "function_call", "function":
        if isinstance(inner := value.get(envelope), dict) and "tool" not in value:
            value = inner
    renamed = {_SYNONYMS.get(key, key): each for key, each in value.items()}
    sure = request.output_schema is None and _offered(_tool_name(renamed), request)
    return renamed if sure and any(key in renamed for key in _ARGUMENT_KEYS) else value


def _is_call(value: Any, request: Request) -> bool:
    """Whether an object with no action type is a call. It takes more to say so when the answer is to be JSON too."""
    if not isinstance(value, dict):
        return False
    name = _tool_name(value)
    signs = (
        _offered(name, request),
        any(key in value for key in _ARGUMENT_KEYS),
        value.keys() <= _CALL_KEYS,
    )
    return isinstance(name, str) and sum(signs) >= (2 if request.output_schema is None else 3)


def _tool_name(value: dict[str, Any]) -> Any:
    kind = value.get("type")
    return value.get("tool") or value.get("name") or (None if kind == "tool_call" else kind)


def _call(value: dict[str, Any]) -> _Call:
    name = _tool_name(value)
    if not isinstance(name, str):
        raise _UnusableError('A "tool_call" action needs the name of the tool in "tool".')
    return name, _arguments(value)


def _arguments(value: dict[str, Any]) -> dict[str, Any]:
    for key in _ARGUMENT_KEYS:
        if (args := value.get(key)) is not None:
            args = load_object(args or "{}") if isinstance(args, str) else args
            if not isinstance(args, dict):
                raise _UnusableError(f'"{key}" must be a JSON object of argument names and values.')
            return args
    # Running the tool on its defaults would silently drop arguments that were put in the wrong place.
    if stray := value.keys() - _CALL_KEYS - {"agent", "action", "prompt"}:
        raise _UnusableError(f'Put the arguments ({", ".join(sorted(stray))}) inside "args".')
    return {}
