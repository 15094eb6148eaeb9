"""The web server of the dashboard and the Studio."""

from ..generate import Generated
from .app import create_app, listen
from .process import ProjectProcess
from .studio_api import Generator

__all__ = ["Generated", "Generator", "ProjectProcess", "create_app", "listen"]
