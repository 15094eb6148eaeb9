"""Protolink's Pipeline and Parallel, for `flows.py`. It runs in the peers' environment.

usage: flows_peer.py JOB SECONDS     (one JSON line for each number of callers)

The flow runs in the caller and reaches the agents, which share another process, over WebSocket, Protolink's fastest
network transport. Members are given by URL, so no registry is asked, and nothing is stored.
"""

import asyncio
import json
import logging
import os
import subprocess
import sys

import psutil
import uvloop
from peers import TEXT, drive, forever, free_port
from protolink import Agent
from protolink.client import AgentClient
from protolink.flows import Parallel, Pipeline
from protolink.llms import MockLLM
from protolink.models import Task


async def serve(urls):
    for number, url in enumerate(urls):
        llm = MockLLM(default_response=TEXT)
        agent = Agent(name=f"a{number}", description="echo", url=url, transport="websocket", llm=llm, verbosity=0)
        agent.start(register=False, background=True)
    await asyncio.sleep(1)
    await forever()


async def measure(job, seconds, urls, worker):
    client = AgentClient("websocket", url=f"ws://127.0.0.1:{free_port()}")
    flow = Pipeline(urls, client) if job == "pipeline" else Parallel(urls, client)

    async def call():
        task = await flow.execute(Task.create_infer(prompt=TEXT))
        assert task.get_last_part_content() == TEXT and len(task.artifacts) == len(urls)

    for callers in 1, 16:
        print(json.dumps(await drive(call, callers, seconds, [psutil.Process(), worker])), flush=True)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    if sys.argv[1] == "serve":
        uvloop.run(serve(sys.argv[2:]))
    ports = set()
    while len(ports) < (10 if sys.argv[1] == "pipeline" else 100):
        ports.add(free_port())
    urls = [f"ws://127.0.0.1:{port}" for port in ports]
    worker = subprocess.Popen([sys.executable, __file__, "serve", *urls], stdout=subprocess.PIPE, text=True)
    try:
        assert "ready\n" in worker.stdout, "the worker did not start"
        uvloop.run(measure(sys.argv[1], float(sys.argv[2]), urls, psutil.Process(worker.pid)))
    finally:
        worker.kill()
    os._exit(0)
