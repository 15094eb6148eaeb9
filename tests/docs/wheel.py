"""A new environment with the built wheel and what that declares, and nothing of the checkout. It needs no network."""

import subprocess
import sys
import venv
from contextlib import suppress
from importlib.metadata import Distribution, distribution
from pathlib import Path

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def install_wheel(folder, extra):
    """Gives the environment's `bin`."""
    venv.create(folder, symlinks=True)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (packages,), scripts = folder.glob("lib/*/site-packages"), folder / "bin"
    scheme = {"purelib": str(packages), "scripts": str(scripts)}
    with WheelFile.open(*folder.glob("*.whl")) as wheel:
        install(wheel, SchemeDictionaryDestination(scheme, str(scripts / "python"), "posix"), {})
    _lend_requirements(Distribution.at(*packages.glob("*.dist-info")), {extra}, packages, set())
    return scripts


def _lend_requirements(package, extras, packages, seen):
    for needed in map(Requirement, package.requires or ()):
        wanted = not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in {"", *extras})
        if wanted and (key := (needed.name, *sorted(needed.extras))) not in seen:
            seen.add(key)
            found = distribution(needed.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                with suppress(FileExistsError):
                    (packages / top).symlink_to(found.locate_file(top))
            _lend_requirements(found, needed.extras, packages, seen)
