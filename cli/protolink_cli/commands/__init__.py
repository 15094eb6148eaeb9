"""The table of commands. `task submit` is the module `task/submit.py`, which loads only when it is run.

A module has `configure(parser)` and `run(args)`. `run` is sync or async, and gives an exit status, or None for 0.
"""

COMMANDS = {
    "server": "run a local nats-server with JetStream",
    "serve": "serve the agents and named flows of files or modules",
    "task": "submit, follow and answer tasks",
    "task submit": "give an agent a task, and follow it",
}
