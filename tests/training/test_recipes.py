from collections import Counter

import numpy as np
import pytest
import torch
from helpers import load_json, save_json
from monai.losses import FocalLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.nn import functional
from training_helpers import CPU, FAST, LABELS, MEDNEXT, MULTI_ENCODER, SWIN

from nnunet_ext.settings import Settings
from nnunet_ext.trainers import configure, registry
from nnunet_ext.trainers.losses import SegmentationLoss


def test_the_fast_trainers_length_is_stock_nnunets(make_trainer):
    ours, stock = (make_trainer(name, configuration="3d_fullres") for name in (FAST, "nnUNetTrainer"))
    for count in ("num_epochs", "num_iterations_per_epoch", "num_val_iterations_per_epoch"):
        assert getattr(ours, count) == getattr(stock, count)


@pytest.mark.parametrize(
    ("name", "patch", "epochs", "optimizer", "rate"),
    [
        (FAST, [128] * 3, 200, torch.optim.SGD, 1e-2),
        (MEDNEXT, [128] * 3, 200, torch.optim.SGD, 1e-2),
        (SWIN, [128] * 3, 250, torch.optim.AdamW, 1e-4),
        (MULTI_ENCODER, [150, 192, 192], 200, torch.optim.AdamW, 1e-4),
        ("nnUNetTrainerSegFormer3D", [150, 192, 192], 200, torch.optim.AdamW, 1e-4),
    ],
)
def test_one_paper_configuration_gives_each_trainer_its_papers_recipe(
    make_trainer, run, name, patch, epochs, optimizer, rate
):
    assert run("configure", LABELS, "paper", "--recipe", "paper", "--width", 0.125).code == 0
    trainer = make_trainer(name, configuration="paper")
    trainer.initialize()
    assert (trainer.configuration_manager.patch_size, trainer.num_epochs) == (patch, epochs)
    assert (type(trainer.optimizer), trainer.optimizer.param_groups[0]["lr"]) == (optimizer, rate)


@pytest.mark.usefixtures("variables")
def test_swin_trains_longer_on_the_paediatric_task():
    folder = configure(LABELS, "paper", settings={"recipe": "paper"}).plans_file.parent
    description = load_json(folder / "dataset.json")
    description["nnunet_ext"]["task"] = "brats2024-ped"
    plans = load_json(folder / "nnUNetPlans.json") | {"continue_training": False}
    assert registry.nnUNetTrainerSwinUNETR(plans, "paper", 0, description, CPU).num_epochs == 650


@pytest.mark.parametrize(("name", "patches"), [(MULTI_ENCODER, 1), (SWIN, 4)])
def test_a_paper_epoch_is_one_pass_over_the_cases(make_trainer, name, patches):
    trainer = make_trainer(name, recipe="paper", steps_per_epoch=None, validation_steps=None)
    trainer.on_train_start()
    assert (trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch) == (4, 1)
    epochs = [[tuple(next(trainer.dataloader_train)["keys"]) for _ in range(4)] for _ in range(3)]
    trainer.on_train_end()
    for batches in epochs:
        assert sorted(batches) == [(case,) * patches for case in trainer.do_split()[0]]
    assert len(set(map(tuple, epochs))) > 1
    assert (trainer.inference_allowed_mirroring_axes is None) == (name == SWIN)


def test_the_multi_encoder_papers_augmentation_only_flips_scales_and_shifts(make_trainer):
    trainer = make_trainer(recipe="paper", patch_size=(18, 27, 21))
    trainer.on_train_start()
    dataset, flips = trainer.get_tr_and_val_datasets()[0], Counter()
    for _ in range(60):
        batch = next(trainer.dataloader_train)
        image, mask, _, _ = dataset.load_case(batch["keys"][0])
        margin = batch["data"][0, 0].flatten().mode().values
        assert (batch["data"][0, 0] != margin).sum() == np.count_nonzero(image[:][0]), (
            "part of the head is cut off"
        )
        actual = batch["data"][0][:, batch["target"][0, 0] > 0].flatten().numpy()
        for axes in [(), (1,), (2,), (3,), (1, 2), (1, 3), (2, 3), (1, 2, 3)]:
            original = np.flip(image[:], axes)[:, np.flip(mask[:], axes)[0] > 0].ravel()
            scale, shift = np.polyfit(original, actual, 1)
            if np.allclose(original * scale + shift, actual, atol=1e-4):
                assert max(abs(scale - 1), abs(shift)) <= 0.1
                flips[axes] += 1
    assert sum(flips.values()) == 60
    assert len(flips) >= 6


def test_a_patch_that_a_network_cannot_halve_is_rounded_up_and_saved(make_trainer, capsys):
    trainer = make_trainer(MEDNEXT, patch_size=(20, 16, 33))
    assert trainer.plans_manager.plans["configurations"]["tiny"]["patch_size"] == [32, 16, 48]
    assert "patches of [32, 16, 48]" in capsys.readouterr().out


def loss_of(logits, target, names, **settings):
    labels = LabelManager({"background": 0, **names}, [1, 2])
    return SegmentationLoss(Settings(**settings), labels, batch_dice=True, distributed=False)(
        logits, target
    ).item()


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("ignored", [False, True])
def test_the_dice_loss_is_that_of_the_sigmoids(regions, ignored):
    torch.manual_seed(0)
    logits, truth = torch.randn(2, 2, 4, 4, 4), torch.randint(4 if ignored else 3, (2, 1, 4, 4, 4))
    names = {"a": [1, 2] if regions else 1, "b": 2} | ({"ignore": 3} if ignored else {})
    onehot = torch.cat([torch.isin(truth, torch.tensor(names[name])) for name in "ab"], dim=1)
    probabilities, axes = logits.sigmoid() * (truth != 3), (0, 2, 3, 4)
    dice = 2 * (probabilities * onehot).sum(axes) / (probabilities.sum(axes) + onehot.sum(axes))
    if regions:
        truth = torch.cat([onehot, truth == 3], dim=1) if ignored else onehot
    else:
        logits = torch.cat([torch.zeros(2, 1, 4, 4, 4), logits], dim=1)
    assert loss_of(logits, truth, names, loss="dice", activation="sigmoid") == pytest.approx(
        -dice.mean().item(), abs=1e-5
    )


def test_the_second_terms_are_torchs_weighted_cross_entropy_and_monais_focal_loss():
    torch.manual_seed(0)
    logits, truth, names = torch.randn(2, 3, 4, 4, 4), torch.randint(3, (2, 1, 4, 4, 4)), {"a": 1, "b": 2}
    dice = loss_of(logits, truth, names, loss="dice")
    weighted = functional.cross_entropy(logits, truth[:, 0], torch.tensor([1.0, 2, 2]))
    assert loss_of(logits, truth, names, tumour_weight=2) - dice == pytest.approx(weighted.item(), abs=1e-5)
    # MONAI averages over the classes too.
    focal = 3 * FocalLoss(to_onehot_y=True, use_softmax=True)(logits, truth)
    assert loss_of(logits, truth, names, loss="dice and focal") - dice == pytest.approx(
        focal.item(), abs=1e-5
    )


def test_a_model_folder_of_version_1_opens(tmp_path):
    block = {
        "format_version": 1,
        "activation": "sigmoid",
        "encoder_channels": [[0], [2], [1, 3]],
        "width": 0.25,
    }
    settings = Settings.of(load_json(save_json(tmp_path / "plans.json", {"nnunet_ext": block})))
    weights = registry.nnUNetTrainerMultiEncoderSE.build_network(settings, 4, 4).state_dict()
    assert weights["head.seg_layers.weight"].shape == (3, 8, 1, 1, 1)
    assert weights["encoders.2.levels.3.2.gate.0.weight"].shape == (32, 128)
