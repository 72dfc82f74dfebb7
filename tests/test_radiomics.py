import contextlib
import csv
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from helpers import LPS, ORIENTATIONS, gli, load, load_as_lps, save, save_case, tumour
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import integers, sampled_from
from radiomics_reference import (
    MEN_RT,
    ONE_SEQUENCE,
    SETTINGS,
    generate_lesions,
    random_case,
    read_stored_features,
    run_pyradiomics,
)

from nnunet_ext.cohorts import find_cases
from nnunet_ext.errors import InputError
from nnunet_ext.postprocessing.radiomics import NoLesion, lesion_features, radiomics
from nnunet_ext.tasks import Task, builtin_tasks, get_task
from nnunet_ext.volumes import Grid, Volume, read_volume

LESIONS = dict(generate_lesions())


def volume(data, spacing=(1, 1, 1), orientation=None):
    image = nibabel.Nifti1Image(data, LPS @ np.diag([*spacing, 1]))
    image = image if orientation is None else image.as_reoriented(orientation)
    return Volume(np.asarray(image.dataobj), Grid(Path("made-up.nii.gz"), image.header))


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    # pyradiomics' own rounding reaches 1e-9 in features that are nearly 0.
    assert ours == pytest.approx(theirs, rel=1e-6, abs=1e-9)


def measure(scan, mask, spacing=(1, 1, 1), task=ONE_SEQUENCE, preset="default"):
    return lesion_features({"t1c": volume(scan, spacing)}, volume(mask, spacing), task, preset)


def read_rows(path):
    with path.open(newline="") as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def stored_features():
    return read_stored_features()


def assert_equal_to_stored(actual, lesion_id, stored_features):
    actual, expected = dict(actual), dict(stored_features[lesion_id])
    if lesion_id.startswith("smallest"):
        # These are square roots of numbers that are 0 but for rounding.
        for name in ("shape_Flatness", "shape_LeastAxisLength", "t1c_glcm_MCC"):
            assert actual.pop(name) == pytest.approx(expected.pop(name), abs=1e-6)
    assert_equal(actual, expected)


@pytest.mark.parametrize(("lesion_id", "lesion"), LESIONS.items(), ids=LESIONS)
def test_lesion_features_synthetic_lesion_equals_stored_pyradiomics(lesion_id, lesion, stored_features):
    actual = measure(lesion.scan, lesion.mask, lesion.spacing, lesion.task, lesion.preset)
    assert_equal_to_stored(actual, lesion_id, stored_features)


@pytest.mark.reference
@pytest.mark.parametrize(("lesion_id", "lesion"), LESIONS.items(), ids=LESIONS)
def test_stored_features_synthetic_lesion_equals_live_pyradiomics(lesion_id, lesion, stored_features):
    assert_equal_to_stored(lesion.run_pyradiomics(), lesion_id, stored_features)


@pytest.mark.reference
@pytest.mark.parametrize("preset", SETTINGS)
def test_lesion_features_real_cases_equal_live_pyradiomics(real_data, preset):
    task = get_task("brats2023-gli")
    labelled = [case for case in find_cases(real_data / "native") if case.mask()]
    assert labelled
    for case in labelled:
        scans = {sequence: load_as_lps(case.image(sequence).path) for sequence in task.sequences}
        images = {sequence: case.read_image(sequence) for sequence in task.sequences}
        actual = lesion_features(images, read_volume(case.mask().path), task, preset)
        assert len(actual) == 386
        assert_equal(actual, run_pyradiomics(scans, load_as_lps(case.mask().path), (1, 1, 1), preset))


def test_a_box_has_the_features_that_arithmetic_gives():
    scan = random_case(0)[0]
    mask = np.zeros(scan.shape, np.uint8)
    mask[2:11, 3:8, 4:6], mask[3:5, 4:6, 4] = 1, 2
    mask[20:23, 15:18, 10:13] = 1  # a smaller lesion, which plays no part
    features = measure(scan, mask, (1, 2, 3))
    scores = 100 * (scan[2:11, 3:8, 4:6] - scan.mean()) / scan.std(ddof=1)
    expected = {
        "shape_VoxelVolume": 9 * 10 * 6,
        "shape_MajorAxisLength": 4 * np.std(np.arange(5) * 2),
        "shape_Maximum2DDiameterSlice": np.hypot(8, 10),
        "shape_Maximum2DDiameterColumn": np.hypot(8, 6),
        "shape_Maximum2DDiameterRow": np.hypot(10, 3),
        "t1c_firstorder_Median": np.median(scores),
        "t1c_firstorder_TotalEnergy": 6 * ((scores + 300) ** 2).sum(),
    }
    assert len(features) == 14 + 93
    assert {name: features[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("task", [ONE_SEQUENCE, MEN_RT], ids=["as stored", "resampled"])
def test_orientation_changes_nothing(task):
    (scan, mask), spacing = random_case(3, (15, 12, 9)), (0.7, 1.1, 2)
    expected = measure(scan, mask, spacing, task)
    for of_scan, of_mask in zip(ORIENTATIONS, ORIENTATIONS[7:] + ORIENTATIONS[:7], strict=True):
        found = lesion_features({"t1c": volume(scan, spacing, of_scan)}, volume(mask, spacing, of_mask), task)
        assert found == pytest.approx(expected, rel=1e-9)


def test_orientation_does_not_choose_between_equal_lesions():
    scan = random_case(0)[0]
    mask = np.zeros(scan.shape, np.uint8)
    mask[1:4, 15:18, 1:4] = mask[15:18, 1:4, 10:13] = 1
    means = {
        lesion_features({"t1c": volume(scan)}, volume(mask, orientation=turn), ONE_SEQUENCE)[
            "t1c_firstorder_Mean"
        ]
        for turn in ORIENTATIONS[::5]
    }
    assert len(means) == 1


@given(arrays(np.uint8, (3, 3, 3), elements=integers(0, 1)), integers(0, 99), sampled_from([0.3, 0.6, 1, 2]))
def test_features_are_finite_or_else_there_is_no_lesion(block, seed, side):
    scan = np.random.default_rng(seed).integers(0, 3, (5, 5, 5)).astype(np.int16)
    for preset in SETTINGS:
        with contextlib.suppress(NoLesion), np.errstate(all="raise", under="ignore"):
            features = measure(scan, np.pad(block, 1), (side,) * 3, MEN_RT, preset)
            assert np.isfinite(list(features.values())).all()


@pytest.mark.parametrize(
    ("voxels", "reason"),
    [
        (np.s_[:0], "empty"),
        (np.s_[3, 3, 3], "one voxel"),
        (np.s_[3, 2:9, 3], "line"),
        ((range(5), range(5), range(5)), "line"),
        (np.s_[20:24, 2:6, 2:6], "constant intensity"),
    ],
)
def test_a_degenerate_lesion_gives_its_reason(voxels, reason):
    scan = random_case(0)[0]
    scan[20:] = 7
    mask = np.zeros(scan.shape, np.uint8)
    mask[voxels] = 1
    with pytest.raises(NoLesion, match=f"^{reason}$"):
        measure(scan, mask)


def test_a_lesion_past_the_limits_is_refused():
    scan, mask = random_case(0)
    with pytest.raises(NoLesion, match="too large"):
        measure(scan, mask, (1000, 1000, 1000), MEN_RT)
    blank = np.zeros((240, 240, 155), np.int16)
    blank[:12, :12, :12] = np.arange(12**3).reshape(12, 12, 12)
    with pytest.raises(NoLesion, match="too many grey levels"):
        measure(blank, (blank > 0).astype(np.uint8))


def test_a_nan_anywhere_in_a_scan_is_an_error():
    scan, mask = random_case(1)
    scan[-1, -1, -1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        measure(scan, mask)


def test_only_the_papers_tasks_resample(tmp_path):
    spacings = {
        name: task.radiomics_spacing for name, task in builtin_tasks().items() if task.radiomics_spacing
    }
    assert spacings == {"brats2024-men-rt": 0.9375, "brats2024-met": 1}
    # A user's task that was stored before the key existed must still equal its TOML file.
    (tmp_path / "own.toml").write_text('based_on = "brats2024-met"')
    own = get_task(tmp_path / "own.toml")
    assert Task.model_validate(own.model_dump(exclude={"radiomics_spacing"})) == own


@pytest.fixture
def cohort(tmp_path):
    save_case(tmp_path / "scans", gli(1), mask=tumour())
    save_case(tmp_path / "scans", gli(2), mask=tumour() * 0)
    save_case(tmp_path / "scans", gli(3))
    return tmp_path / "scans"


def test_the_command_writes_a_row_for_each_labelled_case(run, cohort, tmp_path):
    save_case(cohort, gli(4), mask=tumour())[0].write_bytes(b"damaged")
    result = run("radiomics", cohort, "-o", tmp_path / "features.csv")
    assert result.code == 1
    assert f"error: {gli(4)}" in result.err
    assert f"for want of a mask: {gli(3)}" in result.err
    rows = read_rows(tmp_path / "features.csv")
    assert {case: row.pop("no_subtype") for case, row in rows.items()} == {gli(1): "", gli(2): "empty"}
    assert len(rows[gli(1)]) == 386
    assert float(rows[gli(1)]["shape_VoxelVolume"]) == np.count_nonzero(tumour())
    assert set(rows[gli(2)].values()) == {""}


def test_other_masks_replace_the_cases_own(cohort, tmp_path):
    for case in (gli(2), gli(9)):
        save(tmp_path / "predicted" / f"{case}.nii.gz", tumour(snfh=0), orientation=ORIENTATIONS[13])
    result = radiomics(cohort, masks=tmp_path / "predicted")
    assert {case: found["shape_VoxelVolume"] for case, found in result.features.items()} == {
        gli(2): 6 * 7 * 5
    }
    assert [problem.case for problem in result.problems] == [gli(9)]


def test_a_stray_file_beside_the_scans_is_no_failed_case(tmp_path):
    save_case(tmp_path, "ann", ("_t1c", "_mask"), tumour(1, 1, 1))
    save(tmp_path / "ann" / "localizer.nii.gz", tumour())
    result = radiomics(tmp_path, task=MEN_RT)
    assert (list(result.features), result.problems) == (["ann"], [])


def test_unknown_ids_need_a_task(run, tmp_path):
    save_case(tmp_path / "scans", "ann", mask=tumour())
    command = ["radiomics", tmp_path / "scans", "-o", tmp_path / "features.csv"]
    result = run(*command)
    assert (result.code, "--task" in result.err) == (2, True)
    assert run(*command, "--task", "brats2023-gli").code == 0


@pytest.mark.reference
@pytest.mark.parametrize("preset", SETTINGS)
def test_both_engines_give_one_table(tmp_path, preset):
    case, affine = "BraTS-MEN-RT-0001-1", LPS @ np.diag([0.7, 0.8, 2, 1])
    for name, data in zip(("t1c", "gtv"), random_case(4), strict=True):
        save(tmp_path / f"{case}_{name}.nii.gz", data, affine, ORIENTATIONS[29])
    ours, theirs = (radiomics(tmp_path, preset=preset, engine=name) for name in ("builtin", "pyradiomics"))
    assert ours.task == MEN_RT
    assert_equal(ours.features[case], theirs.features[case])


@pytest.mark.reference
def test_pyradiomics_takes_a_parameter_file(run, cohort, tmp_path):
    file, table = tmp_path / "own.yaml", tmp_path / "features.csv"
    file.write_text("imageType: {Original: {}, Square: {}}\nfeatureClass: {firstorder: [Mean]}\n")
    command = ["radiomics", cohort, "-o", table, "--parameters", file]
    assert run(*command).code == 2
    assert run(*command, "--engine", "pyradiomics").code == 0
    row = read_rows(table)[gli(1)]
    assert (len(row), "t2f_square_firstorder_Mean" in row) == (9, True)
    scan = load(cohort / gli(1) / f"{gli(1)}-t1c.nii.gz")
    assert float(row["t1c_firstorder_Mean"]) == pytest.approx(scan[tumour() > 0].mean())

    file.write_text("setting: {binWidht: 5}\n")
    result = run(*command, "--engine", "pyradiomics")
    assert (result.code, "binWidht" in result.err) == (1, True)


@pytest.mark.reference
def test_pyradiomics_engine_rejected_lesion_gives_no_subtype(cohort, tmp_path):
    (tmp_path / "own.yaml").write_text("setting: {minimumROISize: 100000}\n")
    result = radiomics(cohort, engine="pyradiomics", parameters=tmp_path / "own.yaml")
    assert (result.features, result.problems) == ({}, [])
    assert "too small" in result.no_subtype[gli(1)]


@pytest.mark.parametrize(
    ("interpreter", "cause"),
    [("", "is not set"), ("missing/python", "No such file"), (sys.executable, "No module named 'radiomics'")],
    ids=["unset", "missing", "without pyradiomics"],
)
def test_pyradiomics_engine_unusable_interpreter_prints_install_command(
    run, cohort, tmp_path, monkeypatch, interpreter, cause
):
    monkeypatch.setenv("NNUNET_EXT_PYRADIOMICS_PYTHON", interpreter)
    command = ["radiomics", cohort, "-o", tmp_path / "features.csv"]
    assert run(*command).code == 0
    result = run(*command, "--engine", "pyradiomics")
    (line,) = result.err.splitlines()
    assert result.code == 2
    assert cause in line
    assert "--no-build-isolation pyradiomics==3.0.1" in line


def test_pyradiomics_engine_killed_subprocess_fails_only_its_case(cohort, tmp_path, monkeypatch):
    interpreter = tmp_path / "python"
    # Accepts the validation request, which has no arrays, and is killed by any case.
    interpreter.write_text('#!/bin/sh\n[ "$(wc -c)" -lt 100 ] || kill -KILL $$\necho "{}"\n')
    interpreter.chmod(0o755)
    monkeypatch.setenv("NNUNET_EXT_PYRADIOMICS_PYTHON", str(interpreter))
    result = radiomics(cohort, engine="pyradiomics")
    (problem,) = result.problems
    assert (problem.case, problem.cause) == (gli(1), "pyradiomics failed (no response, exit code -9)")
    assert result.no_subtype == {gli(2): "empty"}
