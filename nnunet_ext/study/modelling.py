"""The steps that train and use networks."""

import time
from pathlib import Path
from typing import Any

import torch

from nnunet_ext import inference
from nnunet_ext.errors import Problem
from nnunet_ext.folds import SPLITS
from nnunet_ext.nnunet.model_directory import ModelDirectory
from nnunet_ext.postprocessing.subtypes import Preset
from nnunet_ext.storage import read_json, write_json
from nnunet_ext.study import layout
from nnunet_ext.study.reporting import Cost
from nnunet_ext.tasks import Task
from nnunet_ext.trainers import configure


def train(
    folder: Path,
    dataset: str,
    network: str,
    fold: int,
    trainer: str,
    device: str,
    patch_size: list[int] | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> None:
    """What `nnUNetv2_train --c` does, but in the process that holds the step's lock and gets its signals."""
    from nnunetv2.run.run_training import run_training

    directory = ModelDirectory(folder / layout.model(dataset, trainer, network))
    run, checkpoint_path = directory.get_fold_directory(fold), directory.get_checkpoint_path(fold)
    if checkpoint_path.is_file() and (directory.get_validation_directory(fold) / "summary.json").is_file():
        return
    sizes: dict[str, Any] = {"patch_size": patch_size, "batch_size": batch_size}
    # The ledger has seen to it that any weights in the model's folder were trained with these settings.
    configure(dataset, network, **sizes, settings=settings, workdir=folder, guard_runs=False)
    write_json(run.with_name(SPLITS), read_json(folder / layout.raw(dataset) / SPLITS))
    if device == "cuda":
        torch.set_num_threads(1)
    is_trained = checkpoint_path.is_file()
    run_training(
        dataset,
        network,
        fold,
        trainer,
        continue_training=not is_trained and any(run.glob("checkpoint_*.pth")),
        only_run_validation=is_trained,
        device=torch.device(device),
    )


def export(folder: Path, model: str, folds: int, vote: bool, output: str) -> None:
    inference.export_pipeline([folder / model], folder / output, folds=list(range(folds)), vote=vote)


def fit(folder: Path, models: list[str], preset: Preset, task: dict[str, Any], output: str) -> list[Problem]:
    folders = [folder / model for model in models]
    return inference.fit(folders, folder / output, preset=preset, task=Task(**task), workdir=folder).problems


def predict(
    folder: Path,
    source: str,
    cohort: str,
    method: str,
    mirrors: int,
    device: str,
    shard: list[int] | None = None,
) -> list[Problem]:
    result = inference.predict(
        folder / source,
        folder / layout.predictions(cohort, method),
        [folder / layout.pipeline(method)],
        mirrors=mirrors,
        device=device,
        shard=(shard[0], shard[1]) if shard else None,
    )
    return [] if shard else result.problems  # the gathering step tries those cases again


def measure(folder: Path, network: str, images: str, mirrors: int, device: str) -> None:
    """The networks' share of predicting the first case with one fold, once warmed up."""
    pipeline = folder / layout.pipeline(network)
    predictor = inference.Predictor(pipeline, folds=[0], mirrors=mirrors, device=device)
    scan = predictor.read(predictor.find_cases(folder / images)[0])
    predictor.estimate(scan)
    if on_gpu := device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    predictor.estimate(scan)  # its result is on the CPU, so the GPU has finished
    cost = Cost(
        seconds=time.perf_counter() - start,
        device=torch.cuda.get_device_name() if on_gpu else "a CPU",
        peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else None,
        parameters=sum(map(torch.numel, predictor.pipeline.models[0].build_network().parameters())),
    )
    write_json(folder / layout.cost(network), cost)
