"""The final validation: nnU-Net's files by our engine, and the out-of-fold probabilities for `fit`."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from torch import Tensor, distributed

from nnunet_ext.batch import for_each_case
from nnunet_ext.dataset_json import PROBABILITY_FOLDER, DatasetJson
from nnunet_ext.errors import exiting_plainly
from nnunet_ext.inference.frames import Frame
from nnunet_ext.inference.meaning import activation_of, probabilities_of
from nnunet_ext.inference.preparation import uncropped, unresampled
from nnunet_ext.inference.probabilities import write_probabilities
from nnunet_ext.inference.tiling import Tiler
from nnunet_ext.io.atomic import write_atomically
from nnunet_ext.settings import Settings
from nnunet_ext.volumes import read_grid

MAX_PROBABILITY_BYTES = 3_000_000


def validate(trainer: nnUNetTrainer, settings: Settings, save_probabilities: bool) -> None:
    """`save_probabilities` adds nnU-Net's own `.npz` files."""
    folder = Path(trainer.output_folder, "validation")
    with exiting_plainly():
        folder.mkdir(exist_ok=True)
        # The summary marks a finished validation, so an earlier one must not outlive its masks.
        (folder / "summary.json").unlink(missing_ok=True)
        trainer.set_deep_supervision_enabled(False)
        cases = _predict(trainer, settings, folder, save_probabilities)
        trainer.set_deep_supervision_enabled(True)
        if trainer.is_ddp:
            distributed.barrier()
        if trainer.local_rank == 0:
            _summarise(trainer, folder, cases)


def _predict(trainer: nnUNetTrainer, settings: Settings, folder: Path, save_probabilities: bool) -> list[str]:
    """Predict this rank's share of the validation cases, and return all of them."""
    plans, configuration, device = trainer.plans_manager, trainer.configuration_manager, trainer.device
    ending = trainer.dataset_json["file_ending"]
    activation = activation_of(DatasetJson.model_validate(trainer.dataset_json), settings)
    mirror_axes = trainer.inference_allowed_mirroring_axes or ()
    tiler = Tiler(folder.parent, configuration.patch_size, mirror_axes, settings, device)
    network = trainer.bare_network.eval()

    def run(tiles: Tensor) -> Tensor:
        with torch.autocast(device.type, trainer.dtype, trainer.dtype != torch.float32):
            logits: Tensor = network(tiles)
        return logits

    def export(case: str, logits: Tensor, properties: dict[str, Any]) -> None:
        logits = unresampled(logits, properties, plans, configuration)
        described = (properties, configuration, plans, trainer.dataset_json)
        export_prediction_from_logits(logits, *described, str(folder / case), save_probabilities, threads)
        if ending.startswith(".nii"):
            grid = read_grid(folder / f"{case}{ending}")
            values = uncropped(probabilities_of(logits, activation), properties, plans)
            values = Frame.of_reader(grid, plans.plans["image_reader_writer"]).left(values)
            path = folder / PROBABILITY_FOLDER / f"{case}.nii.gz"
            write_probabilities(path, values, grid, max_bytes=MAX_PROBABILITY_BYTES)

    dataset, threads = trainer.get_tr_and_val_datasets()[1], torch.get_num_threads()
    ranks = distributed.get_world_size() if trainer.is_ddp else 1
    exporting: Future[None] | None = None
    with ThreadPoolExecutor(1) as pool:
        for case in dataset.identifiers[trainer.local_rank :: ranks]:
            trainer.print_to_log_file(f"predicting {case}")
            image, _, _, properties = dataset.load_case(case)
            logits = tiler.logits(torch.tensor(image[:]), [lambda: run]).cpu()
            if exporting:
                exporting.result()
            exporting = pool.submit(export, case, logits, properties)
        if exporting:
            exporting.result()
    return list(dataset.identifiers)


def _summarise(trainer: nnUNetTrainer, folder: Path, cases: list[str]) -> None:
    """nnU-Net's `summary.json`, without the processes that its own function starts."""
    labels, ending = trainer.label_manager, trainer.dataset_json["file_ending"]
    classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    references = Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")

    def score(name: str) -> dict[str, Any]:
        reader = trainer.plans_manager.image_reader_writer_class()
        return dict(
            compute_metrics(str(references / name), str(folder / name), reader, classes, labels.ignore_label)
        )

    per_case = list(for_each_case(score, {case: case + ending for case in cases}, "Scoring")[0].values())
    metrics = list(per_case[0]["metrics"][classes[0]])
    means = {c: {m: _mean([case["metrics"][c][m] for case in per_case]) for m in metrics} for c in classes}
    foreground = {m: float(np.mean([means[c][m] for c in classes])) for m in metrics}
    for case in per_case:
        recursive_fix_for_json_export(case)
    recursive_fix_for_json_export(means)
    with write_atomically(folder / "summary.json") as scratch:
        save_summary_json(
            {"metric_per_case": per_case, "mean": means, "foreground_mean": foreground}, str(scratch)
        )
    for label, mean in means.items():
        trainer.logger.log_summary(f"final_val/class_{label}_dice", mean["Dice"])
    trainer.logger.log_summary("final_val/foreground_dice", foreground["Dice"])
    trainer.print_to_log_file("Mean Validation Dice: ", foreground["Dice"])


def _mean(values: list[float]) -> float:
    """A class that both masks lack scores NaN, and is left out."""
    return float(np.ma.masked_invalid(values).mean()) if np.isfinite(values).any() else np.nan
