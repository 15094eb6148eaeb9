"""The tools of a Model Context Protocol server, as an agent's own."""

import asyncio
import importlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from protolink_bus.errors import ToolError, UsageError, suggest
from protolink_bus.functions import call_function
from protolink_bus.options import check_seconds
from protolink_bus.scrubbing import hide
from protolink_bus.tools.tool import Tool

Headers = Mapping[str, str]


class MCPServer:
    """The tools of an MCP server: one that `command` starts (stdio), or one at `url` (streamable HTTP).

    The server's hints that a tool is read-only or idempotent are used only if it is `trusted`. A tool needs the
    capability `mcp.<name>`. To change that, give `capabilities` a list for all tools, or a map from the server's tool
    names to lists. `prefix` is put before each name. `include` and `exclude` select tools by the server's names, or by
    patterns such as `read_*`. `headers` may be a function, which gets the `Run` before each call, and None when the
    tools are listed.
    """

    def __init__(
        self,
        command: str | None = None,
        args: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        url: str | None = None,
        headers: Headers | Callable[[Any], Headers | Awaitable[Headers]] | None = None,
        timeout: float = 60,
        trusted: bool = False,
        capabilities: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
        prefix: str = "",
        include: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        if bool(command) == bool(url):
            raise UsageError("An MCP server needs either a command or a url.")
        if command and "://" in str(command):
            raise UsageError("An MCP server's address goes in url=, and its arguments in a list after the command.")
        if command and " " in str(command) and not os.path.dirname(str(command).split(" ")[0]):
            raise UsageError('The command of an MCP server is one program, as in MCPServer("npx", ["-y", "a-server"]).')
        if (url and (args or env or cwd)) or (command and headers):
            raise UsageError("For an MCP server, args, env and cwd go with a command, and headers with a url.")
        if url and urlsplit(url).scheme not in ("http", "https"):
            raise UsageError("The url of an MCP server must start with http:// or https://.")
        lists = [
            args,
            include,
            exclude,
            *(capabilities.values() if isinstance(capabilities, Mapping) else [capabilities]),
        ]
        if any(isinstance(each, str) for each in lists):
            raise UsageError("The args, capabilities, include and exclude of an MCP server are lists, not one string.")
        self.command, self.args, self.env, self.cwd = command, [str(each) for each in args], dict(env or {}), cwd
        fixed = {} if callable(headers) else {name: str(value).strip() for name, value in (headers or {}).items()}
        self.url, self.headers = url, headers if callable(headers) else fixed
        self.include, self.exclude = None if include is None else tuple(include), tuple(exclude or ())
        self.timeout = check_seconds("The timeout of an MCP server", timeout)
        self.trusted, self.capabilities, self.prefix = trusted, capabilities, prefix
        hide(self, urls=[url, *self.args], named={**self.env, **fixed, **_flags(self.args)})

    def __repr__(self) -> str:
        # Arguments, and all of a URL but its host, may hold a key.
        return f"MCPServer({str(self.command or urlsplit(self.url or '').netloc.rpartition('@')[2])!r})"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sequence[Tool]]:
        """Connect and list the tools. Leaving closes the connection, and ends a server that was started."""
        module = await asyncio.to_thread(importlib.import_module, "protolink_bus.tools.mcp_tools")
        async with module.MCPTools(self).opened() as tools:
            yield tools

    def _check_names(self, listed: list[str]) -> None:
        """A misspelt name would leave its tool on offer, or outside the policy meant for it."""
        chosen = [each for each in (*(self.include or ()), *self.exclude) if not re.search(r"[*?[]", each)]
        for name in *chosen, *(self.capabilities if isinstance(self.capabilities, Mapping) else ()):
            if name not in listed:
                raise UsageError(f"{self} has no tool {name!r}.{suggest(name, listed)}")

    def _offers(self, name: str) -> bool:
        def is_among(patterns: Sequence[str]) -> bool:
            return any(name == each or fnmatchcase(name, each) for each in patterns)

        return (self.include is None or is_among(self.include)) and not is_among(self.exclude)

    def _capabilities_of(self, name: str) -> Sequence[str]:
        given = self.capabilities.get(name) if isinstance(self.capabilities, Mapping) else self.capabilities
        return [f"mcp.{self.prefix}{name}"] if given is None else given

    async def _headers_for(self, run: object) -> dict[str, str]:
        if not callable(self.headers):
            return self.headers
        try:
            headers = await call_function(self.headers, run)
        except Exception as error:
            if run is not None:
                raise
            raise UsageError(
                f"The headers function of {self} has raised {error!r}. To list the tools, it gets None for a run."
            ) from error
        if not isinstance(headers, Mapping):
            raise ToolError(f"The headers function of {self} must give a dict, not a {type(headers).__name__}.")
        for name, value in headers.items():
            # Sent as "None", a missing token would put all who lack one in one session.
            if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
                raise ToolError(f"The header {name!r} for {self} must be one line of ASCII text.")
        return {name: value.strip() for name, value in headers.items()}


def _flags(args: list[str]) -> dict[str, str]:
    """The values of `--name value` and `--name=value`."""
    apart = {name: value for name, value in pairwise(args) if name.startswith("-") and not value.startswith("-")}
    return apart | dict(each.split("=", 1) for each in args if "=" in each)
