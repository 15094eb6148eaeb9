import os
import shutil
from pathlib import Path

OURS = Path(__file__).parents[2] / ".tools" / "chromium" / "chromium"


def launch(playwright):
    """The browser that CHROMIUM_BIN names, else the one that `make test` sets up, else the one on PATH."""
    path = os.environ.get("CHROMIUM_BIN") or (OURS if OURS.exists() else shutil.which("chromium"))
    assert path, "No Chromium: run `make test`, or set CHROMIUM_BIN."
    return playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
