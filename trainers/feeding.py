"""How a trainer gets its loaders, and when its cases move to the device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import Tensor, distributed

from nnunet_ext.batch import worker_count
from nnunet_ext.errors import InputError, listing
from nnunet_ext.trainers.augmentation import Augmentation, FlipsAndIntensity, StockAugmentation
from nnunet_ext.trainers.case_store import CaseStore
from nnunet_ext.trainers.loading import Batch, Loader
from nnunet_ext.trainers.loop import SafeLoop
from nnunet_ext.trainers.sampling import Sampler, batches_per_pass
from nnunet_ext.trainers.steps import WARM_UP_STEPS


def needs_stock_loading(configuration: Mapping[str, Any]) -> bool:
    return len(configuration["patch_size"]) != 3 or bool(configuration.get("previous_stage"))


class Feeding(SafeLoop):
    num_iterations_per_epoch: int
    num_val_iterations_per_epoch: int
    _store: CaseStore | None = None
    _cases_kept = 0

    def get_dataloaders(self) -> tuple[Any, Any]:
        settings, whole_batch = self.settings, self.configuration_manager.batch_size
        training, validation = map(sorted, self.do_split())
        steps = self.num_iterations_per_epoch or batches_per_pass(training, settings, whole_batch)
        checks = self.num_val_iterations_per_epoch or batches_per_pass(validation, settings, whole_batch)
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = steps, checks
        if self.is_cascaded:
            self._require_first_stage(training + validation)
        if needs_stock_loading(self.configuration_manager.configuration):
            self.probabilistic_oversampling = whole_batch == 1  # nnU-Net's share of one patch is none
            stock: tuple[Any, Any] = super().get_dataloaders()
            return stock

        on_gpu = self.device.type == "cuda"
        cases = list(dict.fromkeys(training + validation))
        self._store = store = CaseStore(
            self.dataset_class(self.preprocessed_dataset_folder, cases.copy()),
            cases,
            self.device if on_gpu else torch.device("cpu"),
            torch.float16 if self.dtype == torch.float16 else torch.float32,
        )
        threads = min(get_allowed_n_proc_DA(), worker_count()) if on_gpu else 0
        ranks = distributed.get_world_size() if self.is_ddp else 1
        scales = self._get_deep_supervision_scales()

        def loader(cases: list[str], augmentation: Augmentation, first_batch: int) -> Loader:
            share = self.oversample_foreground_percent
            sampler = Sampler(cases, settings, whole_batch, share, self.local_rank, ranks, first_batch)
            return Loader(store, sampler, augmentation, self.label_manager, scales, threads)

        patch = np.array(self.configuration_manager.patch_size)
        return (
            loader(training, self._augmentation(), self.current_epoch * steps + self.steps_into_epoch),
            loader(validation, Augmentation(patch, patch), 0),
        )

    def _require_first_stage(self, cases: list[str]) -> None:
        folder = Path(self.folder_with_segs_from_previous_stage)
        if missing := sorted(set(cases) - {path.stem for path in folder.glob("*")}):
            remedy = f"Train every fold of {self.configuration_manager.previous_stage_name} with this trainer"
            raise InputError.at(folder, f"lacks the first stage's masks of {listing(missing)}", remedy)

    def _augmentation(self) -> Augmentation:
        patch = np.array(self.configuration_manager.patch_size)
        angles, in_plane, window, _ = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if self.settings.augmentation == "flips and intensity":
            return FlipsAndIntensity(patch, patch)
        return StockAugmentation(
            patch, window, angles, in_plane, self.configuration_manager.use_mask_for_norm
        )

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        result = super().train_step(batch)
        # By now the graphs have their memory, so what is still free is spare.
        if self._store and self._step_count == WARM_UP_STEPS + 1:
            self._cases_kept = self._store.make_room(self.num_input_channels, self.settings.case_memory)
            share = f"{self._cases_kept} of {len(self._store.cases)}"
            self.print_to_log_file(f"{share} cases stay in memory on {self._store.device}.")
        return result

    def _memory_savers(self) -> list[str]:
        return (["--case-memory 0"] if self._cases_kept else []) + super()._memory_savers()
