"""An ensemble that stays loaded, and takes files or arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from numpy.typing import ArrayLike

from nnunet_ext.cases import Case, CaseFile
from nnunet_ext.cases.discovery import has_unexplained_number
from nnunet_ext.cases.loading import CheckedCase, check_images, load_case
from nnunet_ext.cohorts import Sources, find_cases
from nnunet_ext.devices import choose_device, is_out_of_memory
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.inference.combination import combined
from nnunet_ext.inference.members import Member
from nnunet_ext.inference.models import Folds
from nnunet_ext.inference.pipeline import Pipeline
from nnunet_ext.inference.plausibility import has_thick_slices, outlines_differ, require_like_training_data
from nnunet_ext.inference.prediction import Estimate, Prediction, volumes_ml
from nnunet_ext.inference.preparation import Prepared, preparation_key, prepare
from nnunet_ext.inference.tiling import DEFAULT_MIRRORS, MIRROR_COUNTS
from nnunet_ext.morphology import Box, bounding_box, enclosing
from nnunet_ext.names import sequence_name
from nnunet_ext.networks.fast import reduced_dtype
from nnunet_ext.postprocessing import apply_rules
from nnunet_ext.postprocessing.rules import LARGE_MM3
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import TaskLike
from nnunet_ext.volumes import Volume, volume_from_array

Precision = Literal["auto", "float32"]


@dataclass(frozen=True)
class Scan:
    """A case that is ready for the networks."""

    case: CheckedCase
    box: Box
    prepared: dict[str, Prepared]


class Predictor:
    """`models` are nnU-Net model folders, or one pipeline folder.

    `expected_cases` tells how long the job will be, and so whether compiling the networks pays.
    """

    def __init__(
        self,
        models: Sources,
        *,
        folds: Folds = None,
        weights: Sequence[float] | None = None,
        vote: bool = False,
        mirrors: int = DEFAULT_MIRRORS,
        device: str = "auto",
        precision: Precision = "auto",
        task: TaskLike | None = None,
        resample: bool = False,
        allow_skull: bool = False,
        expected_cases: int = 1,
    ) -> None:
        if mirrors not in MIRROR_COUNTS:
            raise UsageError.at("--mirrors", f"is {mirrors}", f"Choose one of {listing(MIRROR_COUNTS)}")
        if precision not in ("auto", "float32"):
            raise UsageError.at("--precision", f"is {precision}", "Choose auto or float32")
        self.device = choose_device(device)
        self.dtype = reduced_dtype(self.device) if precision == "auto" else torch.float32
        self.mirrors, self.resample, self.expected_cases = mirrors, resample, expected_cases
        self.allow_skull = allow_skull
        self.pipeline = Pipeline.of(models, folds=folds, weights=weights, vote=vote, task=task)
        self.task = self.pipeline.task
        self._needs = self.task.model_copy(update={"sequences": self.pipeline.sequences})
        self._own_channels, self.channels = self.pipeline.channels()
        self._keys = list(map(preparation_key, self.pipeline.models))
        self._members: list[Member] = []

    def predict_files(self, files: PathLike | Mapping[str, PathLike]) -> Prediction:
        """Predict one case: a folder that holds just it, or each sequence's file by its name."""
        if isinstance(files, Mapping):
            named = (CaseFile(Path(f), "case", "image", (sequence_name(n),)) for n, f in files.items())
            cases = [Case("case", tuple(named))] if files else []
        else:
            cases = self.find_cases(files)
        if len(cases) != 1:
            raise InputError.at(str(files), f"holds {len(cases)} cases", "Give one, or call predict for many")
        return self.predict_case(cases[0])

    def predict_case(self, case: Case) -> Prediction:
        """Predict one of those that `find_cases` gave."""
        return self._predict(self.read(case))

    def predict_arrays(self, images: Mapping[str, ArrayLike], affine: ArrayLike) -> Prediction:
        """Predict from each sequence's voxels by its name. `affine` maps their indices to RAS mm."""
        named = {sequence_name(name): image for name, image in images.items()}
        if len(named) < len(images) or not set(self._needs.sequences) <= named.keys():
            remedy = f"Give {listing(self._needs.sequences)}, once each"
            raise InputError.at("images", f"are {listing(images) or 'none'}", remedy)
        volumes = {name: volume_from_array(named[name], affine, name) for name in self._needs.sequences}
        return self._predict(self._ready(check_images(volumes, resample=self.resample)))

    def _predict(self, scan: Scan) -> Prediction:
        return self.finish(scan, self.estimate(scan))

    # The steps of a prediction, which `predict` overlaps.

    def find_cases(self, source: Sources) -> list[Case]:
        """Channel numbers, as in `CASE_0000`, follow the models' order if they all have the same."""
        orders = {tuple(model.dataset.sequences) for model in self.pipeline.models}
        cases = find_cases(source, self._needs)
        for file in (file for case in cases for file in case.files if len(orders) > 1):
            if has_unexplained_number(file.path):
                cause = "is one of files with channel numbers, and the models differ in their channels' order"
                raise InputError.at(
                    file.path, cause, "Name them after their sequences, or add their dataset.json"
                )
        images = ((case, tuple(file for file in case.files if file.kind == "image")) for case in cases)
        return [replace(case, files=files) for case, files in images if files]

    def load(self) -> None:
        """Load the networks now, and not when the first case needs them."""
        try:
            self._members = self._members or [
                Member(model, channels, self.device, self.dtype, self.mirrors)
                for model, channels in zip(self.pipeline.models, self._own_channels, strict=True)
            ]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            remedy = "Free some, choose fewer --folds, or pass --device cpu"
            raise InputError.at(str(self.device), "has too little memory for the weights", remedy) from None

    def read(self, case: Case) -> Scan:
        return self._ready(load_case(case, self._needs, resample=self.resample))

    def _ready(self, case: CheckedCase) -> Scan:
        box = enclosing(bounding_box(image.data) for image in case.images.values())
        for model in [] if self.allow_skull else self.pipeline.models:
            require_like_training_data(case.images, box, model)
        unlike = dict(zip(self._keys, self.pipeline.models, strict=True))
        return Scan(case, box, {key: prepare(case.images, box, model) for key, model in unlike.items()})

    def estimate(self, scan: Scan, advance: Callable[[float], None] = lambda _: None) -> Estimate:
        """Run the networks. `advance` is told each further share of the case that is done."""
        self.load()
        try:
            return self._estimate(scan, advance)
        except Exception as error:
            if self.device.type == "cpu" or not is_out_of_memory(error):
                raise
        # The tiles fitted on the device, but the whole scan's probabilities did not.
        for member in self._members:
            member.tiler.home = torch.device("cpu")
        return self._estimate(scan, advance)

    def _estimate(self, scan: Scan, advance: Callable[[float], None]) -> Estimate:
        opinions = itertools.chain.from_iterable(
            member.opinions(
                scan.prepared[key],
                share,
                vote=self.pipeline.vote,
                cases=self.expected_cases,
                advance=lambda done: advance(done / len(self._members)),
            )
            for member, key, share in zip(self._members, self._keys, self.pipeline.shares, strict=True)
        )
        with torch.inference_mode():
            probabilities = combined(opinions, self.channels, vote=self.pipeline.vote).cpu()
        return Estimate(probabilities, self.channels, scan.case.stored_grid, scan.box)

    def finish(self, scan: Scan, estimate: Estimate) -> Prediction:
        images = {name: Volume(image.data, estimate.grid) for name, image in scan.case.images.items()}
        mask = estimate.mask()
        if rules := self.pipeline.rules:
            cleaned = apply_rules(mask, rules, images)
            prediction = Prediction.of(cleaned.mask, estimate, self.task, cleaned.subtype)
            before, after = volumes_ml(mask, self.task), prediction.volumes_ml
            erased = [r for r in self.task.ranked_regions if not after[r] and 1000 * before[r] >= LARGE_MM3]
            prediction.flags.extend(f"rules removed {region}" for region in erased)
        else:
            prediction = Prediction.of(mask, estimate, self.task)
        if any(has_thick_slices(estimate.grid, model) for model in self.pipeline.models):
            prediction.flags.append("thick slices")
        if any(outlines_differ(images, model) for model in self.pipeline.models):
            prediction.flags.append("outlines differ")
        return prediction
