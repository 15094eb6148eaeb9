"""How long `protolink-bus --help` takes, beside `import protolink`.

usage: python -m benchmarks.startup [--rounds N]

Each is a new process, timed by the clock. The figures are the medians of alternating rounds.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import harness


def seconds(command):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    commands = (
        [Path(sys.executable).with_name("protolink-bus"), "--help"],
        [harness.PEERS_PYTHON, "-c", "import protolink"],
    )
    rounds = [[seconds(command) for command in commands] for _ in range(parser.parse_args().rounds)]
    ours, peer = map(median, zip(*rounds, strict=True))
    print(f"protolink-bus --help {ours * 1000:.0f} ms, import protolink {peer * 1000:.0f} ms, ratio {ours / peer:.2f}")


if __name__ == "__main__":
    main()
