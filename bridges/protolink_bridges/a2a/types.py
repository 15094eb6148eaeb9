"""The messages of A2A 1.0."""

import base64
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Id = Annotated[str, Meta(min_length=1, max_length=500)]
OptionalId = Annotated[str, Meta(max_length=500)]
HeaderText = Annotated[str, Meta(max_length=8000, pattern=r"\A[ -~]*\Z")]


class State(StrEnum):
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    REJECTED = "TASK_STATE_REJECTED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"

    @property
    def ended(self) -> bool:
        return self in (State.COMPLETED, State.FAILED, State.CANCELED, State.REJECTED)

    @property
    def interrupted(self) -> bool:
        return self in (State.INPUT_REQUIRED, State.AUTH_REQUIRED)


class _Wire(Struct, rename="camel", omit_defaults=True):
    pass


class Part(_Wire):
    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = UNSET
    media_type: str | None = None
    filename: str | None = None
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        others = (self.text is not None) + (self.raw is not None) + (self.url is not None)
        if others and self.data is None:  # a writer that spells out absent fields
            self.data = UNSET
        if others + (self.data is not UNSET) != 1:
            raise ValueError("A part needs exactly one of text, raw, url and data")
        if self.raw:
            self.raw = self.raw.replace("-", "+").replace("_", "/") + "=" * (-len(self.raw) % 4)
            base64.b64decode(self.raw, validate=True)


class Message(_Wire):
    message_id: Id
    role: Literal["ROLE_USER", "ROLE_AGENT"]
    parts: Annotated[list[Part], Meta(min_length=1)]
    context_id: OptionalId = ""
    task_id: OptionalId = ""
    reference_task_ids: list[str] = []
    metadata: dict[str, Any] = {}


class Artifact(_Wire):
    artifact_id: str
    parts: list[Part] = []
    name: str | None = None
    metadata: dict[str, Any] = {}


class Status(_Wire):
    state: State
    message: Message | None = None
    timestamp: datetime | None = None


class Task(_Wire):
    id: str
    status: Status
    context_id: str = ""
    artifacts: list[Artifact] = []
    history: list[Message] = []


class StatusUpdate(_Wire):
    task_id: str
    context_id: str
    status: Status


class ArtifactUpdate(_Wire):
    task_id: str
    context_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False


class Update(_Wire):
    """The answer to a send, an item of a stream, or the body of a push. It has exactly one field."""

    task: Task | None = None
    message: Message | None = None
    status_update: StatusUpdate | None = None
    artifact_update: ArtifactUpdate | None = None


class Authentication(_Wire):
    scheme: HeaderText
    credentials: HeaderText = ""


class PushConfig(_Wire):
    url: Annotated[str, Meta(max_length=8000)]
    id: OptionalId = ""
    task_id: OptionalId = ""
    token: HeaderText = ""
    authentication: Authentication | None = None


class SendConfiguration(_Wire):
    task_push_notification_config: PushConfig | None = None
    history_length: Count | None = None
    return_immediately: bool = False


class Send(_Wire):
    message: Message
    configuration: SendConfiguration | None = None
    metadata: dict[str, Any] = {}


class TaskQuery(_Wire):
    id: Id
    history_length: Count | None = None


class ListQuery(_Wire):
    context_id: str = ""
    status: State = State.UNSPECIFIED
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    page_size: Annotated[int, Meta(ge=1, le=100)] = 50
    page_token: str = ""
    history_length: Count = 0
    include_artifacts: bool = False


class PushQuery(_Wire):
    task_id: Id
    id: Id


class PushListQuery(_Wire):
    task_id: Id
    page_size: Count = 0
    page_token: str = ""


class Nothing(_Wire):
    pass
