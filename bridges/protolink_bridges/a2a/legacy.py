"""A2A 0.3's JSON-RPC dialect. `upgrade_*` gives the JSON of 1.0, and `downgrade_*` that of 0.3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.types import State

Json = dict[str, Any]

METHODS = {
    "message/send": "SendMessage",
    "message/stream": "SendStreamingMessage",
    "tasks/get": "GetTask",
    "tasks/cancel": "CancelTask",
    "tasks/resubscribe": "SubscribeToTask",
    "tasks/pushNotificationConfig/set": "CreateTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/get": "GetTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/list": "ListTaskPushNotificationConfigs",
    "tasks/pushNotificationConfig/delete": "DeleteTaskPushNotificationConfig",
    "agent/getAuthenticatedExtendedCard": "GetExtendedAgentCard",
}
_KINDS = {"task": "task", "message": "message", "statusUpdate": "status-update", "artifactUpdate": "artifact-update"}
_KEYS = {kind: key for key, kind in _KINDS.items()}
_WRAPPED = "data_part_compat"
"""The official SDK's mark on data that is no object, which 0.3 can carry only inside one."""


@contextmanager
def _shape_checked() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has the wrong type"
        raise A2AError(Reason.INVALID_PARAMS, f"This is not the shape that A2A 0.3 has: {cause}.") from None


def upgrade_params(method: str, params: Json) -> Json:
    with _shape_checked():
        if method.startswith("Send"):
            old = params.get("configuration") or {}
            push = old.get("pushNotificationConfig")
            configuration = {
                "returnImmediately": old.get("blocking") is False,
                "historyLength": old.get("historyLength") or None,
                "taskPushNotificationConfig": push and _upgrade_push(push),
            }
            return {**params, "message": _upgrade(params["message"]), "configuration": configuration}
        if method == "CreateTaskPushNotificationConfig":
            return {**_upgrade_push(params["pushNotificationConfig"]), "taskId": params["taskId"]}
        if "Push" in method:
            return {"taskId": params["id"], "id": params.get("pushNotificationConfigId") or params["id"]}
        return params


def upgrade_update(result: Any) -> Json:
    with _shape_checked():
        return {_KEYS[result["kind"]]: _upgrade(result)}


def _upgrade_push(config: Json) -> Json:
    if old := config.get("authentication"):
        return {**config, "authentication": {"scheme": old["schemes"][0], "credentials": old.get("credentials")}}
    return config


def _upgrade(old: Json) -> Json:
    """A task, a message, a status, an artifact or an event."""
    new = {key: value for key, value in old.items() if value is not None}
    for key, value in new.items():
        if key == "role":
            new[key] = f"ROLE_{value.upper()}"
        elif key == "state":
            new[key] = State.UNSPECIFIED if value == "unknown" else f"TASK_STATE_{value.upper().replace('-', '_')}"
        elif key in ("status", "message", "artifact"):
            new[key] = _upgrade(value)
        elif key in ("artifacts", "history", "parts"):
            new[key] = [_upgrade_part(each) if key == "parts" else _upgrade(each) for each in value]
    return new


def _upgrade_part(part: Json) -> Json:
    metadata = dict(part.get("metadata") or {})
    if file := part.get("file"):
        about = {"mediaType": file.get("mimeType"), "filename": file.get("name"), "metadata": metadata}
        return {"raw": file.get("bytes"), "url": file.get("uri"), **about}
    return {"data": part["data"]["value"], "metadata": metadata} if metadata.pop(_WRAPPED, None) else part


def downgrade_params(params: Json) -> Json:
    if "message" not in params:
        return params
    blocking = not params.get("configuration", {}).get("returnImmediately")
    return {"message": _downgrade(params["message"], "message"), "configuration": {"blocking": blocking}}


def downgrade_result(method: str, result: Json) -> Any:
    if method in ("GetTask", "CancelTask"):
        return _downgrade(result, "task")
    if method == "ListTaskPushNotificationConfigs":
        return [_downgrade_push(each) for each in result["configs"]]
    if "Push" in method:
        return _downgrade_push(result) if result else None
    if method == "GetExtendedAgentCard":
        return result
    ((key, value),) = result.items()
    old = _downgrade(value, _KINDS[key])
    if key == "statusUpdate":
        state = State(value["status"]["state"])
        old["final"] = state.ended or (state.interrupted and method == "SendStreamingMessage")
    return old


def _downgrade_push(config: Json) -> Json:
    old = {key: value for key, value in config.items() if key != "taskId"}
    if new := config.get("authentication"):
        old["authentication"] = {"schemes": [new["scheme"]], "credentials": new.get("credentials", "")}
    return {"taskId": config["taskId"], "pushNotificationConfig": old}


def _downgrade(new: Json, kind: str | None = None) -> Json:
    old = {**new, "kind": kind} if kind else dict(new)
    for key, value in new.items():
        if key in ("role", "state"):
            old[key] = value.removeprefix("ROLE_").removeprefix("TASK_STATE_").lower().replace("_", "-")
        elif key in ("status", "message", "artifact"):
            old[key] = _downgrade(value, "message" if key == "message" else None)
        elif key in ("artifacts", "history"):
            old[key] = [_downgrade(each, "message" if key == "history" else None) for each in value]
        elif key == "parts":
            old[key] = [_downgrade_part(each) for each in value]
    return old


def _downgrade_part(part: Json) -> Json:
    metadata = part.get("metadata", {})
    if "text" in part:
        kind, content = "text", part["text"]
    elif "data" in part:
        kind, content = "data", part["data"]
        if not isinstance(content, dict):
            content, metadata = {"value": content}, {**metadata, _WRAPPED: True}
    else:
        names = {"raw": "bytes", "url": "uri", "mediaType": "mimeType", "filename": "name"}
        kind, content = "file", {old: part[new] for new, old in names.items() if new in part}
    return {"kind": kind, kind: content, **({"metadata": metadata} if metadata else {})}
