import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_json
from training_helpers import LABELS, ONE_SEQUENCE, REORDERED_REGIONS, REORDERING, stock_prediction


def test_stock_plans_get_the_papers_network_and_recipe(make_trainer):
    trainer = make_trainer(configuration="3d_fullres")
    trainer.initialize()
    assert sum(parameter.numel() for parameter in trainer.network.parameters()) == 11_207_299
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 1e-5
    assert (trainer.num_epochs, trainer.settings.patience) == (200, 20)

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200)
    for epoch in range(200):
        trainer.lr_scheduler.step(epoch)
        assert math.isclose(trainer.optimizer.param_groups[0]["lr"], reference.get_last_lr()[0], rel_tol=1e-6)
        optimizer.step()
        reference.step()


@pytest.mark.parametrize(
    ("dataset", "channels", "groups", "outputs"),
    [
        (LABELS, range(4), [[0], [2], [1, 3]], 4),
        (REORDERED_REGIONS, REORDERING, [[2], [1], [3, 0]], 3),
        (ONE_SEQUENCE, [1], [[0]], 2),
    ],
)
def test_a_trained_model_loads_into_the_stock_predictor(
    make_trainer, workdir, dataset, channels, groups, outputs
):
    trainer = make_trainer(dataset=dataset)
    trainer.run_training()
    block = load_json(Path(trainer.output_folder_base, "plans.json"))["configurations"]["tiny"]["nnunet_ext"]
    assert (block["encoder_channels"], block["activation"]) == (groups, "sigmoid")
    probabilities = stock_prediction(trainer.output_folder_base, workdir, channels)
    assert probabilities.shape == (outputs, 20, 32, 24)
    assert np.isfinite(probabilities).all()


def test_stock_prediction_is_the_same_with_the_channels_in_another_order(make_trainer, workdir):
    usual, reordered = make_trainer(learning_rate=0.1), make_trainer(dataset=REORDERED_REGIONS)
    usual.run_training()
    reordered.on_train_start()
    reordered.network.load_state_dict(usual.network.state_dict())
    reordered.on_train_end()

    softmax = stock_prediction(usual.output_folder_base, workdir, range(4))
    sigmoids = stock_prediction(reordered.output_folder_base, workdir, REORDERING)
    assert np.allclose(softmax[1:] / (softmax[1:] + softmax[0]), sigmoids, atol=1e-3)
    misordered = stock_prediction(reordered.output_folder_base, workdir, range(4))
    assert not np.allclose(misordered, sigmoids, atol=0.01)


def test_2d_is_refused_plainly(make_trainer):
    with pytest.raises(SystemExit, match="Use 3d_fullres"):
        make_trainer(configuration="2d")
