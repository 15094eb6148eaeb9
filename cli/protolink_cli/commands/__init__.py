"""The table of commands. `task submit` is the module `task/submit.py`, which loads only when it is run.

A module has `configure(parser)` and `run(args)`. `run` is sync or async, and gives an exit status, or None for 0.
"""

COMMANDS = {
    "demo": "watch three agents edit code and survive a crash, with nothing to set up",
    "server": "run a local nats-server with JetStream",
    "serve": "serve the agents and named flows of files or modules",
    "dev": "run a private server, your agents, the bridge and the dashboard, and reload on save",
    "chat": "talk with an agent",
    "dashboard": "see the mesh in a browser: registry, runs, inbox, telemetry and chat",
    "studio": "build agents on a canvas, and run them",
    "agents": "list the registry, or show or remove an agent",
    "task": "submit, follow and answer tasks",
    "task submit": "give an agent a task, and follow it",
    "task get": "show a task, its tree, its usage and where it failed",
    "task wait": "follow a task until it ends or needs a person",
    "task events": "print the events of a task and its descendants",
    "task list": "list tasks, newest first",
    "task cancel": "cancel a task with its descendants, or all that fit some filters",
    "task reply": "answer a task's question",
    "task settle": "say what became of an action that a crash cut short",
    "task retry": "submit an ended task again, and reuse the steps that it recorded",
    "task export": "write a task's tree as one file",
    "task replay": "run your code on an exported tree, with no model call and no effect",
    "approvals": "see and answer what waits for a person",
    "approvals list": "list the open approvals, questions and unknown outcomes",
    "approvals approve": "let an action run",
    "approvals deny": "refuse an action",
    "events": "print the mesh's events as they happen",
    "doctor": "check the server, the queues and the unfinished tasks",
    "bridge": "open the agents to A2A clients, and bring A2A agents into the mesh",
    "telemetry": "export every task of the mesh as traces or to a run store, missing none",
    "blueprint": "check a Studio file, or turn it into Python",
    "blueprint validate": "list a blueprint's errors and warnings, and what it will use",
    "blueprint generate": "print a blueprint as a Python module",
}
