"""One invalid file or name fails at most its own case."""

import os

import pytest
from helpers import NAMES_2021, gli, save, save_case, scan, tumour

from nnunet_ext.dataset_conversion import check

TASK = "brats2023-gli"


def list_labels(workdir):
    return sorted(path.name.removesuffix(".nii.gz") for path in workdir.glob("nnUNet_raw/*/labelsTr/*"))


def test_convert_misnamed_mask_is_named_and_the_rest_converts(tmp_path, run):
    source = tmp_path / "scans"
    save_case(source, "BraTS20_Training_354", NAMES_2021, tumour(et=4), ".nii")
    mask_path = save_case(source, "BraTS20_Training_355", NAMES_2021, tumour(et=4), ".nii")[-1]
    mask_path = mask_path.rename(mask_path.with_name("W39_1998.09.19_Segm.nii"))
    result = run("convert", source, "--dataset-id", 1, "--workdir", tmp_path)
    assert (result.code, list_labels(tmp_path)) == (0, ["BraTS20_Training_354"])
    assert str(mask_path) in result.err


@pytest.mark.parametrize("name", ["atlas_t1", "old/x_seg"])
def test_convert_unrelated_file_fails_alone(tmp_path, run, name):
    save_case(tmp_path / "scans", gli(1), mask=tumour())
    save(tmp_path / "scans" / f"{name}.nii.gz", scan(0))
    result = run("convert", tmp_path / "scans", "--dataset-id", 1, "--workdir", tmp_path)
    assert (result.code, list_labels(tmp_path)) == (1, [gli(1)])


@pytest.mark.parametrize(
    ("case_id", "cause"),
    [("x" * 232, "has a case ID of 232 bytes"), (os.fsdecode(b"M\xfcller"), "is not valid UTF-8")],
    ids=["long", "latin-1"],
)
def test_commands_unusable_id_fails_alone(tmp_path, run, case_id, cause):
    source = tmp_path / "scans"
    save_case(source, "P1", mask=tumour())
    for path in save_case(source, "P2", mask=tumour()):
        path.rename(source / path.name.replace("P2", case_id))
    for command in (
        ["check", source, "--table", tmp_path / "cases.csv"],
        ["convert", source, "--dataset-id", 1, "--workdir", tmp_path],
        ["evaluate", source, source, "-o", tmp_path / "scores"],
    ):
        result = run(*command, "--task", TASK)
        assert (result.code, cause in result.err, "1 case failed" in result.err) == (1, True, True)
    assert list_labels(tmp_path) == ["P1"]


def test_convert_latin_1_name_outside_the_id_converts(tmp_path, run):
    names = (os.fsdecode(b"_t1_sch\xe4del"), "_t1c", "_t2", "_flair", "_seg")
    save_case(tmp_path / "scans", "P1", names, tumour())
    for _ in range(2):
        assert (
            run("convert", tmp_path / "scans", "--task", TASK, "--dataset-id", 1, "--workdir", tmp_path).code
            == 0
        )
    assert list_labels(tmp_path) == ["P1"]


def test_check_directory_with_most_cases_as_patient_warns(tmp_path):
    for index in range(5):
        save(tmp_path / "site" / f"P{index}" / "t1c.nii.gz", scan(index))
    assert "are 5 cases of the one patient SITE" in check(tmp_path).warnings[0].cause
