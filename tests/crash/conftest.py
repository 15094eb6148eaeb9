import pytest

from tests.processes import Workers


@pytest.fixture
def settings(nats):
    """Processes share only NATS."""
    return nats


@pytest.fixture
def workers(settings, tmp_path):
    with Workers(tmp_path / "workers", lease=1, **settings) as workers:
        yield workers
