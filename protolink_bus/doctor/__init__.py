"""Health checks of a NATS server and the mesh on it, as seen by a client. They store nothing."""

from collections.abc import Awaitable
from typing import Unpack

from protolink_bus import bus
from protolink_bus.doctor import server, work
from protolink_bus.doctor.finding import Finding
from protolink_bus.errors import PermissionDeniedError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.settings import Settings, SettingsOptions

__all__ = ["Finding", "diagnose"]


async def diagnose(
    *, monitor_url: str | None = None, stuck_after: float = 900, **settings: Unpack[SettingsOptions]
) -> list[Finding]:
    """Run the checks of `protolink-bus doctor`, and return what they find.

    `monitor_url` is the server's HTTP monitoring address. The other keyword arguments are `Settings`.
    """
    if (loaded := Settings.load(**settings)).url.startswith("memory:"):
        raise UsageError("A bus in memory has no server to examine. Give the URL of a nats-server.")
    mesh = Mesh(await bus.connect(loaded), loaded)  # `Mesh.connect` would make the streams
    try:
        streams = await server.read_streams(mesh)
        vitals = await server.read_vitals(monitor_url) if monitor_url else None
        found = [server.version(mesh, streams), server.sync(mesh, vitals), *server.streams(mesh, streams)]
        has_streams = all(streams.get(each.name, True) for each in mesh.subjects.streams)
        found += await _as_allowed("limits", server.limits(mesh, vitals, has_streams))
        if has_streams:
            found += await _as_allowed("clock", server.clock(mesh))
            found += await _as_allowed("permissions", server.permissions(mesh))
            found += await _as_allowed("queues", work.queues(mesh))
            found += await _as_allowed("tasks", work.tasks(mesh, stuck_after))
            found += await _as_allowed("consumers", work.consumers(mesh))
        return found
    finally:
        await mesh.bus.close()


async def _as_allowed(check: str, findings: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await findings
    except PermissionDeniedError as error:
        return [Finding(check, "unknown", str(error))]
