"""Time indexing and search over a folder of generated documents, beside Protolink's knowledge module.

usage: knowledge.py [--documents N] [--peer PYTHON]      (one JSON line for each side, then their ratios)

PYTHON is an interpreter that has protolink. Each side runs in its own process with its default ranking, in memory
unless --sqlite is given. Words follow Zipf's law. A query is five words in a row from one document, and
`found_in_top_5` is the share of queries that bring that document back.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_corpus(folder, documents, queries):
    rng = random.Random(1)
    syllables = [a + b for a in "bdfgklmnprstvz" for b in "aiou"]
    vocabulary = ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(50_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(100, 100 + len(vocabulary))))
    asked = dict.fromkeys(rng.sample(range(documents), min(queries, documents)))
    (folder / "docs").mkdir()
    for number in range(documents):
        paragraphs = [rng.choices(vocabulary, cum_weights=weights, k=60) for _ in range(4)]
        (folder / f"docs/doc-{number}.md").write_text("\n\n".join(" ".join(words) + "." for words in paragraphs))
        if number in asked:
            asked[number] = " ".join(rng.choice(paragraphs)[20:25])
    (folder / "queries.json").write_text(json.dumps({f"doc-{number}.md": query for number, query in asked.items()}))


async def timed(awaitable):
    start = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start, result


async def measure(side, folder, sqlite):
    sources = [str(folder / "docs")]
    place = {"path": str(folder / f"{side}.db")} if sqlite else {}
    if side == "protolink":
        from protolink.rag import create_knowledge

        knowledge = create_knowledge("sqlite" if sqlite else "memory", sources=sources, **place)
        figures = {"index_s": (await timed(knowledge.ready()))[0]}
    else:
        from protolink_bus.knowledge import Knowledge

        knowledge = Knowledge(sources, **place)
        figures = {"index_s": (await timed(knowledge.index()))[0]}
        figures["index_unchanged_s"] = (await timed(knowledge.index()))[0]
    seconds, found = [], []
    for name, query in json.loads((folder / "queries.json").read_text()).items():
        took, hits = await timed(knowledge.search(query, k=5))
        seconds.append(took)
        found.append(any(hit.source.endswith(name) for hit in hits))
    return figures | {"search_median_ms": 1000 * statistics.median(seconds), "found_in_top_5": statistics.mean(found)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=10_000)
    parser.add_argument("--queries", type=int, default=30)
    parser.add_argument("--sqlite", action="store_true")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(asyncio.run(measure(args.measure[0], Path(args.measure[1]), args.sqlite))))
        return
    sides = {"protolink-bus": sys.executable} | ({"protolink": args.peer} if args.peer else {})
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), args.documents, args.queries)
        for side, python in sides.items():
            command = [python, __file__, "--measure", side, folder, *["--sqlite"] * args.sqlite]
            results[side] = json.loads(subprocess.check_output(command))
            rounded = {key: round(value, 3) for key, value in results[side].items()}
            print(json.dumps({"name": side, "documents": args.documents} | rounded), flush=True)
    if args.peer:
        ours, peer = results.values()
        print(
            json.dumps(
                {f"{key}_peer_over_ours": round(peer[key] / ours[key], 1) for key in ("index_s", "search_median_ms")}
            )
        )


if __name__ == "__main__":
    main()
