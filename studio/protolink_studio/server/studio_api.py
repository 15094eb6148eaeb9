"""The routes under /api/studio/."""

import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from aiohttp import web

from protolink_bus import RunContext
from protolink_bus.errors import UsageError

from ..blueprint import Blueprint, BlueprintError, Wiring, catalog, find_warnings, footprint
from ..blueprint.validate import parse_document, read_for_import, validate_blueprint
from ..generate import Generated
from .guard import Guard
from .process import ProjectProcess
from .prompts import Prompts

Generator = Callable[[Blueprint], Generated]


class StudioApi:
    """Requests carry a blueprint and never code: what runs is always generated here."""

    def __init__(
        self, guard: Guard, generator: Generator | None, environment: Mapping[str, str], bus: Mapping[str, Any] | None
    ) -> None:
        self.process, self._prompts = ProjectProcess(), Prompts(bus)
        self._project: dict[str, Any] = {}
        self.features = ["validate", "generate", "run"] if generator else ["validate"]
        self._guard, self._generator, self._environment = guard, generator, environment

    def routes(self) -> list[web.RouteDef]:
        posts = [self.read, self.validate, self.stop, *([self.generate, self.run] if self._generator else [])]
        return [
            *(web.get(f"/api/studio/{handler.__name__}", handler) for handler in (self.catalog, self.status)),
            *(web.post(f"/api/studio/{handler.__name__}", handler) for handler in posts),
        ]

    def note_prompt(self, agent: str, task_id: str) -> RunContext | None:
        """Hear of each prompt that the pages are about to send, and give its context."""
        if self.process.active and agent in self._project.get("names", {}).values():
            return self._prompts.add(task_id)
        return None

    async def close(self) -> None:
        await self._prompts.cancel_unfinished()
        await self.process.stop()

    async def catalog(self, _: web.Request) -> web.Response:
        return web.json_response(catalog())

    async def read(self, request: web.Request) -> web.Response:
        """The body is a file's bytes, so that the page refuses a file in the command's words."""
        return web.json_response(await asyncio.to_thread(read_for_import, await request.read()))

    async def validate(self, request: web.Request) -> web.Response:
        """A report either way: an invalid blueprint is the normal state of one being edited."""
        try:
            report = await asyncio.to_thread(_report, await _blueprint(request))
        except BlueprintError as error:
            return web.json_response({"valid": False, "problems": [asdict(problem) for problem in error.problems]})
        return web.json_response(report)

    async def generate(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._generate, await _blueprint(request)))

    async def run(self, request: web.Request) -> web.Response:
        self._guard.require_loopback(request)
        result = await asyncio.to_thread(self._generate, await _blueprint(request))
        variables = [use["name"] for use in result["uses"] if use["resource"] == "environment"]
        hidden = [value for name in variables if (value := self._environment.get(name) or os.environ.get(name))]
        if not self.process.active:  # the last project, or server, may have died with prompts under way
            await self._prompts.cancel_unfinished(set(result["names"].values()))
        await self.process.start(result["source"], result["filename"], environment=self._environment, secrets=hidden)
        self._prompts.resume()
        self._project = {
            "name": result["blueprint"]["project"]["name"],
            "digest": result["digest"],
            "names": result["names"],
        }
        return web.json_response({"generated": result, "status": self._status()})

    async def status(self, request: web.Request) -> web.Response:
        after = request.query.get("after", "0")
        if not (after.isdecimal() and len(after) < 20):
            raise UsageError("`after` is the `cursor` of an earlier status.")
        return web.json_response(self._status(int(after)))

    async def stop(self, request: web.Request) -> web.Response:
        self._guard.require_loopback(request)
        await self.process.stop((await _body(request)).get("run_id"), self._prompts.cancel_unfinished)
        return web.json_response(self._status())

    def _status(self, after: int = 0) -> dict[str, Any]:
        return self.process.status(after) | {"project": self._project or None}

    def _generate(self, blueprint: Blueprint) -> dict[str, Any]:
        assert self._generator is not None
        code, report = self._generator(blueprint), _report(blueprint)
        return report | {"filename": code.filename, "source": code.source, "language": "python"}


def _report(blueprint: Blueprint) -> dict[str, Any]:
    wiring = Wiring(blueprint)
    return {
        "valid": True,
        "problems": [],
        "blueprint": blueprint.to_json(),
        "digest": blueprint.digest,
        "names": {id: wiring.public.get(name, name) for id, name in wiring.names.items()},
        "warnings": [asdict(warning) for warning in find_warnings(wiring)],
        "uses": [asdict(use) for use in footprint(blueprint)],
    }


async def _body(request: web.Request) -> dict[str, Any]:
    body = parse_document(await request.read() or b"{}")
    if not isinstance(body, dict):
        raise UsageError("The body must be a JSON object.")
    return body


async def _blueprint(request: web.Request) -> Blueprint:
    body = await _body(request)
    return await asyncio.to_thread(validate_blueprint, body.get("blueprint", body))
