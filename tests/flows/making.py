"""Small agents for the tests of flows."""

from protolink_bus import Agent, MockLLM


def model(name, reply=None, **options):
    """An agent whose model gives this reply, or its own name."""
    return Agent(name, f"The {name} agent.", llm=MockLLM([name if reply is None else reply]), delegates=[], **options)


def handler(name, function):
    """An agent that gives `function(task)`, and keeps its tasks in `seen`."""
    agent = Agent(name, f"The {name} agent.")
    agent.seen = []

    @agent.handler
    async def handle(task, run):
        agent.seen.append(task)
        result = function(task)
        return await result if hasattr(result, "__await__") else result

    return agent


def echo(name):
    return handler(name, lambda task: f"{name}({task.prompt})")


def told(agent, call=-1):
    """The system prompt of one of a model's calls."""
    return agent.llm.calls[call][0].content


def fail(_):
    raise RuntimeError("it broke")


async def progress(client, task_id):
    reports = await events(client, task_id, "workflow.progress")
    return [(each.payload["done"], each.payload["failed"], each.payload["total"]) for each in reports]


async def events(client, task_id, prefix="workflow."):
    return [each async for each in client.events(task_id) if each.type.startswith(prefix)]
