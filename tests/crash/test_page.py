import re
from pathlib import Path

HERE = Path(__file__).parent


def test_the_page_of_promises_names_only_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (HERE.parents[1] / "docs/promises.md").read_text()))
    defined = {
        name for file in HERE.parent.glob("*/test_*.py") for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    assert named and named - defined == set()
