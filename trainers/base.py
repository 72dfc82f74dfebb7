"""What all our trainers share: a recipe and the plans become nnU-Net's loss, optimiser and loaders."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.utilities.file_path_utilities import get_output_folder
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from submitit.helpers import environment_variables
from torch import distributed, nn
from torch.optim import Optimizer

from nnunet_ext.dataset_json import DatasetJson
from nnunet_ext.errors import InputError, exiting_plainly, first_line
from nnunet_ext.networks.fast import accelerate, reduced_dtype
from nnunet_ext.networks.fast.swapping import has_fast_layers, is_known_network
from nnunet_ext.settings import PLANS_KEY, Settings
from nnunet_ext.storage import validated
from nnunet_ext.tasks import get_task
from nnunet_ext.trainers.configuration import sizes_chosen_for, width_applied_to
from nnunet_ext.trainers.feeding import Feeding, needs_stock_loading
from nnunet_ext.trainers.losses import SegmentationLoss
from nnunet_ext.trainers.optimisation import Schedule, build_optimizer
from nnunet_ext.trainers.recipes import Recipe
from nnunet_ext.trainers.saving import has_checkpoint
from nnunet_ext.trainers.transfer import Weights, start_from, without_leak
from nnunet_ext.trainers.validation import validate

_CUDA = torch.device("cuda")


class BaseTrainer(Feeding):
    """A subclass brings `build_network` and its two recipes."""

    default_recipe: ClassVar[Recipe]
    paper_recipe: ClassVar[Recipe]
    deeply_supervised: ClassVar[bool] = False
    takes_2d_and_cascades: ClassVar[bool] = False
    _compiles: bool | None = None

    @classmethod
    def build_network(cls, settings: Settings, inputs: int, outputs: int) -> nn.Module:
        """`outputs` counts the background where there is one."""
        raise NotImplementedError

    @classmethod
    def implied_settings(cls, dataset: DatasetJson) -> Settings:
        """What building the network needs to know from `dataset.json`, which prediction does not pass it."""
        if dataset.has_regions:
            return Settings(activation="sigmoid", background_logit=False)
        return Settings(background_logit=True)

    @classmethod
    def fitted_plan(cls, planned: dict[str, Any], widening: float) -> dict[str, Any]:
        """What must change in a configuration for this network to train on it.

        `widening` is the factor that the channels of the plans' architecture lack.
        """
        return {}

    @staticmethod
    def renamed_weights(weights: Weights) -> Weights:
        """Weights from another implementation of the network, under our names."""
        return weights

    # nnU-Net looks these parameters up by name, so there can be no others.
    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = _CUDA,
    ) -> None:
        with exiting_plainly():
            self.dataset = validated(DatasetJson, dataset_json, "dataset.json", "Correct it, and plan again")
            self.settings = self._complete_plans(plans, configuration, self.dataset)
            directory = get_output_folder(
                plans["dataset_name"], type(self).__name__, plans["plans_name"], configuration, fold
            )
            # Without --c, nnU-Net's logger deletes the W&B directory of an earlier run. This call will be
            # refused or is a --val, which only a later method call reveals, so W&B stays off until then.
            self._is_wandb_deferred = not plans.get("continue_training") and has_checkpoint(directory)
            with environment_variables(**{"nnUNet_wandb_enabled": "0"} if self._is_wandb_deferred else {}):
                super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs = self.settings.epochs
        # A pass's length is 0 until the loaders have counted the cases.
        self.num_iterations_per_epoch = self.settings.steps_per_epoch or 0
        self.num_val_iterations_per_epoch = self.settings.validation_steps or 0
        self.initial_lr, self.weight_decay = self.settings.learning_rate, self.settings.weight_decay
        self.enable_deep_supervision = self.deeply_supervised
        # In any precision, it skips the steps whose gradient is not finite.
        self.grad_scaler = torch.GradScaler(self.device.type)
        batch, patch = self.configuration_manager.batch_size, self.configuration_manager.patch_size
        self.print_to_log_file(
            f"Training by the {self.settings.recipe} recipe, on {batch} patches of {patch} a batch."
        )

    @classmethod
    def _complete_plans(cls, plans: dict[str, Any], name: str, dataset: DatasetJson) -> Settings:
        """Training saves these plans with the model, which then never depends on a release's defaults."""
        planned = PlansManager(plans).get_configuration(name).configuration
        own = Settings.of(planned)
        recipe = cls.paper_recipe if own.recipe == "paper" else cls.default_recipe
        task = dataset.nnunet_ext and get_task(dataset.nnunet_ext.task).name
        epochs = Settings(epochs=recipe.epochs_by_task.get(task or "", recipe.settings.epochs))
        settings = recipe.settings | epochs | own | cls.implied_settings(dataset)
        if needs_stock_loading(planned):
            loads_as_stock = (settings.sampling, settings.augmentation) == ("random", "nnunet")
            has_its_axes = not recipe.patch_size or len(recipe.patch_size) == len(planned["patch_size"])
            if not (cls.takes_2d_and_cascades and loads_as_stock and has_its_axes):
                cause = f"is 2D or a cascade, which {cls.__name__} does not train with these settings"
                raise InputError.at(name, cause, "Use 3d_fullres, or a configuration based on it")

        sizes = {"patch_size": recipe.patch_size and list(recipe.patch_size), "batch_size": recipe.batch_size}
        changes = {key: value for key, value in sizes.items() if value} | sizes_chosen_for(plans, name)
        changes |= cls.fitted_plan(planned | changes, settings.width / width_applied_to(plans, name))
        batch = (planned | changes)["batch_size"]
        is_distributed = distributed.is_available() and distributed.is_initialized()
        if is_distributed and batch < distributed.get_world_size():
            cause = f"has {batch} a batch, too few to share among the GPUs"
            raise InputError.at(name, cause, "Configure a larger --batch-size")
        plans["configurations"][name] |= changes | {PLANS_KEY: settings.model_dump()}
        return settings

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        settings = Settings.of(configuration_manager.configuration)
        network = cls.build_network(settings, num_input_channels, num_output_channels)
        cls._supervise(network, enable_deep_supervision)
        return network

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self._supervise(self.bare_network, enabled)

    @classmethod
    def _supervise(cls, network: Any, deeply: bool) -> None:
        network.deep_supervision = deeply and cls.deeply_supervised

    def on_train_start(self) -> None:
        if self.settings.init_from and self.is_fresh:
            self._start_from(without_leak(Path(self.settings.init_from), Path(self.output_folder)))
        super().on_train_start()
        if not self.settings.mirroring:
            self.inference_allowed_mirroring_axes = None

    def _start_from(self, path: Path) -> None:
        if self.was_initialized:
            cause = "contradicts this configuration's --init-from"
            raise InputError.at("-pretrained_weights", cause, "Leave one out")
        self.initialize()
        by_name = bool(self.settings.encoder_channels)
        report = start_from(path, self.bare_network, self.dataset, self.renamed_weights, any_order=by_name)
        self.print_to_log_file(report)

    def _do_i_compile(self) -> bool:
        # Not a cached property: nnU-Net reads every attribute for its debug file, which would run the trial.
        if self._compiles is None:
            self._compiles = super()._do_i_compile() and self._try_compiling()
        return bool(self._compiles)

    def _try_compiling(self) -> bool:
        try:
            torch.compile(lambda ones: ones.exp() + 1)(torch.ones(8, device=self.device))
        except Exception as error:
            self.print_to_log_file(f"Compiling fails here, so training runs without: {first_line(error)}")
            return False
        torch._dynamo.config.suppress_errors = True  # a layer that cannot be compiled then runs as it is
        return True

    def _build_loss(self) -> nn.Module:
        batch_dice = self.configuration_manager.batch_dice
        loss: nn.Module = SegmentationLoss(
            self.settings, self.label_manager, batch_dice=batch_dice, distributed=self.is_ddp
        )
        if self.enable_deep_supervision:
            weights = [0.5**level for level in range(len(self._get_deep_supervision_scales()))]
            weights[-1] = 1e-6  # nnU-Net's is 0, but DDP refuses a head that gets no gradient
            loss = DeepSupervisionWrapper(loss, [weight / sum(weights) for weight in weights])
        if self._do_i_compile():
            loss.compile()
        return loss

    def configure_optimizers(self) -> tuple[Optimizer, Schedule]:
        # nnU-Net's only call between moving the network to its device and DDP. Compiling waits for a step.
        network, self.dtype = self.bare_network, self._working_dtype()
        accelerate(
            network, self.num_input_channels, self.configuration_manager.patch_size, autocast_dtype=self.dtype
        )
        if has_fast_layers(network):
            self.network = network  # its layers are fused already, so only the loss stays compiled
            self.uses_cuda_graphs = (
                self.device.type == "cuda" and not self.is_ddp and is_known_network(network)
            )
        elif self.device.type != "cuda":
            # Torch's own layers get bfloat16 gradients wrong on a grid that is thinner than their kernel.
            self.dtype = torch.float32
        self.print_to_log_file(f"Computing in {str(self.dtype).removeprefix('torch.')}.")
        optimizer = build_optimizer(self.network, self.settings)
        return optimizer, Schedule(optimizer, self.settings)

    def _working_dtype(self) -> torch.dtype:
        precision, on_gpu = self.settings.precision, self.device.type == "cuda"
        if on_gpu and precision == "bfloat16":
            is_native = torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if is_native else torch.float32
        return torch.float32 if precision == "float32" else reduced_dtype(self.device)

    def _memory_savers(self) -> list[str]:
        is_switched_off = self.default_recipe.settings.checkpointing and not self.settings.checkpointing
        return (["--checkpointing"] if is_switched_off else []) + super()._memory_savers()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if self._is_wandb_deferred:
            can_resume = Path(self.output_folder, "wandb", "latest-run").is_dir()
            self.logger.loggers = MetaLogger(self.output_folder, resume=True).loggers if can_resume else []
        # A configuration that is derived from a first stage inherits its next stage, which never reads it.
        later = map(self.plans_manager.get_configuration, self.configuration_manager.next_stage_names or ())
        is_first_stage = any(stage.previous_stage_name == self.configuration_name for stage in later)
        if self.takes_2d_and_cascades and (self.is_cascaded or is_first_stage):
            super().perform_actual_validation(save_probabilities)
        else:
            validate(self, self.settings, save_probabilities)
