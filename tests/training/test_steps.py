"""The fast step beside stock nnU-Net's: its results, its checkpoints, and that it never waits."""

import copy

import numpy as np
import pytest
import torch
from helpers import load_json
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.overrides import TorchFunctionMode
from training_helpers import (
    CPU,
    FAST,
    LABELS,
    MEDNEXT,
    REORDERED_REGIONS,
    TINY,
    TRAINERS,
    checkpoint_path,
)

from nnunet_ext.networks.fast import reduced_dtype
from nnunet_ext.trainers import configure, registry

SEGFORMER = "nnUNetTrainerSegFormer3D"


@pytest.fixture
def fast_and_stock(make_trainer):
    """Both on the narrow plans that the fast one has completed."""

    def make(dataset=LABELS):
        ours = make_trainer(FAST, dataset, precision="float32", epochs=1000)
        plans = copy.deepcopy(ours.plans_manager.plans) | {"continue_training": False}
        stock = nnUNetTrainer(plans, "tiny", 0, ours.dataset_json, CPU)
        ours.on_train_start()
        stock.initialize()
        return ours, stock

    return make


def step_both_alike(ours, stock):
    batch = next(ours.dataloader_train)
    losses = [float(trainer.train_step(batch)["loss"]) for trainer in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    torch.testing.assert_close(ours.network.state_dict(), stock.network.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dataset", [LABELS, REORDERED_REGIONS])
def test_the_fast_trainer_takes_stock_nnunets_steps(fast_and_stock, dataset):
    ours, stock = fast_and_stock(dataset)
    stock.network.load_state_dict(ours.network.state_dict())
    for epoch in (0, 700):
        for trainer in (ours, stock):
            trainer.lr_scheduler.step(epoch)
        step_both_alike(ours, stock)


@pytest.mark.parametrize("towards_stock", [True, False])
def test_checkpoints_move_between_the_fast_and_plain_forms(fast_and_stock, towards_stock):
    ours, stock = fast_and_stock()
    source, destination = (ours, stock) if towards_stock else (stock, ours)
    for _ in range(3):  # enough momentum that the next step shows any loss of it
        source.train_step(next(ours.dataloader_train))
    source.save_checkpoint(str(checkpoint_path(source)))
    destination.load_checkpoint(str(checkpoint_path(source)))
    step_both_alike(ours, stock)


def test_adamw_continues_in_the_plain_network_and_back(make_trainer):
    ours = make_trainer(MEDNEXT, precision="float32")
    ours.on_train_start()
    ours.train_step(next(ours.dataloader_train))
    path = checkpoint_path(ours)
    ours.save_checkpoint(str(path))
    stored = torch.load(path, weights_only=False)
    plain = ours.build_network(ours.settings, 4, 4)
    plain.load_state_dict(stored["network_weights"])
    optimizer = torch.optim.AdamW(plain.parameters())
    optimizer.load_state_dict(stored["optimizer_state"])
    ours.load_checkpoint(str(path))
    for fast, parameter in zip(ours.network.parameters(), plain.parameters(), strict=True):
        parameter.grad = torch.randn_like(parameter) / 100
        fast.grad = torch.empty_like(fast).copy_(parameter.grad)
    ours.optimizer.step()
    optimizer.step()
    torch.testing.assert_close(ours.network.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dataset", [LABELS, REORDERED_REGIONS])
@pytest.mark.parametrize("ignored", [False, True])
def test_validation_counts_are_stocks(fast_and_stock, dataset, ignored):
    ours, stock = fast_and_stock(dataset)
    stock.network = ours.network
    batch = next(ours.dataloader_val)
    if ignored:
        labels = LabelManager(ours.dataset_json["labels"] | {"ignore": 4}, [2, 1, 3])
        for trainer in (ours, stock):
            trainer.label_manager = labels
            trainer.loss = trainer._build_loss()
        unknown = [torch.rand(level[:, :1].shape) < 0.3 for level in batch["target"]]
        batch["target"] = [
            torch.cat([level, where], 1) if labels.has_regions else level.masked_fill(where, 4)
            for level, where in zip(batch["target"], unknown, strict=True)
        ]
    with torch.no_grad():
        actual, expected = ours.validation_step(batch), stock.validation_step(batch)
    for key, value in expected.items():
        assert actual[key].numpy() == pytest.approx(value, abs=1e-4), key


class RefusingToWait(TorchFunctionMode):
    """Fails on each call that would make the host wait for a GPU."""

    WAITS = "item tolist numpy cpu nonzero unique __bool__ __float__ __int__ __index__".split()  # noqa: SIM905

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in self.WAITS
        assert function is not torch.tensor or "device" not in (options or {})
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("name", "dataset"), [(FAST, REORDERED_REGIONS), (SEGFORMER, LABELS)])
def test_loading_and_steps_never_wait_for_the_device(make_trainer, name, dataset):
    trainer = make_trainer(name, dataset)
    trainer.on_train_start()
    trainer.train_step(next(trainer.dataloader_train))
    with RefusingToWait():
        batches = [next(trainer.dataloader_train) for _ in range(20)]
        trainer.train_step(batches[0])
        trainer.validation_step(next(trainer.dataloader_val))
        with pytest.raises(AssertionError):
            trainer.grad_scaler.get_scale()


def test_a_skipped_first_step_leaves_no_momentum(make_trainer):
    trainer = make_trainer(FAST)
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    trainer.train_step(batch | {"data": batch["data"] * np.nan})
    assert not torch.cat([s["momentum_buffer"].flatten() for s in trainer.optimizer.state.values()]).any()


@pytest.mark.parametrize(
    ("precision", "base", "dtype"),
    [
        ("auto", "3d_fullres", reduced_dtype(CPU)),
        ("float32", "3d_fullres", torch.float32),
        ("auto", "2d", torch.float32),
    ],
)
def test_the_precision_is_reduced_unless_refused_or_unsound(make_trainer, run, precision, base, dtype):
    assert run("configure", LABELS, "p", "--precision", precision, "--width", 0.125, "--base", base).code == 0
    trainer, seen = make_trainer(FAST, configuration="p"), []
    trainer.on_train_start()
    trainer.network.register_forward_hook(lambda _, __, logits: seen.append(logits[0].dtype))
    trainer.train_step(next(trainer.dataloader_train))
    assert seen == [dtype]


@pytest.mark.parametrize("name", TRAINERS)
def test_the_gradient_in_reduced_precision_points_as_float32s_does(make_trainer, name):
    """The patch is small enough for grids that are thinner than a kernel."""
    torch.manual_seed(0)
    np.random.seed(0)
    trainer, gradients = make_trainer(name, patch_size=(16, 32, 32), batch_size=1), []
    trainer.on_train_start()
    batch = next(trainer.dataloader_val)
    batch["data"] += torch.randn_like(batch["data"])
    for dtype in (trainer.dtype, torch.float32):
        trainer.dtype = dtype
        torch.manual_seed(0)  # for dropout
        parts = torch.autograd.grad(trainer._forward(batch)[0], list(trainer.network.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert (gradients[0] - gradients[1]).norm() < 0.2 * gradients[1].norm()


@pytest.mark.parametrize(("gib", "kept"), [(None, 5), (0, 0)])
def test_cases_stay_in_memory_as_far_as_allowed(make_trainer, capsys, gib, kept):
    make_trainer(FAST, case_memory=gib).run_training()
    assert f"{kept} of 5 cases stay in memory" in capsys.readouterr().out


def test_random_sampling_without_a_count_takes_as_many_steps_as_a_pass(make_trainer):
    trainer = make_trainer(recipe="paper", sampling="random", steps_per_epoch=None, patches_per_case=3)
    trainer.on_train_start()
    assert trainer.num_iterations_per_epoch == 4 * 3


def test_a_models_own_plans_are_not_narrowed_twice(make_trainer):
    first = make_trainer(FAST, width=0.25)
    first.on_train_start()
    plans = load_json(checkpoint_path(first).parents[1] / "plans.json") | {"continue_training": False}
    again = registry.nnUNetTrainerFast(plans, "tiny", 1, first.dataset_json, CPU)
    assert again.configuration_manager.network_arch_init_kwargs["features_per_stage"][:2] == [8, 16]


def test_2d_trains_with_stock_loading(make_trainer):
    configure(LABELS, "flat", base="2d", settings=TINY)
    trainer = make_trainer(FAST, configuration="flat")
    trainer.run_training()
    assert next(trainer.dataloader_train)["data"].ndim == 4
    assert np.isfinite(trainer.logger.get_value("train_losses", step=None)).all()
