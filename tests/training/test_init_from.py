import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from training_helpers import (
    FAST,
    MEDNEXT,
    ONE_SEQUENCE,
    REORDERED_REGIONS,
    checkpoint,
    checkpoint_path,
    same_weights,
)

from nnunet_ext.networks.mednext import MedNeXt


@pytest.fixture
def trained(make_trainer):
    def train(*arguments):
        trainer = make_trainer(*arguments, called="source", epochs=1, steps_per_epoch=1)
        trainer.run_training()
        return trainer

    return train


def start(trainer):
    trainer.on_train_start()
    return trainer.network.state_dict()


def test_the_same_labels_keep_every_tensor(make_trainer, trained, capsys):
    source = trained()
    assert same_weights(
        start(make_trainer(init_from=checkpoint_path(source))), checkpoint(source)["network_weights"]
    )
    assert "Reset: none." in capsys.readouterr().out


def test_a_fold_never_starts_from_weights_that_saw_its_validation_cases(make_trainer, trained):
    source = trained()
    own = Path(source.output_folder)
    other = own.rename(own.with_name("fold_1")) / "checkpoint_final.pth"
    with pytest.raises(SystemExit, match="Train fold_0 of that model first"):
        make_trainer(init_from=other).run_training()
    shutil.copytree(other.parent, own)
    other.write_bytes(b"never read")
    assert same_weights(start(make_trainer(init_from=other)), checkpoint(source)["network_weights"])


def test_a_head_of_the_same_shape_is_reset_for_other_labels(make_trainer, trained, capsys):
    source = trained()
    weights = start(make_trainer(dataset=REORDERED_REGIONS, init_from=checkpoint_path(source)))
    changed = [
        key
        for key, tensor in checkpoint(source)["network_weights"].items()
        if not torch.equal(weights[key], tensor)
    ]
    assert changed == ["head.seg_layers.weight", "head.seg_layers.bias"]
    assert f"Reset: {', '.join(changed)}." in capsys.readouterr().out


def test_other_sequences_reset_the_stem(make_trainer, trained, capsys):
    start(make_trainer(MEDNEXT, ONE_SEQUENCE, init_from=checkpoint_path(trained(MEDNEXT))))
    assert "Reset: stem.weight, head.seg_layers.0" in capsys.readouterr().out


def test_upkern_enlarges_each_depthwise_kernel(make_trainer, trained):
    source = trained(MEDNEXT)
    weights = start(make_trainer(MEDNEXT, kernel=5, init_from=checkpoint_path(source)))
    for key, small in checkpoint(source)["network_weights"].items():
        depthwise = key.endswith("conv1.weight")
        expected = (
            functional.interpolate(small, (5, 5, 5), mode="trilinear", align_corners=False)
            if depthwise
            else small
        )
        assert torch.equal(weights[key], expected)


def test_a_checkpoint_in_the_original_mednexts_form_loads(make_trainer, tmp_path):
    source = MedNeXt(4, 4, size="S", width=0.125).state_dict()
    stages = [f"enc_block_{n}" for n in range(4)] + ["bottleneck"] + [f"dec_block_{n}" for n in (3, 2, 1, 0)]
    transitions = [f"down_{n}" for n in range(4)] + [f"up_{n}" for n in (3, 2, 1, 0)]
    original = {"dummy_tensor": torch.ones(1)}
    for key, tensor in source.items():
        group, number, *rest = key.split(".")
        names = {"stages": stages, "transitions": transitions}.get(group)
        original[".".join(["module", names[int(number)], *rest]) if names else key] = tensor
    torch.save(
        {"state_dict": original, "plot_stuff": ([np.float64(0.5)], [np.float32(1)])}, tmp_path / "final.model"
    )
    weights = start(make_trainer(MEDNEXT, init_from=tmp_path / "final.model"))
    assert all(torch.equal(weights[key], tensor) for key, tensor in source.items() if "seg_layers" not in key)


def test_weights_that_do_not_fit_are_refused(make_trainer, trained):
    path = checkpoint_path(trained(FAST))
    with pytest.raises(SystemExit, match="fits only 0 of"):
        make_trainer(MEDNEXT, init_from=path).run_training()
    with pytest.raises(SystemExit, match="was trained on the channels t1n, t1c, t2w, t2f"):
        make_trainer(FAST, REORDERED_REGIONS, init_from=path).run_training()


@pytest.mark.parametrize(
    ("cut", "message"), [(None, "could run code"), (99, "cannot be read as a checkpoint")]
)
def test_a_checkpoint_that_holds_code_or_is_damaged_is_refused(make_trainer, tmp_path, cut, message):
    path = tmp_path / "checkpoint.pth"
    torch.save({"network_weights": os.getcwd}, path)
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(SystemExit, match=message):
        make_trainer(init_from=path).run_training()
