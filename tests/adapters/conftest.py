from pathlib import Path

import pytest

from tests.adapters.model import Model
from tests.crash.conftest import settings, workers  # noqa: F401
from tests.processes import preload

FRAMEWORKS = sorted(each.stem for each in Path(__file__).with_name("frameworks").glob("*.py"))
"""Each module there has `build(url, tools, needs_approval)`, which makes an agent as its framework's users do."""

preload(*(f"tests.adapters.frameworks.{name}" for name in FRAMEWORKS))


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
async def model():
    async with Model() as model:
        yield model
