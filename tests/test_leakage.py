import csv

import numpy as np
import openpyxl
import pytest
from helpers import LPS, NAMES_2021, ORIENTATIONS, gli, load, load_json, save, save_case, scan, tumour
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_ext.dataset_conversion import check, convert
from nnunet_ext.dataset_conversion.duplicate_detection import fingerprint, same_scans
from nnunet_ext.dataset_conversion.mapping_tables import listed_for_training
from nnunet_ext.errors import InputError
from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task

UPENN_NAMES = ("_T1", "_T1GD", "_T2", "_FLAIR", "_segm")


def upenn(number, visit=11):
    return f"UPENN-GBM-{number:05d}_{visit}"


def copy_as_upenn(paths, folder, case):
    """The same scan under another name, rescaled and in another orientation."""
    for path, name in zip(paths, UPENN_NAMES, strict=False):
        data = tumour(et=4) if name == "_segm" else load(path).astype(np.float32) * 0.37 + 5
        save(folder / f"{case}{name}.nii.gz", data, orientation=ORIENTATIONS[21])


def test_one_scan_under_two_names_stays_in_one_fold(tmp_path):
    cases = [save_case(tmp_path / "scans", gli(number), mask=tumour()) for number in range(5)]
    copy_as_upenn(cases[2], tmp_path / "scans", upenn(1))
    save_case(tmp_path / "scans", upenn(1, 21), UPENN_NAMES, tumour(et=4))
    for _ in range(2):
        result = convert(tmp_path / "scans", 1, workdir=tmp_path)
        assert [gli(2), upenn(1), upenn(1, 21)] in [
            s["val"] for s in load_json(result.folder / "splits_final.json")
        ]
        assert [(w.case, w.cause) for w in result.warnings] == [(upenn(1), f"is the same scan as {gli(2)}")]
    assert check(tmp_path / "scans").warnings == result.warnings


def test_a_training_scan_never_becomes_a_test_image(tmp_path):
    paths = save_case(tmp_path / "scans", gli(1), mask=tumour())
    copy_as_upenn(paths[:4], tmp_path / "scans", upenn(1))
    save_case(tmp_path / "scans", gli(1, 1))
    result = convert(tmp_path / "scans", 1, workdir=tmp_path)
    assert list(result.left_out) == [upenn(1)]
    assert not list(result.folder.rglob("UPENN*"))
    assert [(w.case, w.remedy) for w in result.warnings] == [
        (gli(1, 1), "Do not count it as an independent test")
    ]


@pytest.mark.parametrize("form", ["ID", "name", "folder"])
def test_overlap_with_a_data_set_is_found_by_content_and_by_name(tmp_path, run, form):
    paths = save_case(tmp_path / "brats", gli(1), mask=tumour())
    trained_on = convert(tmp_path / "brats", 1, workdir=tmp_path).folder
    external = tmp_path / "external"
    copy_as_upenn(paths, external, upenn(1))
    for case in (upenn(1, 21), upenn(2), "BraTS2021_00001"):
        save_case(external, case, UPENN_NAMES, tumour(et=4))
    other = {"ID": 1, "name": trained_on.name, "folder": tmp_path / "brats"}[form]
    result = run("convert", external, "--dataset-id", 2, "--exclude-overlap", other, "--workdir", tmp_path)
    assert result.code == 0
    assert f"{upenn(1)} is the same scan as {gli(1)}" in result.out
    assert {path.name[:18] for path in tmp_path.glob("nnUNet_raw/Dataset002*/*/*")} == {upenn(2)}


def test_a_cohort_with_no_independent_case_is_an_error(tmp_path):
    copy_as_upenn(save_case(tmp_path / "brats", gli(1), mask=tumour()), tmp_path / "external", upenn(1))
    with pytest.raises(InputError, match="leaves no independent case"):
        convert(tmp_path / "external", 1, exclude_overlap=tmp_path / "brats", workdir=tmp_path)
    assert not list(tmp_path.glob("nnUNet_raw/*"))


def test_the_tcia_workbook_rules_out_training_patients_only(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("TCIA")
    sheet.append(["BraTS2021 ID", "PatientID on TCIA Radiology Portal", "Segmentation (Task 1) Cohort"])
    sheet.append(["BraTS2021_00131", upenn(1), "Training"])
    sheet.append(["BraTS2021_00132", upenn(2), "Validation"])
    book.save(tmp_path / "mapping.xlsx")
    for case in (upenn(1), upenn(1, 21), upenn(2), upenn(3)):
        save_case(tmp_path / "upenn", case, UPENN_NAMES, tumour(et=4))
    result = convert(tmp_path / "upenn", 1, exclude_overlap=tmp_path / "mapping.xlsx", workdir=tmp_path)
    assert result.training_cases == [upenn(2), upenn(3)]
    assert list(load_json(result.folder / "manifest.json")["left_out"]) == [upenn(1), upenn(1, 21)]


def test_a_csv_table_keeps_the_brats_side_and_must_match_something(tmp_path):
    table = tmp_path / "mapping.csv"
    table.write_text("BraTS2021;BraTS2018;Local ID\xa0\nBraTS2021_00001;N/A;tcga-02-0006\n", encoding="utf-8")
    save_case(tmp_path / "scans", gli(1), mask=tumour())
    with pytest.raises(InputError, match="lists none of these cases"):
        convert(tmp_path / "scans", 1, exclude_overlap=table, workdir=tmp_path)
    save_case(tmp_path / "scans", "TCGA-02-0006_1996.08.23", NAMES_2021, tumour(et=4))
    assert convert(tmp_path / "scans", 1, exclude_overlap=table, workdir=tmp_path).training_cases == [gli(1)]


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    for seed in range(12):
        write_phantom(folder, str(seed), get_task("brats2023-gli"), seed)
    return {path.parent.name: load(path) for path in folder.rglob("*t1c.nii.gz")}


@given(
    st.integers(0, 11),
    st.permutations(range(3)),
    st.sets(st.integers(0, 2)),
    st.floats(1e-3, 1e3),
    st.integers(0, 9),
)
def test_a_fingerprint_finds_its_own_scan_and_no_other(phantoms, number, axes, flips, scale, margin):
    changed = np.pad(np.flip(phantoms[str(number)].transpose(axes), tuple(flips)) * scale, (margin, 0))
    for case, image in phantoms.items():
        found = list(same_scans({"copy": fingerprint(changed)}, {case: fingerprint(image)}))
        assert bool(found) == (case == str(number))


def test_real_scans_are_recognised_at_half_the_resolution(real_data):
    def fingerprints(folder):
        paths = [
            path for name in ("*t1c.nii.gz", "*t1ce.nii.gz", "*T1GD.nii.gz") for path in folder.rglob(name)
        ]
        return {path.parent.name: fingerprint(load(path)) for path in paths}

    native, reduced = fingerprints(real_data / "native"), fingerprints(real_data / "cohort_2mm")
    assert set(same_scans(reduced, native)) == {(case, case) for case in native.keys() & reduced.keys()}
    assert all(case == first for case, first in same_scans(reduced, reduced))


def test_the_official_table_lists_its_102_tcga_gbm_patients(real_data):
    path = real_data / "mappings" / "BraTS21-17_Mapping.csv"
    with path.open(encoding="utf-8-sig") as file:
        listed = [row[-1] for row in csv.reader(file) if "TCGA-GBM" in row]
    patients = {f"{patient}_2000.01.01": patient for patient in [*listed, "TCGA-99-9999"]}
    assert len(listed_for_training(path, patients)) == len(listed) == 102


def test_a_labelled_test_set_stays_one_less_its_training_patients(tmp_path):
    for seed, (case, part) in enumerate([(gli(1), "Tr"), (gli(2), "Ts"), (gli(1, 1), "Ts")]):
        save(tmp_path / "set" / f"labels{part}" / f"{case}.nii.gz", tumour())
        for channel in range(4):
            save(tmp_path / "set" / f"images{part}" / f"{case}_000{channel}.nii.gz", scan([seed, channel]))
    result = convert(tmp_path / "set", 1, task="brats2023-gli", workdir=tmp_path)
    assert (result.training_cases, result.test_cases, list(result.left_out)) == (
        [gli(1)],
        [gli(2)],
        [gli(1, 1)],
    )
    assert np.array_equal(load(result.folder / "labelsTs" / f"{gli(2)}.nii.gz"), tumour())


def test_bids_sessions_are_one_patient_and_unknown_ids_get_a_warning(tmp_path):
    for case in ("sub-01_ses-1", "sub-01_ses-2", "a", "b"):
        save_case(tmp_path, case, mask=tumour())
    result = check(tmp_path, task="brats2023-gli")
    assert result.patients == 3
    assert [(w.where, w.cause) for w in result.warnings] == [("a, b", "each is taken to be another patient")]


def transform_scan(image, spacing, change):
    """Return a copy of a skull-stripped scan with a changed outline."""
    if change == "rotation":
        return ndimage.rotate(image, 6, axes=(1, 2), reshape=False, order=1)
    if change == "crop":
        margins = (np.array(image.shape) - 128 // spacing) // 2
        return image[tuple(slice(margin, margin + 128 // spacing) for margin in margins)]
    distance = ndimage.distance_transform_cdt(image == 0) * spacing
    skull = np.select([distance <= 8, distance <= 14], [0.2, 2]) * image[image > 0].mean()
    return np.where(image == 0, skull, image).astype(np.float32)


def find_overlap(directory, training_scans, external_scans, spacing):
    """Return the external cases that `exclude_overlap` leaves out, with the training case of each."""
    (directory / "task.toml").write_text('sequences = ["t1c"]\nlabels = { ET = 1 }')
    for name, scans in [("training", training_scans), ("external", external_scans)]:
        for case, image in scans.items():
            save(directory / name / case / f"{case}-t1c.nii", image, LPS @ np.diag([*[spacing] * 3, 1]))
    options = {"task": directory / "task.toml", "exclude_overlap": directory / "training"}
    left_out = convert(directory / "external", 1, workdir=directory, **options).left_out
    return {case: reason.split()[6] for case, reason in left_out.items()}


@pytest.mark.parametrize("change", ["rotation", "skull", "crop"])
def test_exclude_overlap_changed_outline_finds_copies_only(tmp_path, change):
    x, y, z = np.ogrid[-1:1:56j, -1:1:56j, -1:1:40j]
    brain = (x / 0.65) ** 2 + (y / 0.8) ** 2 + (z / 0.85) ** 2 < 1
    textures = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(6, *brain.shape)), (0, 1, 1, 1))
    scans = ((500 + 500 * textures) * brain).astype(np.float32)
    training = {f"case{index}": scans[index] for index in range(4)}
    external = {f"copy{index}": transform_scan(scans[index], 4, change) for index in range(2, 6)}
    assert find_overlap(tmp_path, training, external, 4) == {"copy2": "case2", "copy3": "case3"}


def test_exclude_overlap_real_scans_finds_copies_only(tmp_path, real_data):
    scans = list(map(load, sorted((real_data / "cohort_2mm").rglob("*t1ce.nii.gz"))[:12]))
    training = {f"case{index}": scans[index] for index in range(6)}
    changes = enumerate(["rotation", "skull", "crop"] * 4)
    external = {f"copy{index}": transform_scan(scans[index], 2, change) for index, change in changes}
    assert find_overlap(tmp_path, training, external, 2) == {f"copy{i}": f"case{i}" for i in range(6)}
