"""Combining saved predictions."""

import nibabel
import numpy as np
import pytest
from helpers import ORIENTATIONS, gli, load, save
from nnunetv2.ensembling.ensemble import average_probabilities
from tiny_models import REGIONS, agreement, stock_predict, write_case, write_model

from nnunet_ext.inference import ensemble, npz, predict

MASK, EXACT = f"{gli(0)}.nii.gz", {"mirrors": 0, "precision": "float32"}


@pytest.fixture
def files(tmp_path):
    return write_case(tmp_path / "in", orientation=ORIENTATIONS[27])


def stock_folders(tmp_path, files, *kinds):
    models = [write_model(tmp_path / f"model{seed}", [seed], **kind) for seed, kind in enumerate(kinds)]
    return models, [stock_predict(model, [files], model / "out") for model in models]


def test_equal_weights_give_stock_nnunets_mean(run, tmp_path, files):
    _, folders = stock_folders(tmp_path, files, *[{"reader": "SimpleITKIO"}] * 2)
    assert run("ensemble", *folders, "-o", tmp_path / "out").code == 0
    mean = average_probabilities([str(folder / f"{gli(0)}.npz") for folder in folders])
    assert agreement(load(tmp_path / "out" / MASK), mean.argmax(0).T) > 0.9999
    assert ensemble(folders, tmp_path / "out").reused == [gli(0)]
    assert not ensemble(folders, tmp_path / "out", weights=[2, 1]).reused


@pytest.mark.parametrize("vote", [False, True])
def test_any_mix_of_folders_gives_what_predict_gives(tmp_path, files, vote):
    kinds = {"reader": "SimpleITKIOWithReorient"}, {"labels": REGIONS}, {"sigmoids": True}, {}
    models, folders = stock_folders(tmp_path, files, *kinds)
    folders[3] = predict(tmp_path / "in", tmp_path / "ours", models[3], probabilities=True, **EXACT).folder
    options = {"weights": [1, 2, 2, 2], "vote": vote}
    ensemble(folders, tmp_path / "saved", **options)
    predict(tmp_path / "in", tmp_path / "direct", models, **options, **EXACT)
    assert agreement(load(tmp_path / "saved" / MASK), load(tmp_path / "direct" / MASK)) > 0.99


def test_a_vote_needs_only_masks_and_a_mean_says_what_it_lacks(run, tmp_path, files):
    _, folders = stock_folders(tmp_path, files, {}, {})
    (folders[0] / f"{gli(0)}.npz").unlink()
    assert "--save_probabilities" in run("ensemble", *folders, "-o", tmp_path / "out").err
    (folders[0] / "dataset.json").unlink()
    corrected = nibabel.load(folders[1] / MASK)
    save(folders[1] / MASK, load(folders[1] / MASK) % 2, corrected.affine)
    for weights, winner in (("2,1", folders[0]), ("1,2", folders[1])):
        options = ("--vote", "--weights", weights, "--task", "brats2023-gli")
        assert run("ensemble", *folders, "-o", tmp_path / "out", *options).code == 0
        assert np.array_equal(load(tmp_path / "out" / MASK), load(winner / MASK))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_stock_probabilities_are_read_as_they_were_saved_or_found_damaged(tmp_path, write, order):
    values, path = np.random.default_rng(0).random((3, 9, 80, 70), np.float32), tmp_path / "case.npz"
    write(path, other=values[0], probabilities=np.asarray(values, order=order))
    npz.read_into(read := np.empty_like(values)[:, ::-1], path, "probabilities")
    assert np.array_equal(read, values)
    with pytest.raises(npz.DAMAGE, match="shape"):
        npz.read_into(read[1:], path, "probabilities")
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(npz.DAMAGE):
        npz.read_into(read, path, "probabilities")


def test_masks_without_a_tumour_vote_for_none(tmp_path):
    folders = [save(tmp_path / name / MASK, np.zeros((5, 6, 7), np.uint8)).parent for name in "ab"]
    result = ensemble(folders, tmp_path / "out", vote=True, task="brats2023-gli", probabilities=True)
    assert (result.cases[gli(0)].flags, load(tmp_path / "out" / MASK).shape) == (["empty"], (5, 6, 7))


def test_a_case_that_one_member_lacks_or_has_damaged_fails_alone(tmp_path):
    cases, model = (
        [write_case(tmp_path / "in", number) for number in range(3)],
        write_model(tmp_path / "model"),
    )
    folders = (
        stock_predict(model, cases, tmp_path / "all"),
        stock_predict(model, cases[:2], tmp_path / "some"),
    )
    (folders[0] / f"{gli(1)}.npz").write_bytes(b"PK\3\4")
    result = ensemble(folders, tmp_path / "out")
    assert list(result.cases) == [gli(0)]
    assert [(p.case, p.cause.split()[1]) for p in result.problems] == [(gli(1), "damaged"), (gli(2), "no")]
    assert np.array_equal(load(tmp_path / "out" / MASK), load(folders[0] / MASK))
