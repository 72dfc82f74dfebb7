"""Cropped masks, the ignore label, and advice about label numbers."""

import zipfile

import nibabel
import numpy as np
import pytest
from helpers import LPS, ORIENTATIONS, SHAPE, gli, load, load_json, save, save_case, save_json, scan, tumour
from nibabel.affines import from_matvec

from nnunet_ext.cases.loading import load_case
from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_conversion import check, convert
from nnunet_ext.dataset_json import read_dataset_json
from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate
from nnunet_ext.postprocessing.radiomics import radiomics
from nnunet_ext.submission import submit_zip
from nnunet_ext.tasks import get_task

TASK = get_task("brats2023-gli")
BOX = np.s_[2:12, 3:15, 1:9]
CROPPED_AFFINE = LPS @ from_matvec(np.eye(3), [2, 3, 1])


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("orientation", [None, ORIENTATIONS[21]])
def test_convert_cropped_mask_is_padded(tmp_path, resample, orientation):
    *images, mask = save_case(tmp_path / "scans", gli(1), mask=tumour())
    save(mask, tumour()[BOX], CROPPED_AFFINE, orientation)
    result = convert(tmp_path / "scans", 1, resample=resample, workdir=tmp_path)
    *converted_images, converted_mask = sorted(result.folder.glob("*Tr/*"))
    assert [path.read_bytes() for path in converted_images] == [path.read_bytes() for path in images]
    assert np.array_equal(load(converted_mask), tumour())
    assert np.allclose(nibabel.load(converted_mask).affine, LPS)


def test_convert_resample_cropped_mask_with_other_spacing_keeps_field_of_view(tmp_path):
    mask = save_case(tmp_path / "scans", gli(1), mask=tumour())[-1]
    fine = np.repeat(tumour()[BOX], 2, axis=0)
    save(mask, fine, CROPPED_AFFINE @ np.diag([0.5, 1, 1, 1]))
    paths = sorted(convert(tmp_path / "scans", 1, resample=True, workdir=tmp_path).folder.glob("*Tr/*"))
    assert {load(path).shape for path in paths} == {(39, 24, 16)}
    assert np.array_equal(load(paths[-1])[::2], tumour())


@pytest.mark.parametrize("affine", [LPS, CROPPED_AFFINE @ from_matvec(np.eye(3), [0.5, 0, 0])])
def test_check_cropped_mask_with_stale_or_fractional_origin_fails(tmp_path, affine):
    save(save_case(tmp_path, gli(1), mask=tumour())[-1], tumour()[BOX], affine)
    (problem,) = check(tmp_path).problems
    assert problem.cause.startswith("has 10x12x8 voxels")


@pytest.mark.parametrize("cropped", ["predictions", "references"])
def test_evaluate_cropped_mask_scores_like_full_mask(tmp_path, cropped):
    masks = {"predictions": tumour(), "references": tumour()}
    masks["references" if cropped == "predictions" else "predictions"][15:, 18:, 10:] = 2
    for name, mask in masks.items():
        save(tmp_path / name / f"{gli(1)}.nii.gz", mask)
    expected = evaluate(tmp_path / "predictions", tmp_path / "references", TASK).scores
    save(tmp_path / cropped / f"{gli(1)}.nii.gz", tumour()[BOX], CROPPED_AFFINE)
    assert evaluate(tmp_path / "predictions", tmp_path / "references", TASK).scores == expected


def test_radiomics_and_submit_zip_cropped_mask_is_padded(tmp_path):
    save_case(tmp_path / "scans", gli(1), mask=tumour())
    save(tmp_path / "masks" / f"{gli(1)}.nii.gz", tumour()[BOX], CROPPED_AFFINE)
    features = radiomics(tmp_path / "scans", masks=tmp_path / "masks").features
    assert features[gli(1)] == radiomics(tmp_path / "scans").features[gli(1)]
    submit_zip(tmp_path / "masks", tmp_path / "scans", TASK, tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert np.array_equal(load(archive.extract(f"{gli(1)}.nii.gz", tmp_path)), tumour())


def test_radiomics_repeated_sequence_fails_that_case(tmp_path):
    paths = save_case(tmp_path, gli(1), mask=tumour())
    paths[1].write_bytes(paths[0].read_bytes())
    (problem,) = radiomics(tmp_path).problems
    assert problem.cause.startswith("is the same image as the t1n")


def test_load_case_only_optional_sequences_may_be_absent(tmp_path):
    save_case(tmp_path, gli(1))[2].unlink()
    (case,) = find_cases(tmp_path, TASK)
    assert list(load_case(case, TASK, optional_sequences=["t1c", "t2w"]).images) == ["t1n", "t1c", "t2f"]
    with pytest.raises(InputError, match="has no t2w"):
        load_case(case, TASK, optional_sequences=["t1c"])


def save_sparse_dataset(directory):
    """Write an nnU-Net data set whose enhancing tumour is 4, and whose ignore label is 5."""
    mask = tumour(et=4)
    mask[14:] = 5
    save(directory / "labelsTr" / f"{gli(1)}.nii.gz", mask)
    for channel in range(4):
        image = scan(channel) * (np.arange(SHAPE[0]) < 14)[:, None, None].astype(np.int16)
        save(directory / "imagesTr" / f"{gli(1)}_000{channel}.nii.gz", image)
    labels = {"background": 0, "NCR": 1, "ED": 2, "ET": 4, "ignore": 5}
    save_json(
        directory / "dataset.json", {"channel_names": dict(enumerate(TASK.sequences)), "labels": labels}
    )
    return directory


@pytest.mark.parametrize("regions", [False, True])
def test_convert_ignore_label_is_kept_as_highest_label(tmp_path, regions):
    source = save_sparse_dataset(tmp_path / "source")
    assert not check(source).problems
    for _ in range(2):
        directory = convert(source, 1, regions=regions, workdir=tmp_path).folder
        assert list(load_json(directory / "dataset.json")["labels"].items())[-1] == ("ignore", 4)
        mask = load(directory / "labelsTr" / f"{gli(1)}.nii.gz")
        assert np.array_equal(mask[:14], tumour()[:14])
        assert (mask[14:] == 4).all()


def test_convert_rerun_with_newly_declared_unused_ignore_label_changes_nothing(tmp_path):
    source = save_sparse_dataset(tmp_path / "source")
    mask = load(source / "labelsTr" / f"{gli(1)}.nii.gz")
    save(source / "labelsTr" / f"{gli(1)}.nii.gz", mask * (mask != 5))
    description = load_json(source / "dataset.json")
    labels = {name: number for name, number in description["labels"].items() if name != "ignore"}
    save_json(source / "dataset.json", description | {"labels": labels})
    directory = convert(source, 1, workdir=tmp_path).folder
    expected = [load_json(directory / name) for name in ("dataset.json", "manifest.json")]
    (tmp_path / "nnUNet_results" / directory.name).mkdir(parents=True)

    save_json(source / "dataset.json", description)
    assert not convert(source, 1, workdir=tmp_path).problems
    assert [load_json(directory / name) for name in ("dataset.json", "manifest.json")] == expected


def test_evaluate_ignored_voxels_are_not_scored(tmp_path):
    prediction = tumour()
    prediction[15:] = 3
    save(tmp_path / "predictions" / f"{gli(1)}.nii.gz", prediction)
    result = evaluate(tmp_path / "predictions", save_sparse_dataset(tmp_path / "source"), TASK)
    assert {scores.dice for scores in result.scores[gli(1)].values()} == {1}


def test_read_dataset_json_modality_key_keeps_other_keys(tmp_path):
    content = {
        "modality": {"0": "T1ce"},
        "labels": {"background": 0, "WT": [1, 2, 3], "TC": [1, 3], "ET": 3},
        "regions_class_order": [2, 1, 3],
        "nnunet_ext": {"task": TASK.name, "written_by": "convert"},
    }
    dataset = read_dataset_json(save_json(tmp_path / "dataset.json", content))
    assert (dataset.sequences, dataset.regions_class_order) == (["t1c"], [2, 1, 3])
    assert dataset.nnunet_ext.task == TASK.name


@pytest.mark.parametrize(
    ("task", "mask", "change"),
    [
        ("brats2023-gli", tumour(et=4), "would read 4 as ET."),
        ("brats2023-gli", tumour(netc=4), "would read 4 as RC."),
        (
            "msd-task01",
            tumour(et=4),
            "would read 1 as NETC instead of SNFH, 2 as SNFH instead of NETC, 4 as ET.",
        ),
    ],
)
def test_check_unknown_label_advice_names_each_changed_tissue(tmp_path, task, mask, change):
    save_case(tmp_path, gli(1), mask=mask)
    (problem,) = check(tmp_path, source_task=task).problems
    assert change in problem.remedy
