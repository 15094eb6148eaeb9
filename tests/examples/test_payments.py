import re
from pathlib import Path

from tests.cli.shell import Shell

WALKTHROUGH = Path(__file__).parents[2] / "examples/payments/walkthrough.py"


def test_each_refund_is_paid_once(tmp_path):
    said = Shell(tmp_path, [WALKTHROUGH])().stdout
    assert "".join(re.findall(r"refunds paid: (\d+)", said)) == "00012222"
    assert "Approved, the task is completed: {'receipt': 1}" in said
    assert "Settled, the task is completed: {'receipt': 2}" in said
