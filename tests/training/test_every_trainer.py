"""What every trainer in the registry must do. A new one inherits these tests."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import gli, load, load_json
from training_helpers import (
    FAST,
    LABELS,
    PATCH,
    REORDERED_REGIONS,
    REORDERING,
    TINY,
    TRAINERS,
    checkpoint,
    checkpoint_path,
    run_stock,
    stock_prediction,
)

from nnunet_ext.inference import Predictor
from nnunet_ext.trainers import configure

AS_LABELS, AS_REGIONS = (LABELS, range(4), 4), (REORDERED_REGIONS, REORDERING, 3)


@pytest.mark.parametrize(
    ("recipe", "dataset", "channels", "outputs"),
    [
        ("default", *AS_LABELS),
        ("paper", *AS_REGIONS),
        pytest.param("default", *AS_REGIONS, marks=pytest.mark.slow),
        pytest.param("paper", *AS_LABELS, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", TRAINERS)
def test_it_trains_resumes_validates_and_predicts(
    make_trainer, workdir, name, dataset, channels, outputs, recipe
):
    first = make_trainer(name, dataset, recipe=recipe, steps_per_epoch=1, batch_size=1)
    end_epoch = first.on_epoch_end
    first.on_epoch_end = lambda: (end_epoch(), signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        first.run_training()
    # DDP refuses a network with a parameter that its loss does not reach.
    assert [key for key, parameter in first.network.named_parameters() if parameter.grad is None] == []

    trainer = make_trainer(name, dataset, configuration="tiny", resume=True)
    assert trainer.current_epoch == 1
    trainer.run_training()
    assert checkpoint(trainer)["current_epoch"] == 2
    trainer.inference_allowed_mirroring_axes = None  # eight times as fast
    trainer.perform_actual_validation(save_probabilities=True)
    validation = Path(trainer.output_folder, "validation")
    (case,) = load_json(validation / "summary.json")["metric_per_case"]
    assert load(case["prediction_file"]).shape == load(case["reference_file"]).shape
    assert len(list(validation.glob("*.npz"))) == 1

    probabilities = stock_prediction(trainer.output_folder_base, workdir, channels)
    assert probabilities.shape == (outputs, 20, 32, 24)
    ours = Predictor(trainer.output_folder_base, mirrors=0).predict_files(workdir / "scans" / gli(0))
    assert np.isfinite([*probabilities.flat, *np.ravel(list(ours.probabilities.values()))]).all()


@pytest.mark.parametrize("name", TRAINERS)
def test_stock_pretrained_weights_work_with_other_labels(make_trainer, name):
    source = make_trainer(name, epochs=1, steps_per_epoch=1)
    source.run_training()
    own = make_trainer(name, REORDERED_REGIONS, pretrained=checkpoint_path(source)).network.state_dict()
    for key, tensor in checkpoint(source)["network_weights"].items():
        assert torch.equal(own[key], tensor) != (".seg_layers." in key) or "bias" in key


def test_the_plans_own_network_may_be_a_residual_encoder(make_trainer, workdir):
    trainer = make_trainer(FAST, plans="nnUNetResEncUNetMPlans")
    trainer.run_training()
    assert type(trainer.network).__name__ == "ResidualEncoderUNet"
    assert np.isfinite(stock_prediction(trainer.output_folder_base, workdir, range(4))).all()


def overfit(trainer, steps):
    """Train on one case, without augmentation. Yields the loss and each tissue's Dice every five steps."""
    trainer.on_train_start()
    # The shells are four voxels thick, which is as fine as SegFormer3D's logits are.
    mask = torch.zeros(1, 32, 32, 32, dtype=torch.int16)
    for label, inset in [(2, 4), (3, 8), (1, 12)]:
        mask[:, inset:-inset, inset:-inset, inset:-inset] = label
    image = torch.randn(4, 4)[:, mask[0].long()] + torch.randn(4, 32, 32, 32) / 2
    to_targets = trainer.get_validation_transforms(trainer._get_deep_supervision_scales())
    targets = to_targets(image=image, segmentation=mask)["segmentation"]
    batch = {
        "data": image[None],
        "target": [t[None] for t in targets] if isinstance(targets, list) else targets[None],
    }
    for step in range(steps + 1):
        if step % 5 == 0:
            with torch.no_grad():
                counts = trainer.validation_step(batch)
            tp, errors = counts["tp_hard"], counts["fp_hard"] + counts["fn_hard"]
            yield counts["loss"], 2 * tp / (2 * tp + errors)
        trainer.train_step(batch)


@pytest.mark.parametrize("name", TRAINERS)
def test_the_default_recipe_lowers_the_loss(make_trainer, name):
    torch.manual_seed(0)
    (before, _), (after, _) = overfit(make_trainer(name), 5)
    assert after < before


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_the_default_network_and_recipe_overfit_one_case(make_trainer, name):
    torch.manual_seed(0)
    trainer = make_trainer(name, width=1, size="M", checkpointing=False)
    assert any(dice.min() > 0.9 for _, dice in overfit(trainer, 600))


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "channels", "outputs"), [AS_LABELS, AS_REGIONS])
@pytest.mark.parametrize("name", TRAINERS)
def test_the_stock_commands_run_it(variables, workdir, tmp_path, name, dataset, channels, outputs):
    configure(dataset, "tiny", patch_size=PATCH, settings=TINY)
    training = ["nnUNetv2_train", dataset, "tiny", 0, "-tr", name, "-device", "cpu"]
    (images,) = workdir.glob(f"nnUNet_raw/Dataset00{dataset}*/imagesTr")
    model = ["-d", dataset, "-c", "tiny", "-f", 0, "-tr", name, "-device", "cpu", "-npp", 1, "-nps", 1]
    predicting = [
        "nnUNetv2_predict",
        "-i",
        images,
        "-o",
        tmp_path / "out",
        *model,
        "--disable_tta",
        "--save_probabilities",
    ]
    for command in (training, [*training, "--c", "--npz"], predicting):
        run_stock(command, variables | {"nnUNet_n_proc_DA": "1"})
    assert len(list(Path(variables["nnUNet_results"]).glob("*/*/fold_0/validation/*.npz"))) == 1
    assert [len(np.load(path)["probabilities"]) for path in (tmp_path / "out").glob("*.npz")] == [outputs] * 5
