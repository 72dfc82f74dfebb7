"""Print one table of all benchmarks, or of those that are named, as in `all.py passes prediction`."""

import subprocess
import sys
from pathlib import Path

from table import print_table

NAMES = (
    "passes",
    "compiling",
    "prediction",
    "agreement",
    "ensembles",
    "training",
    "memory",
    "tensor_memory",
    "radiomic_features",
    "rules",
    "scoring",
    "discovery",
    "file_commands",
    "studies",
)

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(NAMES):
        sys.exit(f"Choose among {', '.join(NAMES)}.")
    print_table([])
    failed = []
    for name in sys.argv[1:] or NAMES:
        print(f"| **{name}** | | | | |", flush=True)
        # Each gets a process of its own, since they set threads and variables.
        script = Path(__file__).with_name(f"{name}.py")
        with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if line.startswith("| ") and not line.startswith("| What"):
                    print(line, end="", flush=True)
        failed += [name] if process.returncode else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
