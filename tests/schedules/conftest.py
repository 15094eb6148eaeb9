from datetime import UTC, datetime

import pytest

from protolink_bus.data import ids
from protolink_bus.testing import MeshTester


@pytest.fixture
def set_clock(monkeypatch):
    """Jumps to a time in UTC, as if nothing had been up meanwhile."""

    def set_clock(time):
        monkeypatch.setattr(ids, "skipped", datetime.fromisoformat(time).replace(tzinfo=UTC) - datetime.now(UTC))

    return set_clock


@pytest.fixture
async def mesh(settings, set_clock):
    """It is half past midnight on Wednesday 1 January 2031."""
    set_clock("2031-01-01 00:30")
    async with MeshTester(settings["url"]) as mesh:
        yield mesh
