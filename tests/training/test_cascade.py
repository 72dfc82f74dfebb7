import multiprocessing
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import load_json, save_json
from training_helpers import FAST, LABELS, MULTI_ENCODER, TINY

from nnunet_ext.errors import UsageError
from nnunet_ext.trainers import configure

FIRST, SECOND = "3d_lowres", "3d_cascade_fullres"


@pytest.fixture(autouse=True)
def cascade(variables, monkeypatch):
    """nnU-Net plans one only for large images, so its two stages are written here."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: SimpleNamespace(Pool=ThreadPool))
    path = configure(LABELS, "stage", settings=TINY | {"epochs": 1, "mirroring": False}).plans_file
    plans = load_json(path)
    stages = {
        FIRST: {"inherits_from": "stage", "next_stage": SECOND},
        SECOND: {"inherits_from": "stage", "previous_stage": FIRST},
    }
    save_json(path, plans | {"configurations": plans["configurations"] | stages})
    yield
    save_json(path, plans)


def trained(trainer):
    trainer.run_training()
    trainer.perform_actual_validation()
    return Path(trainer.output_folder, "validation")


def test_the_second_stage_trains_on_the_first_ones_masks(make_trainer):
    with pytest.raises(SystemExit, match=f"lacks the first stage's masks.*every fold of {FIRST}"):
        make_trainer(FAST, configuration=SECOND).run_training()
    first = make_trainer(FAST, configuration=FIRST)
    first.fold = "all"
    trained(first)
    second = make_trainer(FAST, configuration=SECOND)
    assert len(load_json(trained(second) / "summary.json")["metric_per_case"]) == 1
    assert second.num_input_channels == 4 + 3


def test_other_networks_and_derived_configurations_refuse_the_second_stage(make_trainer):
    with pytest.raises(SystemExit, match="is 2D or a cascade"):
        make_trainer(MULTI_ENCODER, configuration=SECOND)
    with pytest.raises(UsageError, match="is the second stage of a cascade"):
        configure(LABELS, "derived", base=SECOND)


@pytest.mark.parametrize(("name", "configuration"), [(MULTI_ENCODER, FIRST), (FAST, "derived")])
def test_a_first_stage_that_feeds_no_second_keeps_its_probabilities(make_trainer, name, configuration):
    configure(LABELS, "derived", base=FIRST)
    assert list(trained(make_trainer(name, configuration=configuration)).glob("probabilities/*.nii.gz"))
