import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

# NNUNET_EXT_TEST_DEVICE=cpu rehearses these tests on a machine without a GPU.
DEVICE = torch.device(os.environ.get("NNUNET_EXT_TEST_DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
REGIONS = {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,)}
SETTINGS = {
    "width": 0.5 if ON_GPU else 0.25,
    "size": "S",
    "epochs": 3,
    "steps_per_epoch": 100 if ON_GPU else 30,
    "validation_steps": 2,
    "learning_rate": 3e-3,
}


def start_command(name, *arguments):
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_command(name, *arguments):
    """Return the output of a command that must succeed."""
    process = start_command(name, *arguments)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def compute_dice(actual, expected, labels):
    first, second = np.isin(actual, labels), np.isin(expected, labels)
    total = first.sum() + second.sum()
    return 2 * (first & second).sum() / total if total else 1.0
