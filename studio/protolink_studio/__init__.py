"""The dashboard and the visual Studio."""

from .api import StudioRuntimeManager, generate_studio_code
from .blueprint import catalog as studio_catalog
from .blueprint import load_blueprint as load_studio_blueprint
from .blueprint import starter_blueprint as default_studio_blueprint
from .blueprint import validate_blueprint as validate_studio_blueprint

__all__ = [
    "StudioRuntimeManager",
    "default_studio_blueprint",
    "generate_studio_code",
    "load_studio_blueprint",
    "studio_catalog",
    "validate_studio_blueprint",
]
