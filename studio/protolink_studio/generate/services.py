"""What runs beside the agents: telemetry, logs, run stores and A2A bridges."""

from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import urlsplit

from ..blueprint.kinds import ModuleConfig
from .python import Call, statement
from .scope import Scope

_LEVELS = ("off", "info", "debug")  # by verbosity


def write_sinks(scope: Scope) -> Iterator[str]:
    wiring = scope.wiring
    attached: dict[str, list[str]] = defaultdict(list)
    unattended: dict[str, list[str]] = defaultdict(list)
    for agent in wiring.agents.values():
        modules = [each for each in agent.modules if each.config.module_type in ("telemetry", "logger", "run_store")]
        for each in modules:
            attached[wiring.names[each.id]].append(agent.name)
        if all(each.config.module_type != "logger" for each in modules):
            unattended[_LEVELS[agent.node.config.verbosity]].append(agent.name)
    sinks = [
        _sink(scope, node.config, _with_flows(scope, attached[name]))
        for name, node in wiring.nodes.items()
        if name in attached and node.kind == "module"
    ]
    sinks += [scope.call("Log", level=level, agents=_with_flows(scope, names)) for level, names in unattended.items()]
    return (statement("", Call("sinks.append", each)) for each in sinks)


def _with_flows(scope: Scope, agents: list[str]) -> list[str]:
    """A flow's task is the parent of its members', so it is recorded with them."""
    names = dict.fromkeys(agents)
    for flow in scope.wiring.flows.values():
        if any(member in names for member in flow.members):
            names[flow.name] = None
    return [scope.wiring.public[name] for name in names]


def _sink(scope: Scope, config: ModuleConfig, agents: list[str]) -> Call:
    if config.module_type == "logger":
        level = "off" if config.implementation == "quiet" else config.level.lower()
        return scope.call("Log", path=config.file, level=level, agents=agents)
    if config.module_type == "run_store":
        return scope.call("RunStore", config.file, table_prefix=config.table_prefix, agents=agents)
    if config.implementation == "local":
        options = config.model_dump(include={"capture_payloads", "max_traces"})
        return scope.call("TraceFile", config.file, **options, agents=agents)
    if config.implementation == "langsmith":
        key = scope.secret(config.api_key_env)
        return scope.call("LangSmith", api_key=key, project_name=config.project_name, agents=agents)
    public, secret = scope.secret(config.public_key_env), scope.secret(config.secret_key_env)
    return scope.call("Langfuse", public_key=public, secret_key=secret, host=config.host, agents=agents)


def _jwt(scope: Scope, auth: ModuleConfig) -> Call:
    rules = auth.model_dump(include={"algorithm", "issuer", "audience"})
    return scope.call("JWT", scope.secret(auth.secret_env), **rules, leeway=auth.leeway_seconds or None)


def write_token_checks(scope: Scope) -> Iterator[str]:
    """Calls on the bus carry no token, so an agent shows its own once, when the project is built."""
    agents = scope.wiring.agents
    for agent in agents.values():
        doors = {door.id: door for name in agent.gated if name in agent.callees and (door := agents[name].auth)}
        for door in doors.values():
            yield statement("", scope.call("check_token", agent.node.config.credentials_env, _jwt(scope, door.config)))


def write_bridges(scope: Scope) -> Iterator[str]:
    """One for each agent with an address, or with bearer authentication, which gets a free port on loopback."""
    for agent in scope.wiring.agents.values():
        config, auth = agent.node.config, agent.auth and agent.auth.config
        if config.transport == "runtime" and auth is None:
            continue
        address = urlsplit("//127.0.0.1:0" if config.transport == "runtime" else config.url)
        port = 80 if address.port is None else address.port
        ports = {"port": 0, "grpc_port": port} if config.transport == "grpc" else {"port": port}
        jwt = auth and _jwt(scope, auth)
        options = {"host": address.hostname, **ports, "private": agent.name in scope.wiring.guarded or None, "jwt": jwt}
        bridge = Call("partial", scope.use("Bridge"), scope.variable(agent.name), **options, root_path=config.path)
        yield statement("", Call("bridges.append", bridge))
