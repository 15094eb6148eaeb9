from tests.llm.conftest import fake, model, no_ambient_settings  # noqa: F401
