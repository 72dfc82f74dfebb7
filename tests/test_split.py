import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import NAMES_2023, gli, load_json, save, save_json, scan, snapshot
from hypothesis import given
from hypothesis.strategies import floats, integers, lists

from nnunet_ext.dataset_conversion import convert, split
from nnunet_ext.dataset_conversion.manifest import Manifest
from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.folds import held_out_cases, patient_folds

NAME = "Dataset001_brats2023-gli"
# Patients 0 to 4 have two scans. Those with even numbers have large, bright tumours.
CASES = [gli(number) for number in range(15)] + [gli(number, 1) for number in range(5)]


def is_large(case):
    return int(case.split("-")[2]) % 2 == 0


def write_case(folder, case):
    mask = np.zeros(scan(0).shape, np.uint8)
    mask[np.s_[3:15, 4:18, 3:12] if is_large(case) else np.s_[5:10, 6:10, 5:9]] = 2
    for index, name in enumerate(NAMES_2023[:4]):
        image = scan([*case.encode(), index]) + 400 * is_large(case) * mask.astype(np.int16)
        save(folder / f"{case}{name}.nii.gz", image)
    save(folder / f"{case}-seg.nii.gz", mask)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    for case in CASES:
        write_case(root / "scans", case)
    convert(root / "scans", 1, workdir=root / "work")
    return root


@pytest.fixture
def work(converted, tmp_path):
    return shutil.copytree(converted / "work", tmp_path / "work")


@pytest.fixture
def raw(work):
    return work / "nnUNet_raw" / NAME


@pytest.fixture
def preprocessed(work, raw):
    """The files that nnU-Net's preprocessing leaves, in both its formats."""
    folder = work / "nnUNet_preprocessed" / NAME
    shutil.copytree(raw / "labelsTr", folder / "gt_segmentations")
    for name in ("dataset.json", "splits_final.json"):
        shutil.copy(raw / name, folder)
    for made, endings in {"3d": [".b2nd", "_seg.b2nd", ".pkl"], "2d": [".npz", ".npy", "_seg.npy"]}.items():
        for name in (case + ending for case in CASES for ending in endings):
            save_json(folder / f"nnUNetPlans_{made}" / name, 0)
    return folder


def cases_in(folder):
    return {path.name[: len(gli(0))] for path in folder.rglob("BraTS*")}


def patients_of(cases):
    return {case[:-4] for case in cases}


def training_cases(result):
    return {case for fold in result.folds for case in fold}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@given(lists(integers(0, 3), min_size=5, max_size=80))
def test_single_scans_are_dealt_evenly_within_each_subtype(kinds):
    subtypes = {f"case{index}": kind for index, kind in enumerate(kinds)}
    folds = patient_folds({case: case for case in subtypes}, subtypes)
    assert sorted(case for fold in folds for case in fold) == sorted(subtypes)
    assert np.ptp([len(fold) for fold in folds]) <= 1
    for kind in set(kinds):
        assert np.ptp([sum(subtypes[case] == kind for case in fold) for fold in folds]) <= 1


@given(lists(integers(0, 3), min_size=10, max_size=80), integers(1, 3), floats(0.1, 0.6))
def test_the_test_set_is_in_proportion_and_then_stays(kinds, scans, fraction):
    subtypes = {f"case{index}": kind for index, kind in enumerate(kinds)}
    patients = {case: f"patient{index // scans}" for index, case in enumerate(subtypes)}
    held = held_out_cases(patients, subtypes, fraction, set())
    test_patients = {patients[case] for case in held}
    assert held == sorted(case for case in patients if patients[case] in test_patients)
    assert abs(len(held) - fraction * len(kinds)) <= scans / 2 + 1e-9 or len(test_patients) == 1
    assert held_out_cases(patients, subtypes, fraction, test_patients) == held
    if scans == 1:
        for kind, total in Counter(kinds).items():
            assert abs(sum(subtypes[case] == kind for case in held) - fraction * total) < 2


def test_folds_share_out_the_planted_subtypes(run, work, raw):
    result = run("split", 1, "--workdir", work)
    assert (result.code, "20 training cases in 5 folds, and 0 held out" in result.out) == (0, True)
    subtypes = load_json(raw / "split.json")["subtypes"]
    assert subtypes == {case: 0 if is_large(case) else 1 for case in CASES}
    for fold in load_json(raw / "splits_final.json"):
        assert sorted(fold["train"] + fold["val"]) == sorted(CASES)
        assert not patients_of(fold["train"]) & patients_of(fold["val"])
        assert sorted(Counter(map(is_large, fold["val"])).values()) in ([2, 2], [2, 3], [1, 2], [1, 3])


def test_no_fold_can_reach_a_test_case(work, raw, preprocessed):
    before = {path.name: content for path, content in snapshot(raw).items() if path.suffix == ".gz"}
    result = split(1, test_fraction=0.2, workdir=work)
    test, training = set(result.test_cases), training_cases(result)
    assert sorted(map(is_large, test)) == [False, False, True, True]
    assert test | training == set(CASES)
    assert not patients_of(test) & patients_of(training)
    assert cases_in(raw / "imagesTs") == cases_in(raw / "labelsTs") == test
    assert cases_in(raw / "imagesTr") == cases_in(raw / "labelsTr") == cases_in(preprocessed) == training
    assert {path.name: content for path, content in snapshot(raw).items() if path.suffix == ".gz"} == before
    assert Manifest.read(raw / "manifest.json").training_cases.keys() == training
    for folder in (raw, preprocessed):
        assert load_json(folder / "dataset.json")["numTraining"] == 16
        assert [fold["val"] for fold in load_json(folder / "splits_final.json")] == result.folds


def test_a_second_call_changes_nothing_and_test_cases_never_return(work):
    first = split(1, test_fraction=0.2, workdir=work)
    before = stamps(work)
    assert split(NAME, test_fraction=0.2, workdir=work) == first
    assert stamps(work) == before
    assert split(1, workdir=work) == first
    larger = split(1, test_fraction=0.4, workdir=work).test_cases
    assert (len(larger), set(first.test_cases) < set(larger)) == (8, True)


@pytest.mark.usefixtures("preprocessed")
@pytest.mark.parametrize(("step", "calls"), [("replace", 1), ("rename", 7), ("replace", 4)])
def test_a_rerun_completes_an_interrupted_split(work, tmp_path, monkeypatch, step, calls):
    whole = shutil.copytree(work, tmp_path / "whole")
    split(1, test_fraction=0.2, workdir=whole)
    real, allowed = getattr(Path, step), iter(range(calls))

    def interrupted(source, destination):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return real(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            split(1, test_fraction=0.2, workdir=work)
    split(1, test_fraction=0.2, workdir=work)
    ours, expected = ({p.relative_to(root): c for p, c in snapshot(root).items()} for root in (work, whole))
    assert ours == expected


def test_folds_do_not_change_under_a_training_run(run, work):
    log = work / "nnUNet_results" / NAME / "nnUNetTrainer__nnUNetPlans__3d_fullres" / "fold_0" / "debug.json"
    save_json(log, {})
    before = stamps(work)
    result = run("split", 1, "--workdir", work)
    assert (result.code, str(log.parent) in result.err, stamps(work)) == (1, True, before)

    log.unlink()
    first = split(1, workdir=work)
    save_json(log, {})
    before = stamps(work)
    assert split(1, workdir=work) == first
    with pytest.raises(InputError, match="trained on the present folds"):
        split(1, test_fraction=0.2, workdir=work)
    assert stamps(work) == before


def test_converting_again_keeps_the_split(converted, work, raw, tmp_path, caplog):
    result = split(1, test_fraction=0.2, workdir=work)
    before = snapshot(work)
    assert convert(converted / "scans", 1, workdir=work).test_cases == result.test_cases
    assert snapshot(work) == before

    follow_up = f"{result.test_cases[0][:-3]}007"
    for case in (follow_up, gli(50)):
        write_case(tmp_path / "more", case)
    grown = convert([converted / "scans", tmp_path / "more"], 1, workdir=work)
    assert set(grown.test_cases) == cases_in(raw / "labelsTs") == {*result.test_cases, follow_up}
    assert "Run `nnunet-ext split` again" in caplog.text
    assert training_cases(split(1, test_fraction=0.2, workdir=work)) == {*training_cases(result), gli(50)}


def test_a_damaged_or_empty_case_is_dealt_without_a_subtype(work, raw):
    image = raw / "imagesTr" / f"{gli(7)}_0002.nii.gz"
    sound = image.read_bytes()
    image.write_bytes(sound[:500])
    save(raw / "labelsTr" / f"{gli(8)}.nii.gz", np.zeros(scan(0).shape, np.uint8))
    result = split(1, workdir=work)
    assert [problem.where for problem in result.problems] == [image]
    assert result.no_subtype == {gli(7): "unreadable", gli(8): "empty"}
    assert (result.subtypes[gli(8)], training_cases(result)) == (None, set(CASES))
    image.write_bytes(sound)
    assert split(1, workdir=work).no_subtype == {gli(8): "empty"}


def test_a_data_set_from_elsewhere(work, raw, tmp_path):
    for name in ("manifest.json", "splits_final.json"):
        (raw / name).unlink()
    description = {"channel_names": dict.fromkeys("0123", "zscore"), "labels": {"background": 0, "lump": 2}}
    save_json(raw / "dataset.json", description | {"file_ending": ".nii.gz", "numTraining": 21})
    for path in list(raw.rglob("BraTS*")):
        if gli(9) in path.name:
            shutil.copy(path, path.with_name(path.name.replace(gli(9), "P99-000")))
        path.rename(path.with_name(path.name.replace("BraTS-GLI-", "P")))
    with pytest.raises(UsageError, match="--task"):
        split(1, workdir=work)
    (tmp_path / "own.toml").write_text("based_on = 'brats2023-gli'\ncase_ids = { '(P\\d+)-\\d+' = '\\1' }")
    result = split(1, test_fraction=0.2, task=tmp_path / "own.toml", workdir=work)
    parts = [*result.folds, result.test_cases]
    assert sum(len(patients_of(part)) for part in parts) == 16
    assert any({"P00009-000", "P99-000"} <= set(part) for part in parts)
    changed = {"file_ending": ".nii.gz", "numTraining": 21 - len(result.test_cases)}
    assert load_json(raw / "dataset.json") == description | changed


def test_what_would_lose_or_change_a_users_files_is_refused(work, raw, tmp_path):
    shutil.copytree(raw / "imagesTr", raw / "imagesTs")
    before = stamps(work)
    with pytest.raises(InputError, match="is in the way"):
        split(1, test_fraction=0.2, workdir=work)
    assert stamps(work) == before
    shutil.rmtree(raw / "imagesTs")
    (raw / "imagesTr").symlink_to((raw / "imagesTr").rename(tmp_path / "shared"))
    with pytest.raises(InputError, match="is a link"):
        split(1, test_fraction=0.2, workdir=work)
    assert cases_in(tmp_path / "shared") == set(CASES)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([2], 1, "has no data set 2"),
        ([1, "--test-fraction", 20], 2, "out of range"),
        ([1, "--test-fraction", "nan"], 2, "out of range"),
        ([1, "--test-fraction", 0.99], 1, "fewer than two patients"),
    ],
)
def test_wrong_arguments_change_nothing(run, work, arguments, code, message):
    before = stamps(work)
    result = run("split", *arguments, "--workdir", work)
    assert (result.code, message in result.err, stamps(work)) == (code, True, before)


STOCK = """
import json, sys, torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as stock
from nnunetv2.run.run_training import get_trainer_from_args
from nnunet_ext.dataset_conversion import split

if __name__ == "__main__":
    stock.extract_fingerprints([1], num_processes=1)
    stock.plan_experiments([1])
    stock.preprocess([1], configurations=["3d_fullres"], num_processes=[1])
    split(1, test_fraction=0.2)
    stock.extract_fingerprints([1], num_processes=1, check_dataset_integrity=True)
    stock.plan_experiments([1])
    folds = [*range(5), "all"]
    trainers = [get_trainer_from_args("1", "3d_fullres", fold, device=torch.device("cpu")) for fold in folds]
    with open(sys.argv[1], "w") as file:
        json.dump([trainer.do_split() for trainer in trainers], file)
"""


@pytest.mark.slow
def test_stock_nnunet_trains_on_the_folds(work, tmp_path):
    (tmp_path / "stock.py").write_text(STOCK)
    folders = {name: str(work / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    command = [sys.executable, tmp_path / "stock.py", tmp_path / "used.json"]
    subprocess.run(command, env=os.environ | folders, check=True)
    *folds, (everything, _) = load_json(tmp_path / "used.json")
    result = split(1, test_fraction=0.2, workdir=work)
    assert [validation for _, validation in folds] == result.folds
    assert set(everything) == training_cases(result) == set(CASES) - set(result.test_cases)
    assert all(set(training) == set(everything) - set(validation) for training, validation in folds)
