"""Runs the pieces of code that stdin lists as [name, source], in one namespace, where they may use `await`."""

import ast
import asyncio
import inspect
import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path


def compiled(name, source):
    return compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def stay_local(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise SystemExit(f"An example looked up {args[0]}.")
    if event == "socket.connect" and args[1][:2] != ("127.0.0.1", int(sys.argv[1])):
        raise SystemExit(f"An example connected to {args[1]}.")


if __name__ == "__main__":
    sys.addaudithook(stay_local)
    sys.path[0] = ""
    names = {"__name__": "__main__", "stack": AsyncExitStack(), "root": Path(__file__).parents[2]}
    with asyncio.Runner() as runner:
        for name, source in json.load(sys.stdin):
            if inspect.iscoroutine(result := eval(compiled(name, source), names)):
                runner.run(result)
        runner.run(names["stack"].aclose())
