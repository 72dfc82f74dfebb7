"""Combine folders of predictions that were made earlier."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from nnunet_ext.batch import for_each_case
from nnunet_ext.cohorts import Sources, as_list
from nnunet_ext.errors import InputError
from nnunet_ext.inference.combination import Opinion, combined, common_channels, normalised
from nnunet_ext.inference.meaning import task_of_models
from nnunet_ext.inference.prediction import Estimate, Prediction
from nnunet_ext.inference.probabilities import SavedPredictions, as_fractions, description_of
from nnunet_ext.inference.results import Predictions, ResultDirectory
from nnunet_ext.io.hashing import hash_file_sample
from nnunet_ext.io.mask_directory import CaseInputs
from nnunet_ext.masks import MaskFile, find_predictions
from nnunet_ext.morphology import bounding_box, in_all_channels
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import TaskLike, get_task
from nnunet_ext.volumes import Grid, list_volume_files, read_grid


def ensemble(
    folders: Sources,
    output: PathLike,
    *,
    weights: Sequence[float] | None = None,
    vote: bool = False,
    task: TaskLike | None = None,
    probabilities: bool = False,
) -> Predictions:
    """Write `output/CASE.nii.gz` and `volumes.csv` from saved probabilities. A vote needs only the masks."""
    given = list(map(Path, as_list(folders)))
    weighted = [(f, share) for f, share in zip(given, normalised(weights, len(given)), strict=True) if share]
    shares = [share for _, share in weighted]
    task = (
        get_task(task) if task else task_of_models([description_of(folder) for folder, _ in weighted], None)
    )
    members = [SavedPredictions(folder, task) for folder, _ in weighted]
    masks = [find_predictions(member.folder, task) for member in members]
    channels = common_channels([(member.folder, member.channels) for member in members])
    cases = sorted(set().union(*masks))
    for folder in given:
        if folder.resolve() == Path(output).resolve():
            raise InputError.at(
                folder, "is an input folder", "Choose another, so that the originals are kept"
            )
    method = [shares, vote, [member.channels for member in members]]
    results = ResultDirectory(
        Path(output), task, method, channels, with_probabilities=probabilities, with_overlays=False
    )

    def read_inputs(case: str) -> CaseInputs:
        paths = {m: held[case].paths[0] for m, held in zip(members, masks, strict=True) if case in held}
        saved = filter(None, (member.file(path) for member, path in paths.items()))
        files = [file for path in paths.values() for file in list_volume_files(path)]
        return CaseInputs.from_files(paths.values(), list(map(hash_file_sample, [*files, *saved])))

    def opinions(files: list[MaskFile], grid: Grid) -> Iterator[Opinion]:
        for member, file, share in zip(members, files, shares, strict=True):
            labels = torch.from_numpy(file.read(task).on(grid).data.copy("K")) if vote else None
            if labels is not None and not member.file(file.paths[0]):
                yield Opinion(channels.encode(labels), channels, share)
            else:
                yield Opinion(as_fractions(member.read(file.paths[0], grid)), member.channels, share, labels)

    def combine(case: str) -> None:
        for member, held in zip(members, masks, strict=True):
            if case not in held:
                raise InputError.at(
                    member.folder, "has no mask for this case", "Predict it with every member"
                )
        files = [held[case] for held in masks]
        grid = read_grid(files[0].paths[0])
        mean = combined(opinions(files, grid), channels, vote=vote)
        box = bounding_box(channels.tumour(mean).numpy())
        estimate = Estimate(mean[in_all_channels(box)], channels, grid, box)
        prediction = Prediction.of(estimate.mask(), estimate, task)
        results.write_prediction(case, status.pending[case], prediction, None)

    with results.lock():
        results.require_only(cases)
        status = results.get_cache_status(read_inputs, {case: case for case in cases})
        results.prepare(status)
        _, problems = for_each_case(combine, {case: case for case in status.pending}, "Combining")
        result = results.collect_results(status, problems)
        results.write_volumes(result)
    return result
