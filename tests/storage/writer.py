"""Another process that uses a store. usage: writer.py JOB PICKLED_CONSTRUCTOR"""

import asyncio
import itertools
import json
import pickle
import sys
from contextlib import suppress

from protolink_bus.errors import ConflictError

ROUNDS = 15


async def race(storage):
    """Claim each of the same keys, and add to one counter."""
    claims, revisions = [], []
    for number in range(ROUNDS):
        with suppress(ConflictError):
            await storage.put(f"claim/{number}", b"mine", expected=0)
            claims.append(number)
        while len(revisions) == number:
            value, revision = await storage.get("counter") or (b"0", 0)
            with suppress(ConflictError):
                revisions.append(await storage.put("counter", b"%d" % (int(value) + 1), expected=revision))
    print(json.dumps([claims, revisions]))
    await storage.aclose()


async def overwrite(storage):
    for number in itertools.count():
        print(number, await storage.put("key", b"%08d" % number * 20_000), flush=True)


if __name__ == "__main__":
    storage = pickle.loads(bytes.fromhex(sys.argv[2]))()
    print("ready", flush=True)
    sys.stdin.readline()
    asyncio.run({"race": race, "overwrite": overwrite}[sys.argv[1]](storage))
