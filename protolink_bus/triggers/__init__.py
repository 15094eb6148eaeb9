"""Start an agent or a named flow from messages on a subject, from a stream, or from other tasks' events.

A trigger runs in the workers that serve its target. A task's id comes from the stored message that caused it, so a
redelivery, a crash or a second replica submits the same task again, and that runs once.
"""

from protolink_bus.triggers.events import on_event
from protolink_bus.triggers.messages import Received, on_stream, on_subject

__all__ = ["Received", "on_event", "on_stream", "on_subject"]
