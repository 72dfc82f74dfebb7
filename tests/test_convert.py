import shutil

import nibabel
import numpy as np
import pytest
from helpers import (
    LPS,
    NAMES_2021,
    ORIENTATIONS,
    SHAPE,
    gli,
    load,
    load_as_lps,
    load_json,
    save,
    save_case,
    scan,
    snapshot,
    tumour,
)
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.dataset_conversion import convert
from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.folds import patient_folds


@pytest.fixture
def source(tmp_path):
    return tmp_path / "my scans"


@pytest.fixture
def converted(source, tmp_path):
    return lambda **options: convert(source, 1, workdir=tmp_path / "work", **options)


def test_a_workspace_inside_the_source_is_not_taken_for_more_scans(source, tmp_path):
    save_case(source, gli(1), mask=tumour())
    for _ in range(2):
        result = convert(source, 1, workdir=source / "work")
        assert (result.training_cases, result.problems) == ([gli(1)], [])
    assert convert(source / "work", 1, workdir=tmp_path / "other").training_cases == [gli(1)]


def test_an_interpolated_mask_is_told_as_such(source, converted):
    save_case(source, gli(0), mask=tumour())
    save_case(source, gli(1), mask=tumour() * np.random.default_rng(0).random(SHAPE, np.float32))
    (problem,) = converted().problems
    assert (problem.case, "nearest neighbour" in problem.remedy) == (gli(1), True)


def test_two_editions_merge_by_meaning(source, converted):
    old = save_case(source / "HGG", "Brats18_CBICA_AAB_1", NAMES_2021, tumour(et=4))
    new = save_case(source, gli(1), mask=tumour(et=3).astype(np.float32))
    before = snapshot(source)
    folder = converted().folder

    for case, paths in [("Brats18_CBICA_AAB_1", old), (gli(1), new)]:
        assert np.array_equal(load(folder / "labelsTr" / f"{case}.nii.gz"), tumour(et=3))
        for channel in range(4):
            assert (folder / "imagesTr" / f"{case}_000{channel}.nii.gz").read_bytes() == before[
                paths[channel]
            ]
    description = load_json(folder / "dataset.json")
    assert description["labels"] == {"background": 0, "NETC": 1, "SNFH": 2, "ET": 3}
    assert description["channel_names"] == {"0": "t1n", "1": "t1c", "2": "t2w", "3": "t2f"}
    assert description["overwrite_image_reader_writer"].endswith("WithReorient")
    assert snapshot(source) == before


def test_a_patient_stays_in_one_fold_across_timepoints_and_editions(source, converted):
    patients = [
        {gli(1, 0), gli(1, 1), "BraTS2021_00001"},
        {"Brats17_TCIA_101_1", "Brats18_TCIA09_101_1", "BraTS19_TCIA09_101_1"},
        {"Brats18_CBICA_AAB_1", "BraTS19_CBICA_AAB_1"},
        {"Brats18_2013_1_1"},
        {"BraTS20_Training_001"},
    ]
    for case in set.union(*patients):
        save_case(source, case, NAMES_2021, tumour(et=3 if "GLI" in case else 4))
    splits = load_json(converted().folder / "splits_final.json")
    assert sorted(split["val"] for split in splits) == sorted(map(sorted, patients))
    assert all(set(split["train"]) == set.union(*patients) - set(split["val"]) for split in splits)


@given(st.dictionaries(st.text(max_size=3), st.sampled_from("abcdefghi"), min_size=1))
def test_folds_partition_the_cases_and_never_part_a_patient(patients):
    folds = patient_folds(patients)
    assert sorted(case for fold in folds for case in fold) == sorted(patients)
    assert sum(len({patients[case] for case in fold}) for fold in folds) == len(set(patients.values()))
    assert len(folds) == min(5, len(set(patients.values())))
    assert folds == patient_folds(dict(reversed(patients.items())))


def test_sequences_stored_in_other_orientations_end_on_one_grid(source, converted):
    paths = save_case(source, gli(1), mask=tumour())
    originals = [load(path) for path in paths]
    for path, data, orientation in zip(paths, originals, ORIENTATIONS[5::9], strict=True):
        save(path, data, orientation=orientation)
    outputs = sorted(converted().folder.glob("*Tr/*"))
    assert len({nibabel.load(path).affine.tobytes() for path in outputs}) == 1
    assert all(np.array_equal(load_as_lps(path), data) for path, data in zip(outputs, originals, strict=True))


@pytest.mark.parametrize(
    "names",
    [
        ("_T1.NII.GZ", "_T1CE.NII.GZ", "_T2.NII.GZ", "_FLAIR.NII.GZ", "_SEG.NII.GZ"),
        (" t1w.nii", " T1_Gd.nii", " t2w.nii", " T2_FLAIR.nii", " seg.nii"),
    ],
)
def test_sequences_are_matched_by_name_however_spelt(source, converted, names):
    paths = save_case(source, gli(1), names, tumour(), ending="")
    (source / gli(1) / f"._{gli(1)}-t1n.nii.gz").write_bytes(b"resource fork")
    result = converted()
    assert not result.problems
    for output, path in zip(sorted(result.folder.glob("*Tr/*")), paths, strict=True):
        assert np.array_equal(load(output), load(path))


def test_a_case_without_a_mask_becomes_a_test_image(source, converted):
    save_case(source, gli(1), mask=tumour())
    save_case(source, gli(2))
    result = converted()
    assert (result.training_cases, result.test_cases) == ([gli(1)], [gli(2)])
    assert len(list(result.folder.glob(f"imagesTs/{gli(2)}_000?.nii.gz"))) == 4


def test_a_cohort_whose_masks_go_unrecognised_gets_a_warning(source, converted):
    save_case(source, gli(1), ("-t1n", "-t1c", "-t2w", "-t2f", "-mask"), tumour())
    assert [warning.cause for warning in converted().warnings] == ["has no mask to train on"]


def test_unknown_ids_need_a_task(source, converted):
    save_case(source, "patient 7", NAMES_2021, tumour(et=4))
    with pytest.raises(UsageError, match="--task"):
        converted()
    assert np.array_equal(load(converted(task="brats2021").folder / "labelsTr/patient 7.nii.gz"), tumour())


def _with_voxel(data, value):
    data = data.astype(np.float32)
    data[0, 0, 0] = value
    return data


FAULTS = {
    "has no t1c image": lambda paths: paths[1].unlink(),
    "is blank": lambda paths: save(paths[2], np.zeros(SHAPE, np.int16)),
    "1 NaN or infinite": lambda paths: save(paths[2], _with_voxel(scan(0), np.nan)),
    "is the same image as": lambda paths: shutil.copy(paths[0], paths[1]),
    "damaged": lambda paths: paths[3].write_bytes(paths[3].read_bytes()[:2000]),
    "239.0 mm away": lambda paths: save(paths[2], scan(0), np.diag([-1, -1, 1, 1])),
    "10x10x10 voxels": lambda paths: save(paths[4], np.zeros((10, 10, 10), np.uint8), LPS),
    "looks like brats2021": lambda paths: save(paths[4], tumour(et=4)),
    "holds 1.5 (1 voxels)": lambda paths: save(paths[4], _with_voxel(tumour(), 1.5)),
    "each claims to be the case's t2f": lambda paths: save(
        paths[0].with_name(f"{gli(2)}_flair.nii"), scan(9)
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_case_is_reported_and_the_others_convert(source, tmp_path, run, cause):
    save_case(source, gli(1), mask=tumour())
    FAULTS[cause](save_case(source, gli(2), mask=tumour()))
    result = run("convert", source, "--dataset-id", 1, "--workdir", tmp_path)
    assert result.code == 1
    assert f"error: {gli(2)}: {source}" in result.err
    assert cause in result.err
    assert {path.name[:19] for path in tmp_path.glob("nnUNet_raw/*/*/*")} == {gli(1)}


def test_labels_that_are_nearly_whole_are_rounded(source, converted):
    save_case(source, gli(1), mask=tumour().astype(np.float32) * 0.99999)
    assert np.array_equal(load(converted().folder / "labelsTr" / f"{gli(1)}.nii.gz"), tumour())


def test_a_rerun_converts_only_what_is_new_or_changed(source, converted):
    save_case(source, gli(1), mask=tumour())
    save_case(source, gli(2))
    folder = converted().folder
    untouched = folder / "labelsTr" / f"{gli(1)}.nii.gz"
    written_at = untouched.stat().st_mtime_ns

    save_case(source, gli(2), mask=tumour())
    assert converted().training_cases == [gli(1), gli(2)]
    assert untouched.stat().st_mtime_ns == written_at
    assert not list(folder.glob("imagesTs/*"))
    assert load_json(folder / "dataset.json")["numTraining"] == 2


def test_a_data_set_is_never_replaced_by_another(source, converted, tmp_path):
    save_case(source, gli(1), mask=tumour())
    converted()
    before = snapshot(tmp_path / "work")
    save_case(tmp_path / "other", gli(2), mask=tumour())
    with pytest.raises(InputError, match="already has this ID"):
        convert(tmp_path / "other", 1, workdir=tmp_path / "work")
    assert snapshot(tmp_path / "work") == before


def test_folds_do_not_change_under_trained_models(source, converted, tmp_path):
    save_case(source, gli(1), mask=tumour())
    (tmp_path / "work" / "nnUNet_results" / converted().folder.name).mkdir(parents=True)
    save_case(source, gli(2))
    assert converted().test_cases == [gli(2)]

    before = snapshot(tmp_path / "work")
    save_case(source, gli(3), mask=tumour())
    with pytest.raises(InputError, match="made from other training cases"):
        converted()
    assert snapshot(tmp_path / "work") == before


def test_the_real_cohort_converts_with_every_voxel_keeping_its_meaning(real_data, tmp_path):
    result = convert(real_data / "cohort_2mm", 1, workdir=tmp_path)
    assert (len(result.training_cases), result.problems) == (44, [])
    for path in (real_data / "cohort_2mm").rglob("*seg.nii.gz"):
        original = load(path)
        expected = np.where(original == 4, 3, original)
        assert np.array_equal(load(result.folder / "labelsTr" / f"{path.parent.name}.nii.gz"), expected)
