"""Training beside stock nnU-Net's, loading included.

training.py                  on a GPU, with made-up cases of full size; without one, on the test data
training.py CASES [--dice]   on a CPU; --dice also trains a narrow U-Net both ways for 2,500 steps
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from table import DATA, Row, print_table

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.networks.fast import reduced_dtype
from nnunet_ext.nnunet.checkpoints import read_checkpoint
from nnunet_ext.storage import read_json, write_json
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task
from nnunet_ext.trainers import configure, environment

# Cropped to the head, these are as large as BraTS cases.
PHANTOMS, PHANTOM_SHAPE, GPU_PATCH = 6, (186, 226, 186), (128, 128, 128)
CPU_PATCH, CPU_FEATURES, DICE_EPOCHS = (32, 32, 32), [16, 32, 64, 128], 10
# An epoch is 250 steps and a fifth as many of validation. Fewer are timed, once the loaders' queues have
# run down, and scaled up. What ends an epoch, such as saving, is counted once.
EPOCH_STEPS, TIMED_STEPS, UNTIMED_STEPS = 250, 60, 20

_trainer: Any = None


def _start(name: str, configuration: str, stock: bool, device: torch.device, compiled: bool) -> None:
    """Make this process's trainer as nnUNetv2_train would, and get its compiling done."""
    global _trainer
    sys.stdout = sys.stderr
    multiprocessing.set_start_method("fork", force=True)
    os.environ["nnUNet_compile"] = str(compiled)  # noqa: SIM112
    torch.set_num_threads(1 if device.type == "cuda" else multiprocessing.cpu_count())
    torch.backends.cudnn.benchmark = True
    _trainer = get_trainer_from_args("1", configuration, "all", f"nnUNetTrainer{name}", device=device)
    if stock:
        _trainer = _under_stock_trainer(_trainer)
    _trainer.on_train_start()
    if device.type == "cuda":
        _run_epoch(5)
    else:
        _step_seconds(1)


def _under_stock_trainer(ours: Any) -> nnUNetTrainer:
    """The plain form of the same network, with nnU-Net's own loading, steps and loop."""

    class Stock(nnUNetTrainer):
        build_network_architecture = staticmethod(ours.build_network_architecture)

        def _get_deep_supervision_scales(self) -> Any:
            return ours._get_deep_supervision_scales()

        def set_deep_supervision_enabled(self, enabled: bool) -> None:
            """It was built as it trains."""

    plans = ours.plans_manager.plans | {"continue_training": False}
    Stock.__name__ += type(ours).__name__  # for a folder of its own
    stock = Stock(plans, ours.configuration_name, ours.fold, ours.dataset_json, ours.device)
    stock.enable_deep_supervision = ours.enable_deep_supervision
    return stock


def _run_epoch(steps: int) -> None:
    trainer = _trainer
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = steps, steps // 5
    if hasattr(trainer, "run_epoch"):
        trainer.run_epoch()
        return
    trainer.on_epoch_start()
    trainer.on_train_epoch_start()
    trainer.on_train_epoch_end([trainer.train_step(next(trainer.dataloader_train)) for _ in range(steps)])
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        batches = (next(trainer.dataloader_val) for _ in range(steps // 5))
        trainer.on_validation_epoch_end(list(map(trainer.validation_step, batches)))
    trainer.on_epoch_end()


def _epoch_seconds() -> float:
    _run_epoch(5)
    # Stock's workers fill their queues while an epoch ends, which would count for too much in a short one.
    for _ in range(UNTIMED_STEPS):
        next(_trainer.dataloader_train)
    _run_epoch(TIMED_STEPS)
    start, end = (_trainer.logger.get_value(f"epoch_{edge}_timestamps", step=-1) for edge in ("start", "end"))
    return float((end - start) * EPOCH_STEPS / TIMED_STEPS + time.time() - end)


def _streaming_epoch_seconds() -> float:
    _trainer.dataloader_train.store.clear()
    return _epoch_seconds()


def _step_milliseconds(steps: int = 15) -> float:
    """Without loading."""
    batch = next(_trainer.dataloader_train)
    _trainer.network.train()
    float(_trainer.train_step(batch)["loss"])  # reading it waits for the device
    start = time.perf_counter()
    float([_trainer.train_step(batch) for _ in range(steps)][-1]["loss"])
    return 1000 * (time.perf_counter() - start) / steps


def _step_seconds(steps: int = 5) -> float:
    """With loading, on a CPU."""
    start = time.perf_counter()
    for _ in range(steps):
        _trainer.train_step(next(_trainer.dataloader_train))
    return (time.perf_counter() - start) / steps


def _run_and_release_memory[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    """All trainers share the GPU."""
    result = work(*arguments)
    torch.cuda.empty_cache()
    return result


def _finish() -> None:
    _trainer.disable_checkpointing = True
    _trainer.on_train_end()


@contextlib.contextmanager
def _trainers(device: torch.device, *kinds: tuple[str, str, bool], compiled: bool = False) -> Iterator[Any]:
    """Each has a process, so that they start and compile side by side. They are then timed one at a time."""
    with contextlib.ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawning)) for _ in kinds]
        starts = [
            pool.submit(_run_and_release_memory, _start, *kind, device, compiled)
            for pool, kind in zip(pools, kinds, strict=True)
        ]
        for pool in pools:
            stack.callback(pool.submit, _finish)
        for start in starts:
            start.result()
        yield [lambda work, pool=pool: pool.submit(_run_and_release_memory, work).result() for pool in pools]


def _run_stock(name: str, *arguments: object, until: str | None = None) -> None:
    """`until` is a message at which the command has done all that is wanted of it."""
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=unbuffered) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            if until and until in line:
                process.terminate()
                return
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def _preprocess(cases: Path, work: Path) -> None:
    os.environ.update(environment(work))
    convert(cases, 1, workdir=work)
    workers = min(multiprocessing.cpu_count(), PHANTOMS)
    _run_stock("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-npfp", workers, "-np", workers)


def preprocess_phantoms(work: Path) -> None:
    """Write data set 1, with synthetic cases of BraTS's size."""

    def write(number: int) -> None:
        case = f"BraTS-GLI-{90000 + number}-000"
        write_phantom(work / "cases", case, get_task("brats2023-gli"), number, PHANTOM_SHAPE)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(PHANTOMS)))
    _preprocess(work / "cases", work)


def _on_gpu(work: Path, device: torch.device) -> Iterator[Row]:
    preprocess_phantoms(work)
    configure(1, "two", patch_size=GPU_PATCH, batch_size=2)
    # MONAI's MedNeXt has no activation checkpointing, and one patch a batch lets all trainers share the GPU.
    configure(1, "one", patch_size=GPU_PATCH, batch_size=1, settings={"checkpointing": False})
    others = "MultiEncoderSE", "SegFormer3D", "SwinUNETR"
    pairs = ("Fast", "two"), ("MedNeXt", "one"), *((name, "two") for name in others)
    kinds = [(*pair, stock) for pair in pairs for stock in (False, True)]
    with _trainers(device, *kinds, compiled=True) as trainers:
        (unet, stock_unet), mednext_pair, *other_pairs = itertools.batched(trainers, 2)
        peer = stock_unet(_epoch_seconds)
        yield Row("U-Net epoch", unet(_epoch_seconds), peer, least_ratio=6)
        yield Row("U-Net epoch, streaming every case", unet(_streaming_epoch_seconds), peer, least_ratio=4)
        steps = (trainer(_step_milliseconds) for trainer in mednext_pair)
        yield Row("MedNeXt-M step on one patch", *steps, "ms", least_ratio=2.5)
        labels = "MedNeXt-M epoch, one patch a batch", *(f"{name} epoch" for name in others)
        for label, pair in zip(labels, (mednext_pair, *other_pairs), strict=True):
            yield Row(label, *(trainer(_epoch_seconds) for trainer in pair), least_ratio=2)


def _cpu_rows(what: str, configuration: str, seconds: Callable[[], float]) -> Iterator[Row]:
    device, in_float32 = torch.device("cpu"), f"{configuration}-exact"
    configure(1, in_float32, base=configuration, settings={"precision": "float32"})
    kinds = [("Fast", configuration, False), ("Fast", in_float32, False), ("", configuration, False)]
    with _trainers(device, *kinds) as (reduced, exact, stock):
        peer = stock(seconds)
        if reduced_dtype(device) != torch.float32:
            yield Row(f"{what}, bfloat16", reduced(seconds), peer, least_ratio=2)
        yield Row(f"{what}, float32", exact(seconds), peer, least_ratio=1.3)


def _on_cpu(work: Path, cases: Path, dice: bool) -> Iterator[Row]:
    _preprocess(cases, work)
    # With few cores, workers only get in the way of the network's threads.
    os.environ.update(nnUNet_n_proc_DA="0", nnUNet_def_n_proc="1")
    yield from _cpu_rows("The planned U-Net's step, with loading", "3d_fullres", _step_seconds)
    path = configure(
        1, "narrow", patch_size=CPU_PATCH, batch_size=2, settings={"epochs": DICE_EPOCHS}
    ).plans_file
    # Stock nnU-Net does not follow our width, so the narrow network goes into the plans themselves.
    plans = read_json(path)
    architecture = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    stages = len(CPU_FEATURES)
    for key in ("kernel_sizes", "strides", "n_conv_per_stage"):
        del architecture[key][stages:]
    del architecture["n_conv_per_stage_decoder"][stages - 1 :]
    architecture |= {"n_stages": stages, "features_per_stage": CPU_FEATURES}
    write_json(path, plans)
    yield from _cpu_rows("A narrow U-Net's epoch on 32³ patches", "narrow", _epoch_seconds)
    if dice:
        (seconds, score), (peer, peer_score) = (
            _train(work, name) for name in ("Fast", f"_{DICE_EPOCHS}epochs")
        )
        yield Row(f"{DICE_EPOCHS} epochs of it through nnUNetv2_train", seconds, peer, least_ratio=2)
        what = f"Difference in validation Dice after them (ours {score:.3f}, stock {peer_score:.3f})"
        yield Row(what, abs(peer_score - score), unit="", most=0.02)


def _train(work: Path, name: str) -> tuple[float, float]:
    """The seconds that all the epochs took, and the mean Dice on the fold's validation cases."""
    command = ("nnUNetv2_train", 1, "narrow", 0, "-device", "cpu", "-tr")
    _run_stock(*command, f"nnUNetTrainer{name}", until="Training done")
    (trained,) = work.glob(f"nnUNet_results/*/nnUNetTrainer{name}__*/fold_0/checkpoint_final.pth")
    # Both models are scored by our validation, so that they differ only in how they were trained.
    (fold,) = work.glob("nnUNet_results/*/nnUNetTrainerFast__*/fold_0")
    log = read_checkpoint(trained.replace(fold / trained.name))["logging"]
    _run_stock(*command, "nnUNetTrainerFast", "--val")
    seconds = log["epoch_end_timestamps"][-1] - log["epoch_start_timestamps"][0]
    return seconds, read_json(fold / "validation" / "summary.json")["foreground_mean"]["Dice"]


def measure(cases: Path | None = None, dice: bool = False) -> Iterator[Row]:
    if cases is None and not torch.cuda.is_available():
        cases, dice = DATA / "cohort_2mm", True
    with tempfile.TemporaryDirectory() as work:
        yield from _on_cpu(Path(work), cases, dice) if cases else _on_gpu(Path(work), torch.device("cuda"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="?", type=Path)
    parser.add_argument("--dice", action="store_true")
    print_table(measure(**vars(parser.parse_args())))
