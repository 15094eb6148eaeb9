from tests.cli.conftest import empty, shell  # noqa: F401
