"""The `current_datetime` tool."""

from datetime import datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field

from protolink_bus.errors import ToolError, suggest
from protolink_bus.tools.tool import Tool


def _now(timezone: Annotated[str, Field(max_length=100)] = "UTC") -> dict[str, Any]:
    """Tell the date and time.

    Args:
        timezone: An IANA zone, such as Europe/Oslo.
    """
    try:
        now = datetime.now(ZoneInfo(timezone)).replace(microsecond=0)
    except (KeyError, ValueError, OSError):
        raise ToolError(f"{timezone!r} is not an IANA time zone.{suggest(timezone, available_timezones())}") from None
    return {
        "timezone": timezone,
        "iso8601": now.isoformat(),
        "date": now.date().isoformat(),
        "time": now.time().isoformat(),
        "weekday": now.strftime("%A"),
        "utc_offset": now.isoformat()[-6:],
        "unix_timestamp": int(now.timestamp()),
    }


current_datetime = Tool(_now, name="current_datetime", idempotent=True)
"""A tool that tells the date and time: `current_datetime(timezone="UTC")`."""
