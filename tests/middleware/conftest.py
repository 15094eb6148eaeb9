import pytest

from protolink_bus.testing import MeshTester


@pytest.fixture
async def mesh():
    async with MeshTester(linger=0) as mesh:
        yield mesh
