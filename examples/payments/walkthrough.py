"""Two refunds through real crashes, each paid once: `python examples/payments/walkthrough.py`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import gateway

from protolink_bus import AgentClient, Task, UnknownOutcome
from protolink_cli.local_server import local_server
from protolink_cli.processes import child, ended
from protolink_cli.running import run_command


@asynccontextmanager
async def worker(url: str, crash: bool = False) -> AsyncIterator["subprocess.Popen[bytes]"]:
    command = sys.executable, "-m", "protolink_cli", "serve", Path(__file__).with_name("payments.py"), "--lease", "2"
    variables = {**os.environ, "NATS_URL": url, "PAYMENTS_CRASH": "yes" if crash else ""}
    async with child(*command, env=variables, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()  # it prints a line once it serves
        yield process


def refund(order: str, cents: int) -> Task:
    return Task.create_tool_call("refund", {"order": order, "cents": cents})


def tell(what: str) -> None:
    print(f"   {what:68} refunds paid: {len(gateway.refunds())}", flush=True)


async def approval_across_a_restart(store: Path) -> None:
    print("1. A refund waits for approval across a restart.")
    async with local_server(store) as server, worker(server.url) as process, AgentClient(server.url) as client:
        task = await client.send_task("payments", refund("A-1001", 4200))
        tell(f"The task is {task.state}.")
        process.kill()
        server.process.kill()
        tell("kill -9 ends the worker and the server.")
    async with local_server(store) as server, worker(server.url), AgentClient(server.url) as client:
        [request] = await client.approvals()
        tell(f"Both are back. The inbox holds: {request.previews[0].parts[0].content}")
        await client.approve(request.id, by="the walkthrough")
        task = await client.wait(task.id)
        tell(f"Approved, the task is {task.state}: {task.result}")


async def crash_with_an_unknown_outcome(store: Path) -> None:
    print("2. A worker dies between paying and recording that it paid.")
    async with local_server(store) as server, AgentClient(server.url) as client:
        async with worker(server.url, crash=True) as process:
            task = await client.send_task("payments", refund("A-1002", 1550))
            await client.approve(task.id, by="the walkthrough")
            await ended(process)
            tell("Approved, the worker pays and dies.")
        async with worker(server.url):
            [unknown] = (await client.wait(task.id)).requests
            assert isinstance(unknown, UnknownOutcome)
            tell("Its successor does not guess. The inbox says: outcome unknown.")
            [paid] = [row for row in gateway.refunds() if row["reference"] == unknown.idempotency_key]
            tell(f"The provider's books show it under that key, as receipt {paid['receipt']}.")
            await client.settle(unknown.id, result={"receipt": paid["receipt"]}, by="the walkthrough")
            task = await client.wait(task.id)
            tell(f"Settled, the task is {task.state}: {task.result}")


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PAYMENTS_BOOKS"] = str(Path(folder, "payments.db"))
        await approval_across_a_restart(Path(folder, "store"))
        await crash_with_an_unknown_outcome(Path(folder, "store"))


if __name__ == "__main__":
    sys.exit(run_command(main))
