"""However a server cuts, labels and repeats a reply, it is the same reply."""

import json
import random
import time
from itertools import count, pairwise

import pytest
from aiohttp import web

from protolink_bus.llm import ToolSpec
from protolink_bus.llm.providers.calls import Piece, assemble
from protolink_bus.llm.providers.chat_completions import ChunkReader
from protolink_bus.llm.providers.draft import BAD_CALL, Draft
from tests.llm.fakes import ADD, WIRE_APIS, Say, answered, asking, block_events, chunk

NAMES = ["ship", "ship_all", "papa", "now"]
TOOLS = [ToolSpec(name, "", ADD.parameters) for name in NAMES]
ARGUMENTS = [{"order": "A"}, {"order": "A"}, {"order": {"order": {}}}, {"n": 1}, {"n": True}, {"s": '}{ "😀" \\ {}  é'}]
A, B = '{"order":"A"}', '{"order":"B"}'


def cut(text, rng):
    """Into pieces of UTF-16 units, as a server written in JavaScript may."""
    data = text.encode("utf-16-le")
    ends = sorted(rng.sample(range(2, len(data), 2), min(rng.randrange(6), max(len(data) // 2 - 1, 0))))
    return [data[a:b].decode("utf-16-le", "surrogatepass") for a, b in pairwise([0, *ends, len(data)])]


def interleaved(lists, rng):
    """Each list keeps its order, and so do their first items."""
    waiting, begun = [list(each) for each in lists], []
    while waiting or begun:
        if waiting and (not begun or rng.random() < 0.4):
            begun.append(source := waiting.pop(0))
        else:
            source = rng.choice(begun)
        yield source.pop(0)
        begun = [each for each in begun if each]


def any_reply(rng):
    names = rng.choices(NAMES, k=rng.randint(1, 4))
    return rng.choice(["", "Sure 😀 ha ha"]), [(name, {} if name == "now" else rng.choice(ARGUMENTS)) for name in names]


def argument_pieces(args, rng):
    text = json.dumps(args, ensure_ascii=rng.random() < 0.3)
    parts = cut(text, rng)
    return rng.choice(
        [
            parts,
            ["{}", *parts],
            [*parts, "{}"],
            [*parts, text],
            parts + cut(text, rng),
            ["".join(parts[: n + 1]) for n in range(len(parts))],
        ]
    )


def chat_stream(text, calls, rng):
    ids, names = rng.choice(["first", "late", "each", "changing", "none"]), rng.choice(["once", "cut", "each", "last"])
    fresh, streams, whole = count(), [], []
    # With one index for all, only their arguments tell calls apart.
    differ = len(set(map(json.dumps, calls))) == len(calls)
    one_index = differ and ids in ("first", "each") and names != "last" and rng.random() < 0.6
    for number, (name, args) in enumerate(calls):
        parts = [{"arguments": part} for part in argument_pieces(args, rng)]
        functions = {
            "once": [{"name": name, "arguments": ""}, *parts],
            "cut": [*({"name": part} for part in cut(name, rng)), *parts],
            "each": [{"name": name, **part} for part in [{}, *parts]],
            "last": [*parts, {"name": name}],
        }[names]
        pieces = [{"index": 0 if one_index else number, "function": function} for function in functions]
        for place, piece in enumerate(pieces):
            if {"first": place == 0, "late": place == 1, "each": True}.get(ids):
                piece["id"] = f"c{number}"
            elif ids == "changing":
                piece["id"] = f"x{next(fresh)}"
        if names == "once" and ids != "none":  # each with the name, and an id of its own
            empty, again = ({"index": pieces[0]["index"], "id": f"y{next(fresh)}"} for _ in range(2))
            pieces = [empty | {"function": {"name": name, "arguments": "{}"}}] * rng.randint(0, 1) + pieces
            pieces += [again | {"function": {"name": name, "arguments": json.dumps(args)}}] * rng.randint(0, 1)
        streams.append(pieces)
        whole.append({"id": f"c{number}", "function": {"name": name, "arguments": json.dumps(args)}})
    pieces = [piece for each in streams for piece in each] if one_index else interleaved(streams, rng)
    events = [*(chunk(content=part) for part in cut(text, rng)), *(chunk(tool_calls=[piece]) for piece in pieces)]
    closing = chunk("tool_calls")
    ending = rng.choice(["plain", "message", "only message", "last in message", "delta", "after the end"])
    if "message" in ending:
        closing["choices"][0]["message"] = {"content": text, "tool_calls": whole}
        if ending == "last in message" and differ:
            closing["choices"][0]["message"]["tool_calls"] = whole[-1:]
    elif ending == "after the end":
        events.append(closing)
        first = rng.choice([0, len(calls)])
        again = [each | {"index": first + n, "id": f"z{n}"} for n, each in enumerate(whole)]
        closing = chunk("tool_calls", tool_calls=again)
    elif ending == "delta":
        closing = chunk("tool_calls", tool_calls=[each | {"index": n} for n, each in enumerate(whole)])
    events = [] if ending == "only message" else events
    for empty in rng.choices([{}, {"choices": []}, {"choices": [None]}, chunk(), chunk(tool_calls=[{}])], k=2):
        events.insert(rng.randint(0, len(events)), empty)
    return [*events, *[closing] * rng.randint(1, 2)]


def responses_stream(text, calls, rng):
    has_deltas, has_items, has_closing = rng.choice([(a, b, c) for a in (0, 1) for b in (0, 1) for c in (0, 1)][1:])
    items = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    streams = [[{"type": "response.output_text.delta", "delta": part} for part in cut(text, rng)]]
    for index, (name, args) in enumerate(calls, 1):
        item = {"type": "function_call", "call_id": f"c{index}", "name": name, "arguments": json.dumps(args)}
        items.append(item)
        added = {"type": "response.output_item.added", "item": item | {"arguments": "", "call_id": f"x{index}"}}
        deltas = [{"type": "response.function_call_arguments.delta", "delta": p} for p in argument_pieces(args, rng)]
        streams.append([event | {"output_index": index} for event in (added, *deltas)])
    events = list(interleaved(streams, rng)) if has_deltas else []
    for index, item in enumerate(items if has_items else ()):
        events += [{"type": "response.output_item.done", "output_index": index, "item": item}] * rng.randint(1, 2)
    if events and len(set(map(json.dumps, calls))) == len(calls) and rng.random() < 0.4:
        items = items[-1:]
    if rng.random() < 0.2:
        events = [*events[: rng.randint(0, len(events))], {"type": "response.created"}, *events]
    closing = {"type": "response.completed", "response": {"status": "completed", "output": items * has_closing}}
    return [{}, *events, *[closing] * rng.randint(1, 2)]


def messages_stream(text, calls, rng):
    """The message may come twice, with new ids, and the first may break off anywhere."""
    first = one_message(text, calls, rng, "x")
    return rng.choice([[], first, first[: rng.randrange(len(first))]]) + one_message(text, calls, rng, "c")


def one_message(text, calls, rng, prefix):
    deltas = ({"type": "text_delta", "text": part} for part in cut(text, rng))
    streams, again = [list(block_events(0, {"type": "text", "text": ""}, *deltas))], []
    for index, (name, args) in enumerate(calls, 1):
        block = {"type": "tool_use", "id": f"{prefix}{index}", "name": name, "input": rng.choice([{}, args])}
        parts = rng.choice([[""], [], argument_pieces(args, rng)]) if block["input"] else argument_pieces(args, rng)
        deltas = ({"type": "input_json_delta", "partial_json": part} for part in parts)
        streams.append(list(block_events(index, block, *deltas)))
        if rng.random() < 0.3:
            again += block_events(rng.choice([index, index + 10]), block | {"input": args})
    start = {"type": "message_start", "message": {"content": []}}
    return [start, *interleaved(streams, rng), *again, {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}]


def ollama_stream(text, calls, rng):
    has_ids, has_index = rng.random() < 0.5, rng.random() < 0.5
    whole = [
        {"id": f"c{n}" * has_ids, "function": {"name": name, "arguments": args} | ({"index": n} if has_index else {})}
        for n, (name, args) in enumerate(calls)
    ]
    events = [{"message": {"content": part}} for part in cut(text, rng)]
    ending = rng.choice(["plain", "repeated", "only"])
    events += [] if ending == "only" else [{"message": {"tool_calls": [call]}} for call in whole]
    return [{}, *events, {"message": {} if ending == "plain" else {"tool_calls": whole}, "done": True}]


STREAMS = dict(zip(WIRE_APIS, [responses_stream, chat_stream, messages_stream, ollama_stream], strict=True))


def as_json(reply):
    return json.dumps([(call.name, call.args) for call in reply.message.tool_calls])


@pytest.mark.parametrize("api", WIRE_APIS)
async def test_any_stream_gives_the_same_calls_once(fake, model, api):
    llm, request = model(api), asking("Go.", *TOOLS)
    for seed in range(120):
        text, calls = any_reply(rng := random.Random(seed))
        fake.script, tokens = [STREAMS[api](text, calls, rng)], []
        reply = await llm.respond(request, tokens.append)
        assert as_json(reply) == json.dumps(calls), seed
        assert reply.message.content == "".join(tokens) == text, seed
        assert len({call.id for call in reply.message.tool_calls}) == len(calls)
    assert not (await llm.respond(answered(request, reply))).problem


def test_many_more_streams_of_chat_completions():
    for seed in range(4000):
        text, calls = any_reply(rng := random.Random(seed))
        reader = ChunkReader(Draft(None, frozenset(NAMES)))
        for event in chat_stream(text, calls, rng):
            reader.read(event)
        reader.finish()
        assert as_json(reader.draft.reply("m")) == json.dumps(calls), seed


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([(0, "a", "ship", A), (0, "b", "ship", A)], [A]),
        ([(0, "a", "ship", A), (0, "b", "ship", B)], [A, B]),
        ([(0, "a", "ship", A), (1, "b", "ship", A)], [A, A]),
        ([(0, "a", "ship", A, None, 1), (0, "b", "ship", A, None, 1)], [A, A]),
        ([(0, "a", "ship", "{}"), (1, "b", "ship", A)], ["{}", A]),
        ([(0, "a", "ship", A[:5]), (0, "b", None, A[5:]), (0, "c", "ship", A)], [A]),
        ([(0, "a", "ship", "null"), (0, None, None, A)], [A]),
        ([(0, None, "ship", A), (1, None, "ship", A)], [A, A]),
        ([(0, "a", "ship", "{}"), (0, "b", "ship", A)], [A]),
        ([(0, "a", "now", ""), (0, "b", "now", "")], ["{}"]),
        ([(0, "a", "ship", ""), (0, "b", "ship", A), (0, "c", "ship", "")], [A]),
        ([(0, "a", "ship", "", None, 1), (0, "b", "ship", A, None, 1)], ["{}", A]),
        ([(None, None, "now", "", None, 1), (None, None, "now", "", None, 1)], ["{}", "{}"]),
        ([(0, "a", "ship", A), (1, "a", "ship", B)], [A, B]),
        ([(0, None, "now", ""), (0, None, "ship", A)], ["{}", A]),
        ([(0, "a", "ship", A), (0, "b"), (0, None, "ship"), (0, None, None, B)], [A, B]),
        ([(0, "a", "ship", A[:4]), (0, "b", "ship", B[:4]), (0, "a", None, A[4:]), (0, "b", None, B[4:])], [A, B]),
        ([(0, "a", "ship", ""), (1, None, None, A[:4]), (2, None, None, A[4:])], [A]),
        ([(0, "a", "ship", "{'order': 'A',}"), (0, "b", "ship", "{order: 'B'}")], [A, B]),
        ([(0, "a", "ship", A), (0, None, None, B)], [None]),
        ([(0, "a", "ship", A), (0, "a", "ship", B)], [None]),
        ([(0, "a", "ship", A), (0, None, None, A[:5])], [None]),
        ([(0, "a", "ship", "{}"), (0, None, None, A[:5])], [None]),
        ([(0, "a", "ship", '{"order":'), (0, None, None, "{}")], [None]),
        ([(0, "a", "ship", "[" * 100_000)], [None]),
        ([(0, "a", "ship", '{"n": NaN}')], [None]),
    ],
)
def test_what_is_two_calls_what_is_one_and_what_is_unclear(pieces, calls):
    found = assemble([Piece(*each) for each in pieces], NAMES)
    assert [call.args for call in found] == [each and json.loads(each) for each in calls]


def test_a_name_with_each_piece_and_no_id_costs_no_more_for_a_long_call():
    parts = ['{"code":"', *["}", "{"] * 50_000, '"}']
    began = time.process_time()
    [call] = assemble([Piece(0, None, "ship", part) for part in parts], NAMES)
    assert call.args == {"code": "}{" * 50_000} and time.process_time() - began < 3


@pytest.mark.parametrize(
    ("closing", "calls"), [([("z", B)], [B]), ([("b", "{}")], [A]), ([("a", A), ("b", B)], [A, B])]
)
async def test_a_closing_message_corrects_a_call_and_does_not_double_it(fake, model, closing, calls):
    listed = [{"id": id, "function": {"name": "ship", "arguments": args}} for id, args in [("a", A), *closing]]
    last = {"choices": [{"delta": {}, "message": {"tool_calls": listed[1:]}, "finish_reason": "tool_calls"}]}
    fake.script = [[chunk(tool_calls=listed[:1]), last]]
    reply = await model("vllm").respond(asking("Go.", *TOOLS))
    assert [call.args for call in reply.message.tool_calls] == list(map(json.loads, calls))


@pytest.mark.parametrize("first_ends", [False, True])
async def test_a_message_that_was_given_up_runs_nothing(fake, model, first_ends):
    first, second = (one_message(each, [("ship", {"order": each})], random.Random(0), each) for each in "AB")
    fake.script = [(first if first_ends else first[:-1]) + second]
    reply = await model("anthropic").respond(asking("Go.", *TOOLS))
    assert [call.args["order"] for call in reply.message.tool_calls] == (["A", "B"] if first_ends else ["B"])


async def test_a_closing_message_does_not_complete_a_stream_that_was_cut_off(fake, model):
    call = {"id": "c", "function": {"name": "ship", "arguments": A[:6]}}
    closing = {"choices": [{"delta": {}, "message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    fake.script = [[chunk(tool_calls=[call]), closing]]
    assert (await model("vllm").respond(asking("Go.", *TOOLS))).problem == BAD_CALL


async def test_text_that_only_looks_repeated_is_kept(fake, model):
    fake.script = [[chunk(content="1"), chunk(content="0"), chunk("stop", content="10")]]
    assert (await model("vllm").respond(asking())).message.content == "1010"


@pytest.mark.parametrize("api", WIRE_APIS)
async def test_a_lone_surrogate_costs_one_character(fake, model, api):
    calls = [("add", '{"a": "x\ud83d"}'), ("add", '{"a": "y\\udc00"}')]
    fake.script, tokens = [Say("a\udc00b\ud83d", calls, before=[chunk(reasoning_content="\ud83d")])], []
    llm, request = model(api), asking("Go.", ADD)
    reply = await llm.respond(request, tokens.append)
    assert reply.message.content == "".join(tokens) == "a\ufffdb\ufffd"
    assert [call.args["a"] for call in reply.message.tool_calls] == ["x\ufffd", "y\ufffd"]
    await llm.respond(answered(request, reply))


@pytest.mark.parametrize("kind", ["text/event-stream", "text/plain"])
async def test_events_with_no_data_are_skipped(fake, model, kind):
    last = json.dumps(chunk("stop", content="Hi\u2028\x85!"), ensure_ascii=False)
    body = f": ping\n\ndata:\n\nevent: ping\n\ndata: null\n\nretry: 5\n\ndata: {last}\r\n\r\ndata: [DONE]\n\n"
    fake.script = [web.Response(text=body, content_type=kind)]
    assert (await model("vllm").respond(asking())).message.content == "Hi\u2028\x85!"


async def test_ollama_lines_end_only_at_a_newline(fake, model):
    last = json.dumps({"message": {"content": "Hi\u2028\x85!"}, "done": True}, ensure_ascii=False)
    fake.script = [web.Response(text=f"\n\n{last}")]
    assert (await model("ollama").respond(asking())).message.content == "Hi\u2028\x85!"


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_a_whole_reply_in_place_of_a_stream(fake, model, api):
    item = {"type": "function_call", "call_id": "c", "name": "ship", "arguments": A}
    block = {"type": "tool_use", "id": "c", "name": "ship", "input": json.loads(A)}
    whole = {
        "openai": {"object": "response", "status": "completed", "error": None, "output": [item]},
        "anthropic": {"type": "message", "content": [block], "stop_reason": "tool_use"},
    }
    fake.script = [web.json_response(whole[api])]
    assert as_json(await model(api).respond(asking("Go.", *TOOLS))) == '[["ship", {"order": "A"}]]'
