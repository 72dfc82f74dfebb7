"""A data set's folder in `nnUNet_raw`, which is made in one step, and only ever added to."""

import logging
from collections.abc import Collection
from pathlib import Path

from nnunet_ext.dataset_conversion.manifest import MANIFEST, CaseEntry, Manifest
from nnunet_ext.dataset_conversion.regions import region_form
from nnunet_ext.dataset_conversion.sources import SourceCase
from nnunet_ext.dataset_conversion.split_record import SplitRecord
from nnunet_ext.dataset_json import IGNORE_LABEL, describe_task
from nnunet_ext.errors import InputError, UsageError, listing
from nnunet_ext.folds import SPLITS, cases_by_patient, nnunet_splits, patient_folds, warn_of_few_folds
from nnunet_ext.io.atomic import replace_directory, replace_files
from nnunet_ext.io.hashing import hash_file
from nnunet_ext.io.output_directory import require_replaceable
from nnunet_ext.labels import add_ignore_label
from nnunet_ext.storage import write_json
from nnunet_ext.tasks import Task, patient_of
from nnunet_ext.workspace import Workspace

log = logging.getLogger(__name__)

_TAKEN = "For a new data set, choose another --dataset-id or delete that folder"


class RawDataset:
    def __init__(self, workspace: Workspace, dataset_id: int, task: Task, *, regions: bool) -> None:
        if not 1 <= dataset_id <= 999:
            raise UsageError.at("--dataset-id", f"{dataset_id} is out of range", "Choose 1 to 999")
        name = workspace.dataset_name(dataset_id) or f"Dataset{dataset_id:03d}_{task.name}"
        self.task, self.folder = task, workspace.raw / name
        self._derived = [workspace.preprocessed / name, workspace.results / name]
        self.earlier = Manifest(task=task.reference, regions=regions)
        """What an earlier run left."""
        if self.folder.exists():
            found = Manifest.read(self.folder / MANIFEST) if (self.folder / MANIFEST).is_file() else None
            if not found or (found.task, found.regions) != (task.reference, regions):
                raise InputError.at(
                    self.folder, "already has this ID, with another task or label form", _TAKEN
                )
            self.earlier = found
        elif leftovers := [path for path in self._derived if path.exists()]:
            raise InputError.at(leftovers[0], "already has this ID", _TAKEN)
        self._split = SplitRecord.find(self.folder)
        test_cases = self.earlier.cases.keys() & (self._split.test_cases if self._split else [])
        self._test_patients = {self.earlier.cases[case].patient for case in test_cases}

    def entry_for(self, source: SourceCase) -> CaseEntry:
        """A patient whom `split` has held out stays so, with any new labelled scans."""
        entry = CaseEntry.of(source, self.task.sequences)
        return entry.as_held_out() if entry.mask and entry.patient in self._test_patients else entry

    def require_keeping(self, cases: Collection[str]) -> None:
        if others := sorted(self.earlier.cases.keys() - set(cases)):
            cause = f"already has this ID, and would lose {listing(others, 3)}"
            raise InputError.at(self.folder, cause, f"To add to it, give its earlier sources too. {_TAKEN}")

    def has(self, case: str, entry: CaseEntry) -> bool:
        # An unchanged mask that was converted without the ignore label cannot contain it.
        tissues = {number: name for number, name in entry.labels.items() if name != IGNORE_LABEL}
        equivalents = (entry, entry.model_copy(update={"labels": tissues}))
        return self.earlier.cases.get(case) in equivalents and all(
            (self.folder / p).exists() for p in entry.outputs(case)
        )

    def publish(self, staging: Path, manifest: Manifest) -> None:
        """Take in the cases that were written under `staging` and flushed to disk."""
        earlier = self.earlier
        self.require_keeping(manifest.cases)
        same_folds = bool(earlier.cases) and manifest.training_patients == earlier.training_patients
        derived = [path for path in self._derived if path.exists()]
        # Other cases mean other folds, and a model would then be validated on cases that it has seen.
        if derived and not (same_folds and manifest.training_cases == earlier.training_cases):
            remedy = "Choose another --dataset-id, or delete what was made"
            raise InputError.at(listing(derived), "made from other training cases than these", remedy)
        staged_hashes = {
            path.name.removesuffix(".nii.gz"): hash_file(path) for path in staging.glob("labelsT?/*")
        }
        mask_hashes = dict(sorted((earlier.mask_hashes | staged_hashes).items()))
        write_json(staging / MANIFEST, manifest.model_copy(update={"mask_hashes": mask_hashes}))
        # Otherwise the user's own edits to these files are kept.
        if not same_folds or manifest.has_ignore_label != earlier.has_ignore_label:
            self._describe(staging, manifest)
        if self.folder.exists():
            self._move_in(staging, manifest)
        else:
            replace_directory(self.folder, staging, is_synced=True)

    def _describe(self, staging: Path, manifest: Manifest) -> None:
        patients = manifest.training_patients
        unapparent = [
            group
            for group in cases_by_patient(patients)
            if len({patient_of(case, self.task) for case in group}) > 1
        ]
        description = describe_task(self.task, "convert", unapparent) | (
            region_form(self.task) if manifest.regions else {}
        )
        if manifest.has_ignore_label:
            description["labels"][IGNORE_LABEL] = add_ignore_label(self.task).labels[IGNORE_LABEL]
        # Real cohorts mix LPS and RAS, and nnU-Net's default reader would take both as they are stored.
        description |= {
            "numTraining": len(patients),
            "overwrite_image_reader_writer": "NibabelIOWithReorient",
        }
        write_json(staging / "dataset.json", description)
        folds = patient_folds(patients)
        if len(folds) > 1:
            write_json(staging / SPLITS, nnunet_splits(folds))
        warn_of_few_folds(len(folds))
        if self._split:
            log.warning("The training cases have changed. Run `nnunet-ext split` again for folds by subtype.")

    def _move_in(self, staging: Path, manifest: Manifest) -> None:
        for case, entry in manifest.cases.items():
            if (staging / entry.outputs(case)[0]).exists():
                self._require_replaceable(staging, case, entry)
        paths = (path for path in sorted(staging.rglob("*.*")) if path.name != MANIFEST)
        replace_files({self.folder / path.relative_to(staging): path for path in paths})
        for case, entry in self.earlier.cases.items():
            for outdated in set(entry.outputs(case)) - set(manifest.cases[case].outputs(case)):
                (self.folder / outdated).unlink(missing_ok=True)
        # The manifest moves last, so that a run which is cut short here is completed by the next one.
        replace_files({self.folder / MANIFEST: staging / MANIFEST})

    def _require_replaceable(self, staging: Path, case: str, entry: CaseEntry) -> None:
        """Protect files that the user added, corrected masks, and another source's case with this ID."""
        previous = self.earlier.cases.get(case)
        previous_paths = previous.outputs(case) if previous else []
        # A file that equals its replacement was moved in by an interrupted run.
        expected_hashes = {
            path: [hash_file(staging / path)] for path in entry.outputs(case) if (self.folder / path).exists()
        }
        for path in previous_paths:
            if path.parent.name.startswith("labels") and case in self.earlier.mask_hashes:
                expected_hashes.setdefault(path, []).append(self.earlier.mask_hashes[case])
            else:
                expected_hashes.pop(path, None)
        require_replaceable(
            {self.folder / path: hashes for path, hashes in expected_hashes.items()}, InputError
        )
        if previous and previous.image_paths.isdisjoint(entry.image_paths):
            images = zip(previous_paths, entry.outputs(case)[: len(entry.images)], strict=False)
            existing = [
                (self.folder / old, staging / new) for old, new in images if (self.folder / old).exists()
            ]
            if existing and all(hash_file(old) != hash_file(new) for old, new in existing):
                cause = (
                    f"has {case} from {min(previous.image_paths)}, with other content, which would be lost"
                )
                raise InputError.at(self.folder, cause, f"Give the new case another ID. {_TAKEN}")
