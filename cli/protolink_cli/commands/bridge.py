"""`protolink-bus bridge`."""

import gc
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import AsyncExitStack, suppress
from typing import Any

from protolink_bridges import JWT, Bridge, RemoteAgent
from protolink_bus import Settings, Worker
from protolink_bus.errors import UsageError
from protolink_bus.telemetry import Log
from protolink_cli.options import (
    add_bus_options,
    add_json_option,
    bus_settings,
    count,
    describe_bus,
    port_number,
    seconds,
)
from protolink_cli.running import first, stop_signal
from protolink_cli.terminal.output import print_json, print_text

SECRET, KEYS = "PROTOLINK_JWT_SECRET", "PROTOLINK_API_KEYS"
_AS_GIVEN = (
    *("host", "port", "root", "public_url", "grpc_port", "legacy", "approvers", "certificate", "private_key"),
    *("allowed_hosts", "allowed_origins", "allowed_webhooks", "max_body", "max_streams", "rate", "mcp", "openai"),
    "tenant_from",
)


def configure(parser: ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "append"}
    add = parser.add_argument
    add("--host", help="the address to listen on (default 127.0.0.1); any but loopback needs authentication")
    add("--port", type=port_number, help="default 8000")
    add("--agent", dest="root", metavar="NAME", help="serve this agent at / too")
    add("--only", metavar="NAME", **many, help="open only the agents so named (default: all that have not opted out)")
    add("--public-url", metavar="URL", help="the base of the URLs in the cards, where a proxy stands in front")
    add("--grpc-port", type=port_number, metavar="PORT", help='serve gRPC too (needs the "grpc" extra)')
    add("--no-legacy", dest="legacy", action="store_false", help="serve only A2A 1.0, and not 0.3")
    add("--mcp", action="store_true", help="offer the agents as MCP tools too, at /mcp")
    add("--openai", action="store_true", help="offer them as models of the OpenAI chat API too, at /v1")
    about = "bring an A2A agent into the mesh; its credential is $A2A_NAME_TOKEN or $A2A_NAME_API_KEY"
    add("--remote", type=_remote, metavar="NAME=URL", **many, help=about)

    about = f"${SECRET} holds a shared secret for tokens, and ${KEYS} holds NAME=KEY pairs, separated by commas."
    add = parser.add_argument_group("callers", about).add_argument
    add("--jwks-url", metavar="URL", help="accept tokens signed by a key that this URL lists")
    add("--jwt-algorithm", metavar="NAME", help="default: HS256 with a secret, else the key's own")
    add("--jwt-issuer", metavar="ISSUER")
    add("--jwt-audience", metavar="AUDIENCE")
    add("--jwt-leeway", type=seconds, default=0, metavar="SECONDS")
    add("--approver", dest="approvers", metavar="CALLER", **many, help="jwt:SUBJECT, key:NAME or anonymous")
    add("--tenant-from", metavar="SOURCE", help="give each task a tenant: its `caller`, or a token's `claim:NAME`")

    add = parser.add_argument_group("safety").add_argument
    add("--certificate", metavar="PEM", help="serve over TLS")
    add("--private-key", metavar="PEM")
    add("--allow-host", dest="allowed_hosts", metavar="NAME", **many, help="another name that callers use")
    add("--allow-origin", dest="allowed_origins", metavar="ORIGIN", **many, help="a web page that may call")
    add("--allow-webhook", dest="allowed_webhooks", metavar="HOST", **many, help="a private host or network")
    add("--max-body", type=count, metavar="BYTES", help="default 16 MiB")
    add(
        "--max-streams",
        type=count,
        metavar="N",
        help="open streams, and pending webhooks, for each caller (default 2500)",
    )
    add("--rate", type=float, metavar="N", help="requests a second for each caller (default 100; on loopback, any)")
    add_json_option(parser)
    add_bus_options(parser, worker=True)


async def run(args: Namespace) -> None:
    settings, options = bus_settings(args), {name: getattr(args, name) for name in _AS_GIVEN}
    options = {name: value for name, value in options.items() if value is not None}
    bridge = Bridge(*args.only or (), jwt=_jwt(args), api_keys=_api_keys(), **options, **settings)
    _allow_many_sockets()
    gc.set_threshold(20_000)  # by default the collector would walk the requests in flight again and again
    async with AsyncExitStack() as stack:
        stack.enter_context(Log())
        await stack.enter_async_context(bridge)
        worker = await stack.enter_async_context(Worker(*args.remote, **settings)) if args.remote else None
        remote, bus = [each.name for each in args.remote or ()], describe_bus(Settings.load(**settings))
        if args.json:
            print_json({"url": bridge.address, "grpc_port": bridge.grpc_port, "remote": remote, "bus": bus})
        else:
            joined = f"\nIn the mesh from outside: {', '.join(remote)}" if remote else ""
            doors = f"\nMCP is at {bridge.address}/mcp" if args.mcp else ""
            doors += f"\nThe OpenAI API is at {bridge.address}/v1" if args.openai else ""
            print_text(f"A2A for {bus} is at {bridge.address}/agents{doors}{joined}")
        await first(worker.serve() if worker else stop_signal(), bridge.watch_connection())


def _jwt(args: Namespace) -> JWT | None:
    secret = os.environ.get(SECRET)
    if secret or args.jwks_url:
        return JWT(secret, args.jwt_algorithm, args.jwt_issuer, args.jwt_audience, args.jwt_leeway, args.jwks_url)
    if secret is not None or args.jwt_algorithm or args.jwt_issuer or args.jwt_audience:
        raise UsageError(f"Tokens cannot be checked without a secret in ${SECRET}, or --jwks-url.")
    return None


def _api_keys() -> dict[str, str]:
    if KEYS not in os.environ:
        return {}
    pairs = [each.partition("=") for each in re.split(r"[,\n]", os.environ[KEYS]) if each.strip()]
    keys = {name.strip(): key.strip() for name, _, key in pairs}
    if not keys or len(keys) < len(pairs) or not all(name and key.strip("=") for name, key in keys.items()):
        raise UsageError(f"${KEYS} must hold NAME=KEY pairs, separated by commas, with each name once.")
    return keys


def _remote(text: str) -> RemoteAgent:
    name, _, url = text.partition("=")
    if not url or "://" in name:
        raise ArgumentTypeError("give a name for the mesh, and the URL: weather=https://HOST/PATH")
    stem = f"A2A_{re.sub('[^A-Z0-9]', '_', name.upper())}"
    token, key = (each if each in os.environ else None for each in (f"{stem}_TOKEN", f"{stem}_API_KEY"))
    try:
        return RemoteAgent(name, url, token_env=token, api_key_env=key)
    except UsageError as error:
        raise ArgumentTypeError(str(error)) from None


def _allow_many_sockets() -> None:
    """Each stream is a socket, and the usual soft limit of 1,024 files is below the limit on streams."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
