"""A registry: where agents find each other."""

from typing import Annotated

from pydantic import Field

from ..fields import Reserved, Seconds, Verbosity, form
from .transport import Reachable


class RegistryConfig(Reachable):
    """Lets agents find each other and delegate."""

    entry_ttl_seconds: Annotated[Seconds | None, form("Entry lifetime", "In seconds.", group="Network")] = None
    verbosity: Annotated[Verbosity, form("Verbosity", group="Network")] = 1
    advanced: Reserved = Field(default={})
