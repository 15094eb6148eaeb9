"""Blueprints: the files that the Studio edits."""

from .catalog import catalog
from .footprint import Use, footprint
from .model import Blueprint
from .problems import BlueprintError, Problem
from .validate import load_blueprint, read_document, starter_blueprint, validate_blueprint
from .warnings import find_warnings
from .wiring import Wiring

__all__ = [
    "Blueprint",
    "BlueprintError",
    "Problem",
    "Use",
    "Wiring",
    "catalog",
    "find_warnings",
    "footprint",
    "load_blueprint",
    "read_document",
    "starter_blueprint",
    "validate_blueprint",
]
