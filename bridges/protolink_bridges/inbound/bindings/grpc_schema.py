"""The protobuf messages of A2A 1.0 that the bridge reads and writes.

They live in a pool of their own, so that a program can import the official SDK's beside them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, empty_pb2, message_factory, struct_pb2, timestamp_pb2

from protolink_bridges.a2a.types import State

PACKAGE = "lf.a2a.v1"

# Fields are numbered by their place, and `-` skips a number. A field is a string unless it names a type.
# `*` is repeated, `?` is set even when it has its default value, and `{}` is a map from strings.
MESSAGES = {
    "Part": "text? raw:bytes? url? data:Value metadata:Struct filename media_type",
    "Message": "message_id context_id task_id role:Role parts:Part* metadata:Struct extensions* reference_task_ids*",
    "Artifact": "artifact_id name description parts:Part* metadata:Struct",
    "TaskStatus": "state:TaskState message:Message timestamp:Timestamp",
    "Task": "id context_id status:TaskStatus artifacts:Artifact* history:Message*",
    "TaskStatusUpdateEvent": "task_id context_id status:TaskStatus",
    "TaskArtifactUpdateEvent": "task_id context_id artifact:Artifact append:bool last_chunk:bool",
    "AuthenticationInfo": "scheme credentials",
    "TaskPushNotificationConfig": "tenant id task_id url token authentication:AuthenticationInfo",
    "SendMessageConfiguration": "accepted_output_modes* task_push_notification_config:TaskPushNotificationConfig "
    "history_length:int32? return_immediately:bool",
    "SendMessageRequest": "tenant message:Message configuration:SendMessageConfiguration metadata:Struct",
    "SendMessageResponse": "task:Task message:Message",
    "StreamResponse": "task:Task message:Message status_update:TaskStatusUpdateEvent "
    "artifact_update:TaskArtifactUpdateEvent",
    "GetTaskRequest": "tenant id history_length:int32?",
    "ListTasksRequest": "tenant context_id status:TaskState page_size:int32? page_token history_length:int32? "
    "status_timestamp_after:Timestamp include_artifacts:bool?",
    "ListTasksResponse": "tasks:Task* next_page_token page_size:int32 total_size:int32",
    "CancelTaskRequest": "tenant id",
    "SubscribeToTaskRequest": "tenant id",
    "GetTaskPushNotificationConfigRequest": "tenant task_id id",
    "DeleteTaskPushNotificationConfigRequest": "tenant task_id id",
    "ListTaskPushNotificationConfigsRequest": "task_id page_size:int32 page_token tenant",
    "ListTaskPushNotificationConfigsResponse": "configs:TaskPushNotificationConfig* next_page_token",
    "GetExtendedAgentCardRequest": "tenant",
    "AgentCard": "name description supported_interfaces:AgentInterface* - version - capabilities:AgentCapabilities "
    "security_schemes:SecurityScheme{} security_requirements:SecurityRequirement* default_input_modes* "
    "default_output_modes* skills:AgentSkill*",
    "AgentInterface": "url protocol_binding tenant protocol_version",
    "AgentCapabilities": "streaming:bool? push_notifications:bool? extensions:AgentExtension* "
    "extended_agent_card:bool?",
    "AgentExtension": "uri description required:bool params:Struct",
    "AgentSkill": "id name description tags* examples*",
    "SecurityScheme": "api_key_security_scheme:APIKeySecurityScheme http_auth_security_scheme:HTTPAuthSecurityScheme",
    "APIKeySecurityScheme": "description location name",
    "HTTPAuthSecurityScheme": "description scheme bearer_format",
    "SecurityRequirement": "schemes:StringList{}",
    "StringList": "list*",
}
ENUMS: dict[str, list[str]] = {"TaskState": list(State), "Role": ["ROLE_UNSPECIFIED", "ROLE_USER", "ROLE_AGENT"]}
SIGNATURES = {
    "SendMessage": ("SendMessageRequest", "SendMessageResponse"),
    "SendStreamingMessage": ("SendMessageRequest", "StreamResponse"),
    "GetTask": ("GetTaskRequest", "Task"),
    "ListTasks": ("ListTasksRequest", "ListTasksResponse"),
    "CancelTask": ("CancelTaskRequest", "Task"),
    "SubscribeToTask": ("SubscribeToTaskRequest", "StreamResponse"),
    "CreateTaskPushNotificationConfig": ("TaskPushNotificationConfig", "TaskPushNotificationConfig"),
    "GetTaskPushNotificationConfig": ("GetTaskPushNotificationConfigRequest", "TaskPushNotificationConfig"),
    "ListTaskPushNotificationConfigs": (
        "ListTaskPushNotificationConfigsRequest",
        "ListTaskPushNotificationConfigsResponse",
    ),
    "DeleteTaskPushNotificationConfig": ("DeleteTaskPushNotificationConfigRequest", "Empty"),
    "GetExtendedAgentCard": ("GetExtendedAgentCardRequest", "AgentCard"),
}

_Field = descriptor_pb2.FieldDescriptorProto


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(_full_name(name)))


def _full_name(name: str) -> str:
    return f"{'google.protobuf' if name in ('Struct', 'Value', 'Timestamp', 'Empty') else PACKAGE}.{name}"


def _add_fields(message: descriptor_pb2.DescriptorProto, fields: str) -> None:
    for number, text in enumerate(fields.split(), 1):
        if text == "-":
            continue
        name, _, kind = text.rstrip("*?{}").partition(":")
        if text.endswith("{}"):
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
            _add_fields(entry, f"key value:{kind}")
            kind = f"{message.name}.{entry.name}"
        label = _Field.LABEL_REPEATED if text.endswith(("*", "{}")) else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label)
        if kind[:1].isupper():
            field.type = _Field.TYPE_ENUM if kind in ENUMS else _Field.TYPE_MESSAGE
            field.type_name = f".{_full_name(kind)}"
        else:
            field.type = getattr(_Field, f"TYPE_{kind.upper() or 'STRING'}")
        if text.endswith("?"):
            field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{name}")


def _build() -> Any:
    pool = descriptor_pool.DescriptorPool()
    file = descriptor_pb2.FileDescriptorProto(name="a2a.proto", package=PACKAGE, syntax="proto3")
    for known in empty_pb2, struct_pb2, timestamp_pb2:
        pool.AddSerializedFile(known.DESCRIPTOR.serialized_pb)
        file.dependency.append(known.DESCRIPTOR.name)
    for name, values in ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": value, "number": number} for number, value in enumerate(values)])
    for name, fields in MESSAGES.items():
        _add_fields(file.message_type.add(name=name), fields)
    pool.Add(file)
    return pool


_pool = _build()
