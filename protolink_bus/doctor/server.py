"""Checks of the server: its version, its settings, its limits, and what it lets this user do."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from protolink_bus.bus.nats.api import NO_STREAM, NOT_ENABLED
from protolink_bus.bus.nats.connection import api_prefix
from protolink_bus.doctor.finding import Finding
from protolink_bus.errors import (
    BusError,
    BusUnavailableError,
    ConflictError,
    PermissionDeniedError,
    StoreFullError,
    UsageError,
)
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import SIGNALS

Info = dict[str, Any]

NEARLY_FULL = 0.8
CLOCK_TOLERANCE = 2.0
_NO_SUCH_SEQUENCE = 2**62
_SILENT_NANOSECONDS = 5e9


def _api(mesh: Mesh) -> str:
    return api_prefix(mesh.settings.domain)


async def _ask(mesh: Mesh, operation: str) -> Info:
    """Empty if there is no such stream. It waits out a cluster's election."""
    error: Info = {}
    for pause in 0, 0.5, 1, 2, 2:
        await asyncio.sleep(pause)
        if reply := await mesh.bus.request(f"{_api(mesh)}.{operation}", b"", 3):
            info: Info = msgspec.json.decode(reply)
            if not (error := info.get("error", {})) or error.get("err_code") == NO_STREAM:
                return {} if error else info
            if error.get("err_code") in NOT_ENABLED:
                break
    raise BusUnavailableError(
        f"The server is up, but JetStream is not ({error.get('description', 'no answer')}). "
        "It must be started with -js, and most of a cluster's servers must be up."
    )


async def read_streams(mesh: Mesh) -> dict[str, Info]:
    """The mesh's streams that this user may look at. One that does not exist is empty."""
    found = {}
    for stream in mesh.subjects.streams:
        with suppress(PermissionDeniedError):
            found[stream.name] = await _ask(mesh, f"STREAM.INFO.{stream.name}")
    return found


async def read_vitals(monitor_url: str) -> Info:
    """JetStream's part of the server's `/varz`."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5), raise_for_status=True) as http,
            http.get(f"{monitor_url.rstrip('/').removesuffix('/varz')}/varz") as response,
        ):
            vitals = (await response.json())["jetstream"]
            return {**vitals["config"], **vitals["stats"]}
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"The monitor URL gives no /varz of a server with JetStream ({type(error).__name__}). "
            "It is like http://HOST:8222, where the server has `http_port: 8222`."
        ) from None


def _release(mesh: Mesh) -> tuple[int, ...]:
    return tuple(map(int, mesh.bus.version.split(".")))


def version(mesh: Mesh, streams: dict[str, Info]) -> Finding:
    replicated = any(each and each["config"]["num_replicas"] > 1 for each in streams.values())
    oldest, what = ((2, 10, 27), "A cluster") if replicated else ((2, 9, 10), "A mesh")
    said = f"nats-server {mesh.bus.version}."
    if _release(mesh) < oldest:
        return Finding("version", "problem", f"{said} {what} needs {'.'.join(map(str, oldest))} or later.")
    if _release(mesh) < (2, 10):
        return Finding("version", "warning", f"{said} Its reads slow down as the store grows. Use 2.10.27 or later.")
    return Finding("version", "ok", said + " The cluster's other servers were not asked." * replicated)


def sync(mesh: Mesh, vitals: Info | None) -> Finding:
    risk = "a power cut can lose writes that were acknowledged"
    if _release(mesh) < (2, 10):
        return Finding("sync", "warning", f"This version cannot sync every write, so {risk}. 2.10 can.")
    if vitals is None:
        return Finding("sync", "unknown", "A client cannot see `sync_interval`. Give the server's monitor URL.")
    if vitals.get("sync_always"):
        return Finding("sync", "ok", "Every write is synced to disk.")
    every = f"The disk is synced every {vitals.get('sync_interval', 120e9) / 1e9:g} s"
    return Finding("sync", "warning", f"{every}, so {risk}. Set `sync_interval: always`.")


def streams(mesh: Mesh, infos: dict[str, Info]) -> list[Finding]:
    if infos and not any(infos.values()):
        return [Finding("streams", "warning", "There is no mesh here yet. Are the URL and the namespace right?")]
    found = [
        Finding("streams", "problem", f"{each.name} {fault}.")
        for each in mesh.subjects.streams
        if each.name in infos
        for fault in _faults(infos[each.name], each.last_only)
    ]
    if infos and not found:
        copies = min(each["config"]["num_replicas"] for each in infos.values())
        found.append(Finding("streams", "ok", f"{len(infos)} are on disk and drop nothing. Copies of each: {copies}."))
    if hidden := [each.name for each in mesh.subjects.streams if each.name not in infos]:
        found.append(Finding("streams", "unknown", f"This user may not look at {', '.join(hidden)}."))
    return found


def _faults(info: Info, last_only: bool) -> list[str]:
    if not info:
        return ["is missing"]
    config, state, cluster = info["config"], info["state"], info.get("cluster") or {}
    limits = {name: config[f"max_{name}"] for name in ("bytes", "msgs") if config[f"max_{name}"] > 0}
    used = {"bytes": state["bytes"], "msgs": state["messages"]}
    copies = cluster.get("replicas") or ()  # the server takes minutes to call a silent one offline
    silent = [each["name"] for each in copies if each.get("offline") or each["active"] > _SILENT_NANOSECONDS]
    faults = {
        "has a max_age, which drops unfinished tasks": config["max_age"],
        "is kept in memory, and lost at a restart": config["storage"] != "file",
        "drops old messages at its limit: set `discard: new`": limits and config["discard"] != "new",
        "has a max_msgs_per_subject, which drops records": not last_only and config["max_msgs_per_subject"] > 0,
        "is near its limit": any(used[name] >= NEARLY_FULL * limit for name, limit in limits.items()),
        f"does not hear from its copy on {', '.join(silent)}": silent,
    }
    return [fault for fault, present in faults.items() if present]


async def clock(mesh: Mesh) -> list[Finding]:
    if _release(mesh) < (2, 10):
        return [Finding("clock", "unknown", "This version does not tell its time. Agents look down to a fast clock.")]
    if abs(off := time.time() - await mesh.registry.now()) < CLOCK_TOLERANCE:
        return [Finding("clock", "ok", "This machine's clock agrees with the server's.")]
    said = f"This machine's clock is {abs(off):,.0f} s {'ahead of' if off > 0 else 'behind'} the server's."
    return [Finding("clock", "warning", f"{said} A worker's timers and expiries here would be off by that much.")]


async def limits(mesh: Mesh, vitals: Info | None, has_streams: bool) -> list[Finding]:
    account = await _ask(mesh, "INFO")
    stores = [
        ("The account", tier["storage"], tier["limits"]["max_storage"])
        for tier in (account.get("tiers") or {"": account}).values()
    ]
    stores += [("The server", vitals["storage"], vitals["max_storage"])] if vitals else []
    found = []
    for whose, used, limit in stores:
        if limit > 0:
            said = f"{whose} uses {used / 2**20:,.1f} of {limit / 2**20:,.1f} MiB."
            full = used >= NEARLY_FULL * limit
            found.append(Finding("limits", "warning" if full else "ok", said + " At 90%, it refuses new work." * full))
    if not vitals:
        said = f"{account['storage'] / 2**20:,.1f} MiB are in use. A client cannot see the server's `max_file_store`."
        found.append(Finding("limits", "unknown", f"{said} Give its monitor URL."))
    if has_streams and await _refuses_new_work(mesh):
        found.append(
            Finding("limits", "problem", "The store refuses new tasks: its room is kept for those that it has.")
        )
    small = mesh.bus.max_payload < 60_000
    said = f"A message holds {mesh.bus.max_payload:,} bytes." + " A card with many tools may not fit." * small
    return [*found, Finding("limits", "warning" if small else "ok", said)]


async def _refuses_new_work(mesh: Mesh) -> bool:
    with suppress(BusError):  # another check tells of a mesh that cannot be used
        await mesh.bus.ensure(mesh.subjects.streams)
        return await mesh.room.left_after(0) < 0
    return False


async def permissions(mesh: Mesh) -> list[Finding]:
    """Tries each right with a write whose fence cannot hold, so the server refuses it either way."""
    subjects, agents = mesh.subjects, list(await mesh.registry.cards()) or ["doctor"]

    async def may(stream: str, subject: str) -> bool:
        try:
            with suppress(ConflictError, StoreFullError):
                await mesh.bus.append(stream, subject, b"", _NO_SUCH_SEQUENCE)
        except PermissionDeniedError as error:
            return subject not in str(error)  # else it was the read that follows a refused fence
        return True

    rights = {
        "submit to": [may(subjects.tasks_stream, subjects.queue(each, "submit", None, "doctor")) for each in agents],
        "approve for": [
            may(subjects.tasks_stream, subjects.queue(each, "decisions", "", "doctor", SIGNALS)) for each in agents
        ],
        "write the journals of": [may(subjects.journal_stream, subjects.journal("doctor", each)) for each in agents],
    }
    said = []
    for right, tries in rights.items():
        allowed = [name for name, fine in zip(agents, await asyncio.gather(*tries), strict=True) if fine]
        said.append(f"{right} {'every agent' if allowed == agents else ', '.join(allowed) or 'no agent'}")
    found = [Finding("permissions", "ok", f"This user may {'; '.join(said)}.")]
    if not all(each.endswith("every agent") for each in said):
        with suppress(PermissionDeniedError):
            await mesh.bus.request(f"{_api(mesh)}.DIRECT.GET.{subjects.journal_stream}", b'{"seq":1}', 2)
            danger = "It may also use $JS.API.DIRECT.GET, by which it can get round its other limits. Take that away."
            found.append(Finding("permissions", "problem", danger))
    return found
