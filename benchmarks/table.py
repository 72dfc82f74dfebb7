"""What the benchmarks share: the rows of their table, and timing a command."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# CONTRIBUTING.md tells what this folder holds.
DATA = Path(os.environ.get("NNUNET_EXT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))

_MEASURING = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Row(NamedTuple):
    what: str
    ours: float
    peer: float | None = None
    """Measured in the same run. Lower is better for both."""
    unit: str = "s"
    least_ratio: float | None = None
    most: float | None = None
    least: float | None = None
    """The target is a ratio to the peer, or a limit on our own figure."""

    def cells(self) -> list[str]:
        ratio = self.peer / self.ours if self.peer else None
        target, is_met = "", True
        if self.least_ratio and ratio:
            target, is_met = f"{self.least_ratio:g}x", ratio >= self.least_ratio
        elif self.most:
            target, is_met = f"at most {self._shown(self.most)}", self.ours <= self.most
        elif self.least:
            target, is_met = f"at least {self._shown(self.least)}", self.ours >= self.least
        peer = [self._shown(self.peer), f"{ratio:.1f}x"] if self.peer else ["", ""]
        return [self.what, self._shown(self.ours), *peer, target + ("" if is_met else ", **missed**")]

    def _shown(self, figure: float) -> str:
        return f"{float(f'{figure:.3g}'):g} {self.unit}" if self.unit else f"{round(figure, 4):g}"


def print_table(rows: Iterable[Row]) -> None:
    print("| What | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row.cells())} |", flush=True)


def cost_of(program: str, *arguments: object) -> tuple[float, float]:
    """The seconds, start-up included, and the peak MB of a command of this Python's environment."""
    # A child inherits its parent's peak, so a fresh and small parent takes the measure.
    command = [
        sys.executable,
        "-c",
        _MEASURING,
        Path(sys.executable).with_name(program),
        *map(str, arguments),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    seconds, kilobytes = map(float, result.stdout.split()[-2:])
    return seconds, kilobytes / 1024


def seconds_of(program: str, *arguments: object) -> float:
    return cost_of(program, *arguments)[0]
