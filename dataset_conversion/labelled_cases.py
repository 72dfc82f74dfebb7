"""The labelled cases of a data set in `nnUNet_raw`, whoever wrote it, and how they change sides."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from nnunet_ext.cases import Case, CaseFile
from nnunet_ext.cases.loading import load_case
from nnunet_ext.cases.task_detection import detect_task
from nnunet_ext.dataset_conversion.manifest import MANIFEST, Manifest
from nnunet_ext.dataset_json import read_dataset_json
from nnunet_ext.errors import InputError, listing
from nnunet_ext.folds import SPLITS, merged_patients, nnunet_splits
from nnunet_ext.io.hashing import get_file_signature, hash_content
from nnunet_ext.nnunet.model_directory import parse_fold
from nnunet_ext.storage import read_json, write_json
from nnunet_ext.tasks import Task, patient_of
from nnunet_ext.volumes import Volume, read_volume
from nnunet_ext.workspace import Workspace

# What follows a case's ID in the files that nnU-Net's preprocessing makes, in its newer and older formats.
_PREPROCESSED_ENDINGS = (".b2nd", "_seg.b2nd", ".npz", ".npy", "_seg.npy", ".pkl")


class LabelledCases:
    def __init__(self, workspace: Workspace, dataset: int | str, task: Task | None) -> None:
        name = workspace.dataset_name(dataset)
        if name is None or not (workspace.raw / name).is_dir():
            present = listing(sorted(path.name for path in workspace.raw.glob("Dataset*")))
            cause = f"has no data set {dataset}" + (f", only {present}" if present else "")
            remedy = "Give its number or whole name, check --workdir, or run `nnunet-ext convert` first"
            raise InputError.at(workspace.raw, cause, remedy)
        self.folder, self._preprocessed, self._results = (root / name for root in workspace.folders)
        path = self.folder / "dataset.json"
        self._description, content = read_dataset_json(path), read_json(path)
        self._ending = content.get("file_ending")
        if self._ending not in (".nii.gz", ".nii") or "dataset" in content or not self._description.sequences:
            cause = "does not describe NIfTI files in nnU-Net v2's imagesTr and labelsTr"
            raise InputError.at(path, cause, "Write such a data set with `nnunet-ext convert`")

        self._training, self.held_out = self._listed("labelsTr"), self._listed("labelsTs")
        self.cases = sorted(self._training | self.held_out)
        if not self._training:
            raise InputError.at(self.folder, "has no masks in labelsTr", "Convert labelled cases into it")
        if twice := self._training & self.held_out:
            cause = f"has {listing(sorted(twice), 3)} in both labelsTr and labelsTs"
            raise InputError.at(self.folder, cause, "Keep each case on one side")
        self._manifest = Manifest.read(self.folder / MANIFEST) if (self.folder / MANIFEST).is_file() else None
        task = detect_task(self.folder, override=task, dataset_json_paths=[path], case_ids=self.cases)
        self.task = task.model_copy(update={"sequences": tuple(self._description.sequences)})

    def read(self, case: str) -> tuple[dict[str, Volume], Volume]:
        """The images by sequence, and the mask of the whole tumour."""
        *image_paths, mask_path = map(self._where, self._places(case))
        named_paths = zip(image_paths, self.task.sequences, strict=True)
        files = tuple(CaseFile(path, case, "image", (sequence,)) for path, sequence in named_paths)
        images, labels = (
            load_case(Case(case, files), self.task, normalize=False).images,
            read_volume(mask_path),
        )
        tumour = labels.data != 0
        if ignored := self._description.ignore_label:
            tumour &= labels.data != ignored
        return images, Volume(tumour, labels.grid)

    def patients(self, repeats: Mapping[str, str]) -> dict[str, str]:
        """By case. `repeats` pairs the cases that are one scan."""
        recorded = self._manifest.patients if self._manifest else {}
        patients = {case: recorded.get(case) or patient_of(case, self.task) for case in self.cases}
        origin = self._description.nnunet_ext
        groups = (
            ([case for case in group if case in patients] for group in origin.same_patient) if origin else ()
        )
        stated = dict(pair for group in groups for pair in pairwise(group))
        return merged_patients(merged_patients(patients, stated), repeats)

    def digest(self, *options: object) -> str:
        """Changes with the options, task, patients and files, but not when a case changes sides."""
        paths = (self._where(places) for case in self.cases for places in self._places(case))
        files = [(path.name, *get_file_signature(path)) for path in paths if path.exists()]
        content = (options, self.task.sequences, self.task.radiomics_spacing, self.patients({}), files)
        return hash_content(content)

    def require_no_runs(self) -> None:
        if runs := sorted(run for run in self._results.glob("*/*") if parse_fold(run) and any(run.glob("*"))):
            cause = "trained on the present folds, and under others would be validated on cases it has seen"
            remedy = "Move those runs away, or convert under another --dataset-id and split that"
            raise InputError.at(listing(runs, 3), cause, remedy)

    def require_changeable(self, folds: Sequence[list[str]], test_cases: Collection[str]) -> None:
        in_use = self._where((self._preprocessed / SPLITS, self.folder / SPLITS))
        if not in_use.is_file() or read_json(in_use) != nnunet_splits(folds):
            self.require_no_runs()
        for source, destination in self._moves(test_cases):
            if destination.exists():
                raise InputError.at(destination, f"is in the way of {source}", "Rename or remove it")
            if source.parent.is_symlink():
                cause = "is a link, so moving test cases out would change the folder that it points to"
                raise InputError.at(source.parent, cause, "Make it a folder of its own, with copies or links")

    def rearrange(self, folds: Sequence[list[str]], test_cases: Collection[str]) -> None:
        """Each step skips what is already done, so a second run completes an interrupted one."""
        folders = [self.folder, *([self._preprocessed] if self._preprocessed.is_dir() else [])]
        for folder in folders:
            _update_json(folder / SPLITS, nnunet_splits(folds))
        # The fold `all` trains on whatever has been preprocessed.
        for made in filter(Path.is_dir, self._preprocessed.glob("*")):
            endings = [self._ending] if made.name == "gt_segmentations" else _PREPROCESSED_ENDINGS
            for name in (f"{case}{ending}" for case in test_cases for ending in endings):
                (made / name).unlink(missing_ok=True)
        for source, destination in self._moves(test_cases):
            destination.parent.mkdir(exist_ok=True)
            source.rename(destination)
        for path in (folder / "dataset.json" for folder in folders):
            if path.is_file():
                _update_json(path, read_json(path) | {"numTraining": sum(map(len, folds))})
        if self._manifest and (manifest := self._manifest.holding_out(test_cases)) != self._manifest:
            write_json(self.folder / MANIFEST, manifest)

    @property
    def is_planned(self) -> bool:
        return (self._preprocessed / "dataset_fingerprint.json").is_file()

    def _listed(self, labels: str) -> set[str]:
        names = (path.name for path in (self.folder / labels).glob(f"*{self._ending}"))
        return {name.removesuffix(self._ending) for name in names if not name.startswith(".")}

    def _places(self, case: str) -> list[tuple[Path, Path]]:
        """For each channel and then the mask, its path as a training case and as a test case."""
        names = [("images", f"{case}_{channel:04d}") for channel in range(len(self.task.sequences))]
        return [
            (self.folder / f"{kind}Tr/{name}{self._ending}", self.folder / f"{kind}Ts/{name}{self._ending}")
            for kind, name in [*names, ("labels", case)]
        ]

    def _moves(self, test_cases: Collection[str]) -> list[tuple[Path, Path]]:
        return [places for case in test_cases for places in self._places(case) if places[0].exists()]

    @staticmethod
    def _where(places: tuple[Path, Path]) -> Path:
        first, second = places
        return second if second.exists() and not first.exists() else first


def _update_json(path: Path, content: object) -> None:
    if not path.is_file() or read_json(path) != content:
        write_json(path, content)
