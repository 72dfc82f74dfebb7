"""Fitting a pipeline on out-of-fold results with a known best member."""

import csv
import shutil

import numpy as np
import pytest
import torch
from helpers import gli, load, load_json, save, save_json, tumour
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import SHAPE, write_case, write_model

from nnunet_ext.evaluation import score_case
from nnunet_ext.inference import Predictor, fit, weights
from nnunet_ext.inference.probabilities import write_probabilities
from nnunet_ext.postprocessing import apply_rules
from nnunet_ext.volumes import read_grid

CASES = range(10)


def truth(number):
    return np.roll(tumour(shape=SHAPE), number % 4 + 2, axis=0)


def with_a_speck(number):
    mask = truth(number)
    mask[19:21, 23:25, 15:17] = 2
    return mask


def trained(folder, guess, certainty, **kind):
    """A stock model whose two folds validated with `--npz`."""
    model = write_model(folder, (0, 1), reader="SimpleITKIO", **kind)
    for number in CASES:
        validation = model / f"fold_{number % 2}" / "validation"
        save(validation / f"{gli(number)}.nii.gz", guess(number))
        one_hot = np.eye(4, dtype=np.float32)[guess(number)].T
        np.savez(validation / f"{gli(number)}.npz", probabilities=one_hot * certainty + (1 - certainty) / 4)
        save_json(validation / "summary.json", {})
    return model


@pytest.fixture
def labelled(tmp_path):
    for number in CASES:
        write_case(tmp_path / "cases", number)
        save(tmp_path / "cases" / f"{gli(number)}-seg.nii.gz", truth(number))
    return tmp_path / "cases"


@pytest.fixture
def models(tmp_path):
    """The second is wrong, and so sure of it that it wins any mean that it is part of."""
    wrong = trained(tmp_path / "wrong", lambda number: np.roll(truth(number), 5, axis=1), 0.99)
    return trained(tmp_path / "right", with_a_speck, 0.3), wrong


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_clearly_worse_member_is_dropped_and_the_speck_removed(run, models, labelled, tmp_path, preset):
    options = ("--images", labelled, "--task", "brats2023-gli", "--preset", preset)
    result = run("fit", "-m", *models, "-o", tmp_path / "pipeline", *options)
    assert (result.code, "nnU-Net-1 1.00, nnU-Net-2 0.00" in result.out) == (0, True)
    with (tmp_path / "pipeline" / "ablation.csv").open() as file:
        rows = csv.DictReader(file)
        scores = {
            row["step"]: float(row["lesion_dice"])
            for row in rows
            if (row["case"], row["region"]) == (gli(0), "WT")
        }
    wrong = load(models[1] / "fold_0" / "validation" / f"{gli(0)}.nii.gz")
    expected = score_case(wrong, truth(0), "brats2023-gli").regions["WT"].lesion_dice
    assert scores["nnU-Net-2"] == scores["equal weights"] == pytest.approx(expected, abs=1e-6)
    assert (scores["nnU-Net-1"], scores["fitted weights"], scores["global rules"]) == (0.5, 0.5, 1)
    assert "fitted weights" in (tmp_path / "pipeline" / "report.html").read_text()


def test_a_fitted_pipeline_is_its_members_and_then_its_rules(models, labelled, scans, tmp_path):
    result = fit(models, tmp_path / "pipeline", images=labelled, task="brats2023-gli")
    raw = Predictor(models[0]).predict_files(scans).mask
    shutil.rmtree(models[0])
    cleaned = Predictor(result.folder).predict_files(scans).mask.data
    assert np.array_equal(cleaned, apply_rules(raw, result.rules, None).mask.data)
    assert not np.array_equal(cleaned, raw.data)


def test_fit_stock_model_takes_task_from_case_ids(models, labelled, tmp_path):
    fit(models[0], tmp_path / "pipeline", images=labelled)
    assert load_json(tmp_path / "pipeline" / "pipeline.json")["task"] == "brats2023-gli"


def test_fitting_refuses_what_is_not_out_of_fold(run, models, labelled, tmp_path):
    def refusal(model, *task):
        result = run("fit", "-m", model, "-o", tmp_path / "pipeline", "--images", labelled, *task)
        assert (result.code > 0, (tmp_path / "pipeline").exists()) == (True, False)
        return result.err

    next(models[0].glob("fold_1/validation/*.npz")).unlink()
    assert "--npz" in refusal(models[0])
    shutil.rmtree(models[1] / "fold_1")
    for path in models[1].glob("fold_0/validation/BraTS*"):
        path.rename(path.with_name(path.name.replace("BraTS-GLI", "own")))
    assert "Pass --task" in refusal(models[1])
    (models[1] / "fold_0").rename(models[1] / "fold_all")
    assert "no out-of-fold" in refusal(models[1])


def test_a_patient_who_is_also_in_the_training_set_is_left_out(models, labelled, tmp_path):
    for path in labelled.glob(f"{gli(0)}*"):
        shutil.copy(path, path.with_name(path.name.replace(gli(0), gli(0, 1))))
    scored = fit(models[0], tmp_path / "pipeline", images=labelled).ablation["nnU-Net"]
    assert list(scored) == list(map(gli, CASES[1:]))


def test_a_model_of_fewer_sequences_is_fitted_without_the_others(labelled, tmp_path):
    model = trained(tmp_path / "model", with_a_speck, 0.9, channels=(1, 3))
    for path in [*labelled.glob("*t1n*"), *labelled.glob("*t2w*")]:
        path.unlink()
    result = fit(model, tmp_path / "pipeline", images=labelled, preset="paper")
    assert not result.problems
    assert Predictor(result.folder).pipeline.sequences == ("t1c", "t2f")


def test_the_papers_weights_are_proportional_to_the_scores():
    own = {
        weights.alone(member, 3): np.array([0.1, -0.1]) + mean
        for member, mean in enumerate([0.8, 0.82, 0.78])
    }
    assert weights.fitted(own, "paper") == pytest.approx([0.8 / 2.4, 0.82 / 2.4, 0.78 / 2.4])


def test_the_search_seldom_leaves_equal_weights_for_noise():
    random = np.random.default_rng(0)
    trials = [
        {shares: random.normal(0.8, 0.1, 40) for shares in weights.candidates(3, "default")}
        for _ in range(50)
    ]
    assert np.mean([weights.fitted(scores, "default") == weights.equal(3) for scores in trials]) > 0.8


@given(st.integers(0, 99), st.sampled_from([9000, 20000, 10**6]))
def test_stored_probabilities_keep_to_their_size_and_their_side_of_one_half(tmp_path_factory, seed, limit):
    folder, values = tmp_path_factory.mktemp("p"), np.random.default_rng(seed).random((3, *SHAPE), np.float32)
    grid = read_grid(save(folder / "mask.nii.gz", truth(0)))
    write_probabilities(folder / "p.nii.gz", torch.from_numpy(values), grid, max_bytes=limit)
    stored = np.moveaxis(load(folder / "p.nii.gz"), 3, 0)
    assert (folder / "p.nii.gz").stat().st_size <= limit
    assert np.array_equal(stored > 0.5, values > 0.5)
    assert limit < 10**6 or np.abs(stored - values).max() < 0.002
