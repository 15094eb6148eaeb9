"""Each marked line must be refused: under `--strict`, a mark that silences nothing is an error."""

from protolink_bridges import Bridge, RemoteAgent
from protolink_bus import Agent, AgentClient, BlockingClient, Run, RunEvent, Task, Worker, create_llm
from protolink_bus.adapters import wrap
from protolink_bus.flows import Graph, Parallel, Pipeline, Router
from protolink_bus.payloads import LLMStream, payload_of
from protolink_bus.testing import MeshTester

agent = Agent("a", sytem_prompt="Hi")  # type: ignore[call-arg]
Agent("a", version=2)  # type: ignore[arg-type]
Agent("a", approval_handler=lambda request: "yes")  # type: ignore[arg-type, return-value]
Worker(agent, leese=1)  # type: ignore[call-arg]
Worker(agent, lease="long")  # type: ignore[arg-type]
AgentClient(namspace="a")  # type: ignore[call-arg]
BlockingClient(namspace="a")  # type: ignore[call-arg]
MeshTester(lingr=0)  # type: ignore[call-arg]
Bridge(leese=1)  # type: ignore[call-arg]
RemoteAgent("a", "https://example.com", polcy=None)  # type: ignore[call-arg]
wrap(object(), "a", system_prompt="Hi")  # type: ignore[call-arg]
create_llm("ollama:gemma3", base_ulr="x")  # type: ignore[call-arg]
Task.create_infer("Hi", sesion_id="s")  # type: ignore[call-arg]
Task.create_tool_call("add", budjet=None)  # type: ignore[call-arg]
Pipeline(["a"], nmae="p")  # type: ignore[call-arg]
Pipeline().add_step("a", retrys=1)  # type: ignore[call-arg]
Parallel(["a"], output=int)  # type: ignore[call-arg]
Parallel.map("a", max_concurency=2)  # type: ignore[call-arg]
Router({"a": "a"}, defualt="a")  # type: ignore[call-arg]
Graph().add_node("a", timout=1)  # type: ignore[call-arg]


@agent.tool(idempotnet=True)  # type: ignore[call-overload, untyped-decorator]
def look_up() -> None: ...


@agent.handler  # type: ignore[type-var]
async def backwards(run: Run, task: Task) -> None: ...


def charge(order: str, amount: int, *, note: str = "") -> int:
    return amount


async def fetch(url: str) -> bytes:
    return b""


async def steps(run: Run) -> None:
    await run.step("charge", charge, 200, "A-17")  # type: ignore
    await run.step("charge", charge, "A-17")  # type: ignore
    await run.step("charge", charge, "A-17", 200, True)  # type: ignore
    await run.step("charge", charge, "A-17", "200", idempotent=True)  # type: ignore
    await run.step("charge", charge, "A-17", idempotent=True)  # type: ignore
    await run.step("charge", charge, "A-17", 200, idempotnet=True)  # type: ignore
    await run.step("charge", charge, "A-17", 200, nte="", idempotent=True)  # type: ignore
    await run.step("charge", charge, "A-17", amount="200", idempotent=True)  # type: ignore
    await run.step("fetch", fetch, 1)  # type: ignore
    await run.step("fetch", fetch, "url", idempotent="yes")  # type: ignore
    run.step("fetch", fetch, "url")  # type: ignore[unused-coroutine]
    (await run.step("fetch", fetch, "url")).encode()  # type: ignore[attr-defined]
    await run.call(1, "Hi")  # type: ignore[arg-type]
    (await run.infer("Hi", output=int)).upper()  # type: ignore[attr-defined]
    (await run.ask("Hi", output=int)).upper()  # type: ignore[attr-defined]


async def clients(client: AgentClient, blocking: BlockingClient, event: RunEvent) -> None:
    await client.ask("a", "Hi", timout=1)  # type: ignore[call-overload]
    (await client.ask("a", "Hi", output=int)).upper()  # type: ignore[attr-defined]
    await Pipeline(["a"]).execute("Hi", ulr="x")  # type: ignore[call-arg]
    blocking.sned_task("a", "Hi")  # type: ignore[attr-defined]
    blocking.send_task("a", "Hi", timout=1)  # type: ignore[call-arg]
    blocking.send_task("a")  # type: ignore[call-arg]
    await blocking.get_task("id")  # type: ignore[misc]
    blocking.ask("a", "Hi", output=int).upper()  # type: ignore[attr-defined]
    blocking.storage("notes").put("key", "text")  # type: ignore[arg-type]
    if isinstance(payload := payload_of(event), LLMStream):
        print(payload.txet)  # type: ignore[attr-defined]
