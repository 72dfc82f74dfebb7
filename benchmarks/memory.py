"""The GPU memory that each trainer holds once its steps are captured, with no cases cached."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from nnunetv2.run.run_training import get_trainer_from_args
from table import Row, print_table
from training import GPU_PATCH, preprocess_phantoms

from nnunet_ext.trainers import configure

STEP_COUNT = 10
VARIANTS: list[tuple[str, str, dict[str, Any]]] = [
    ("U-Net", "Fast", {}),
    ("Multi-encoder", "MultiEncoderSE", {}),
    ("SegFormer3D", "SegFormer3D", {}),
    *(
        (name + suffix, trainer, settings | {"checkpointing": not suffix})
        for name, trainer, settings in (
            *((f"MedNeXt-{size}", "MedNeXt", {"size": size}) for size in "SML"),
            ("SwinUNETR", "SwinUNETR", {}),
        )
        for suffix in ("", " with `--no-checkpointing`")
    ),
]


def measure_reserved_gib(name: str, settings: dict[str, Any]) -> float:
    configure(1, "measured", patch_size=GPU_PATCH, batch_size=2, settings=settings | {"case_memory": 0})
    trainer = get_trainer_from_args("1", "measured", "all", f"nnUNetTrainer{name}")
    trainer.disable_checkpointing = True
    trainer.on_train_start()
    for _ in range(STEP_COUNT):
        trainer.train_step(next(trainer.dataloader_train))
    reserved_gib = torch.cuda.memory_reserved() / 2**30
    trainer.on_train_end()
    return reserved_gib


def measure() -> Iterator[Row]:
    # The uncompiled loss takes more memory, so the figures hold for both.
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112
    torch.backends.cudnn.benchmark = True  # as nnUNetv2_train sets it
    for label, name, settings in VARIANTS:
        gc.collect()
        with contextlib.redirect_stdout(sys.stderr):
            reserved_gib = measure_reserved_gib(name, settings)
        yield Row(f"{label}, training on 2 patches of {GPU_PATCH[0]}³", reserved_gib, unit="GiB")


if __name__ == "__main__" and torch.cuda.is_available():
    with tempfile.TemporaryDirectory() as directory:
        preprocess_phantoms(Path(directory))
        print_table(measure())
