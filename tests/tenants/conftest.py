import pytest

from protolink_bus.testing import MeshTester


@pytest.fixture
async def mesh(settings):
    async with MeshTester(settings["url"]) as mesh:
        yield mesh
