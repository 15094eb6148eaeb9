from protolink_bus import Agent, Run, Task

greeter = Agent("greeter", "Greets you by name.", version="1.0.0")


@greeter.handler
async def greet(task: Task, run: Run) -> str:
    return f"Hello, {task.prompt}."
