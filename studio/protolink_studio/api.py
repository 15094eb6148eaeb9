"""The Studio without a browser. Each function takes a `Blueprint` or its JSON."""

import os
from collections.abc import Mapping
from typing import Any

from .blueprint import Blueprint, footprint, validate_blueprint
from .generate import Generated, generate
from .server.process import ProjectProcess


def generate_studio_code(blueprint: Blueprint | Mapping[str, Any]) -> Generated:
    """Validate a blueprint, and generate its Python module."""
    return generate(_valid(blueprint))


class StudioRuntimeManager(ProjectProcess):
    """Runs one blueprint at a time as a child process. It has `status`, `wait` and `stop`."""

    async def run(self, blueprint: Blueprint | Mapping[str, Any], environment: Mapping[str, str] | None = None) -> str:
        """Generate its module, start that, and give the run's id. The logs never show the secrets that it reads."""
        blueprint, variables = _valid(blueprint), {**os.environ, **(environment or {})}
        secrets = [variables.get(use.name, "") for use in footprint(blueprint) if use.resource == "environment"]
        code = generate(blueprint)
        return await self.start(code.source, code.filename, environment=environment, secrets=secrets)


def _valid(blueprint: Blueprint | Mapping[str, Any]) -> Blueprint:
    return blueprint if isinstance(blueprint, Blueprint) else validate_blueprint(blueprint)
