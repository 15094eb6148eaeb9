"""Start an agent or a named flow on a schedule, from messages on a subject or in a stream, or from tasks' events.

A trigger runs in the workers that serve its target. A task's id comes from the time or the message that caused it, so
a redelivery, a crash or a second replica submits the same task again, and that runs once.
"""

from protolink_bus.data.schedules import Schedule
from protolink_bus.triggers.events import on_event
from protolink_bus.triggers.messages import Received, on_stream, on_subject
from protolink_bus.triggers.schedule import on_schedule

__all__ = ["Received", "Schedule", "on_event", "on_schedule", "on_stream", "on_subject"]
