"""Every task, in the layout that it is downloaded in."""

import json

import numpy as np
import pytest
from helpers import NAMES_2021, SHAPE, gli, load, load_json, save, save_case, save_json, scan, tumour
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_ext.dataset_conversion import check, convert
from nnunet_ext.dataset_conversion.regions import region_form
from nnunet_ext.errors import UsageError
from nnunet_ext.evaluation import evaluate
from nnunet_ext.tasks import Task, builtin_tasks


def with_fourth_label(mask):
    mask = mask.copy()
    mask[14:18, 2:6, 2:6] = 4
    return mask


def upenn(folder, case, masks=("images_segm/{}_segm",)):
    root = folder / "NIfTI-files"
    paths = save_case(root / "images_structural", case, ("_T1", "_T1GD", "_T2", "_FLAIR", ""))
    save(root / "images_structural_unstripped" / case / f"{case}_T1_unstripped.nii.gz", scan(0))
    save(root / "images_DTI" / case / f"{case}_DTI_FA.nii.gz", scan(1))
    for name in masks:
        save(root / f"{name.format(case)}.nii.gz", tumour(et=4, netc=4 if "auto" in name else 1))
    return paths


def tcga(folder, case):
    names = ("_t1", "_t1Gd", "_t2", "_flair", "_GlistrBoost_ManuallyCorrected")
    paths = save_case(folder, case, names, tumour(et=4))
    save(paths[0].with_name(f"{case}_GlistrBoost.nii.gz"), tumour(et=4, netc=4))
    paths[0].parent.rename(folder / case[:12])
    return [folder / case[:12] / path.name for path in paths]


def standard(mask, *names):
    return lambda folder, case: save_case(folder / "TrainingData", case, *names, mask=mask)


# A case's ID, how to write it, the task that it ends as, and its mask there.
LAYOUTS = {
    **{
        f"brats2023-{name}": (f"BraTS-{name.upper()}-00001-000", standard(tumour()), None, tumour())
        for name in ("gli", "ssa", "men", "met", "ped")
    },
    "brats2024-gli": (gli(1, 100), standard(with_fourth_label(tumour())), None, with_fourth_label(tumour())),
    "brats2024-ssa": ("BraTS-SSA-00001-000", standard(tumour()), None, tumour()),
    "brats2024-met": ("BraTS-MET-00001-000", standard(tumour()), None, tumour()),
    "brats2024-ped": ("BraTS-PED-00001-000", standard(tumour(2, 4, 1)), None, tumour(2, 4, 1)),
    "brats2024-goat": ("BraTS-GoAT-00001", standard(tumour()), None, tumour()),
    "brats2024-men-rt": (
        "BraTS-MEN-RT-0001-1",
        standard(tumour(1, 1, 1), ("_t1c", "_gtv")),
        None,
        tumour(1, 1, 1),
    ),
    "brats2021": ("BraTS2021_00001", standard(tumour(et=4), NAMES_2021), "brats2023-gli", tumour()),
    "upenn-gbm": ("UPENN-GBM-00001_11", upenn, "brats2023-gli", tumour()),
    "tcga-gbm": ("TCGA-02-0006_1996.08.23", tcga, "brats2023-gli", tumour()),
}
TOLD_BY_NAME_AND_LABELS = sorted(set(LAYOUTS) - {"brats2023-ped", "brats2024-ssa", "brats2024-met"})


def assert_stock_reads_it(folder):
    description = load_json(folder / "dataset.json")
    cases = get_filenames_of_train_images_and_targets(str(folder), description)
    assert len(cases) == description["numTraining"]
    for files in cases.values():
        assert check_cases(
            files["images"], files["label"], len(description["channel_names"]), NibabelIOWithReorient
        )


@pytest.mark.parametrize(
    ("name", "asked"), [(name, name) for name in LAYOUTS] + [(name, None) for name in TOLD_BY_NAME_AND_LABELS]
)
def test_each_download_converts(tmp_path, name, asked):
    case, write, edition, expected = LAYOUTS[name]
    paths = write(tmp_path / "download", case)
    result = convert(tmp_path / "download", 1, task=asked, workdir=tmp_path)
    assert (result.task.name, result.training_cases, result.problems) == (edition or name, [case], [])
    assert load_json(result.folder / "manifest.json")["cases"][case]["source_task"] == name
    assert np.array_equal(load(result.folder / "labelsTr" / f"{case}.nii.gz"), expected)
    for output, path in zip(sorted(result.folder.glob("imagesTr/*")), paths, strict=False):
        assert np.array_equal(load(output), load(path))
    assert_stock_reads_it(result.folder)
    scores = evaluate(result.folder / "labelsTr", tmp_path / "download", name).scores[case]
    assert {region.dice for region in scores.values()} == {1}


@pytest.mark.parametrize("described", [False, True])
def test_the_decathlons_4d_files_are_split_and_its_labels_swapped(tmp_path, described):
    root = tmp_path / "Task01_BrainTumour"
    flair, t1, t1gd, t2 = frames = [scan(seed).astype(np.float32) for seed in range(4)]
    save(root / "imagesTr" / "BRATS_001.nii.gz", np.stack(frames, axis=-1), np.eye(4))
    save(root / "labelsTr" / "BRATS_001.nii.gz", tumour(netc=2, snfh=1), np.eye(4))
    save(
        root / "imagesTs" / "BRATS_485.nii.gz", np.stack([scan(seed) for seed in range(4, 8)], -1), np.eye(4)
    )
    if described:
        labels = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
        save_json(
            root / "dataset.json",
            {"modality": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"])), "labels": labels},
        )
    result = convert(root, 1, workdir=tmp_path)
    assert (result.training_cases, result.test_cases) == (["BRATS_001"], ["BRATS_485"])
    for path, expected in zip(
        sorted(result.folder.glob("*Tr/*")), [t1, t1gd, t2, flair, tumour()], strict=True
    ):
        assert np.array_equal(load(path), expected)
    assert_stock_reads_it(result.folder)


def test_automatic_masks_are_used_only_on_request_and_never_over_an_experts(tmp_path):
    automatic = "automated_segm/{}_automated_approx_segm"
    revised, unrevised = "UPENN-GBM-00001_11", "UPENN-GBM-00002_11"
    upenn(tmp_path / "upenn", revised, ["images_segm/{}_segm", automatic])
    upenn(tmp_path / "upenn", unrevised, [automatic])
    assert convert(tmp_path / "upenn", 1, workdir=tmp_path).test_cases == [unrevised]

    folder = convert(tmp_path / "upenn", 2, automatic_masks=True, workdir=tmp_path).folder
    assert np.array_equal(load(folder / "labelsTr" / f"{revised}.nii.gz"), tumour())
    assert np.array_equal(load(folder / "labelsTr" / f"{unrevised}.nii.gz"), tumour(netc=3))
    assert [case["automatic_mask"] for case in load_json(folder / "manifest.json")["cases"].values()] == [
        False,
        True,
    ]


def test_a_cavity_never_becomes_enhancing_tumour(tmp_path):
    save_case(tmp_path / "a", gli(1, 100), mask=with_fourth_label(tumour()))
    for case in ("UPENN-GBM-00001_11", "UPENN-GBM-00002_11"):
        upenn(tmp_path / "b", case)
    sources = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(UsageError, match="labels RC, for which brats2023-gli has no label"):
        convert(sources, 1, workdir=tmp_path)

    folder = convert(sources, 1, task="brats2024-gli", workdir=tmp_path).folder
    assert np.array_equal(load(folder / "labelsTr" / f"{gli(1, 100)}.nii.gz"), with_fourth_label(tumour()))
    assert np.array_equal(load(folder / "labelsTr" / "UPENN-GBM-00001_11.nii.gz"), tumour())
    assert load_json(folder / "manifest.json")["cases"]["UPENN-GBM-00001_11"]["labels"]["4"] == "ET"


def test_paediatric_editions_are_not_guessed(tmp_path):
    save_case(tmp_path / "ped", "BraTS-PED-00001-000", mask=tumour())
    with pytest.raises(UsageError, match="could be brats2023-ped or brats2024-ped"):
        convert(tmp_path / "ped", 1, workdir=tmp_path)
    (warning,) = check(tmp_path / "ped").warnings
    assert "could be brats2023-ped or brats2024-ped" in warning.cause
    (warning,) = check(tmp_path / "ped", task="brats2024-ped").warnings
    assert warning.cause == "no mask holds ED (4)"


def test_masks_that_belie_their_names_are_refused_until_their_task_is_named(tmp_path):
    upenn(tmp_path / "upenn", "UPENN-GBM-00001_11", [])
    save(tmp_path / "upenn" / "UPENN-GBM-00001_11_segm.nii.gz", tumour())
    (problem,) = check(tmp_path / "upenn").problems
    assert "holds 3" in problem.cause
    assert "looks like brats2023-gli" in problem.remedy
    assert not check(tmp_path / "upenn", source_task="brats2023-gli").problems


def test_a_converted_data_set_can_be_a_source_in_any_channel_order(tmp_path):
    root = tmp_path / "Dataset137_BraTS2021"
    for channel in range(4):
        save(root / "imagesTr" / f"BraTS2021_00001_000{channel}.nii.gz", scan(channel))
    save(root / "labelsTr" / "BraTS2021_00001.nii.gz", tumour(netc=2, snfh=1))
    regions = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
    save_json(
        root / "dataset.json",
        {"channel_names": dict(enumerate(["Flair", "T2", "T1ce", "T1"])), "labels": regions},
    )
    outputs = sorted(convert(root, 1, workdir=tmp_path).folder.glob("*Tr/*"))
    for path, expected in zip(outputs, [scan(3), scan(2), scan(1), scan(0), tumour()], strict=True):
        assert np.array_equal(load(path), expected)


def assert_regions_decode_to_labels(task, description):
    mask = np.arange(len(task.labels) + 1).reshape(-1, 1, 1)
    for sort_keys in (False, True):
        stored = json.loads(json.dumps(description, sort_keys=sort_keys))
        manager = LabelManager(stored["labels"], stored["regions_class_order"])
        encoded = np.stack([np.isin(mask, region) for region in manager.foreground_regions]).astype(float)
        assert np.array_equal(manager.convert_probabilities_to_segmentation(encoded), mask)


@pytest.mark.parametrize("name", sorted(set(LAYOUTS) - {"brats2024-men-rt"}))
def test_labels_to_regions_and_back_is_the_identity(tmp_path, name):
    case, write, _, _ = LAYOUTS[name]
    write(tmp_path / "download", case)
    result = convert(tmp_path / "download", 1, task=name, regions=True, workdir=tmp_path)
    assert_regions_decode_to_labels(result.task, load_json(result.folder / "dataset.json"))
    scores = evaluate(result.folder / "labelsTr", tmp_path / "download", name).scores[case]
    assert {region.dice for region in scores.values()} == {1}


@given(st.lists(st.lists(st.sampled_from("abcdefghijkl"), min_size=2, unique=True), min_size=1, max_size=4))
def test_any_regions_decode_back_even_if_they_are_not_nested(regions):
    labels = {tissue: number for number, tissue in enumerate("abcdefghijkl", start=1)}
    task = Task(
        name="own", sequences=["t1"], labels=labels, regions={f"R{i}": r for i, r in enumerate(regions)}
    )
    assert_regions_decode_to_labels(task, region_form(task))


def test_a_single_label_has_no_region_form():
    assert region_form(builtin_tasks()["brats2024-men-rt"]) == {}
    assert set(builtin_tasks()) == {*LAYOUTS, "msd-task01"}


def test_a_native_grid_is_kept(tmp_path):
    affine = np.diag([0.47, 0.47, 1.6, 1])
    save_case(tmp_path / "rt", "BraTS-MEN-RT-0001-1", ("_t1c", "_gtv"), tumour(1, 1, 1), affine=affine)
    folder = convert(tmp_path / "rt", 1, workdir=tmp_path).folder
    data, properties = NibabelIOWithReorient().read_seg(folder / "labelsTr" / "BraTS-MEN-RT-0001-1.nii.gz")
    assert data.shape[1:] == SHAPE[::-1]
    assert properties["spacing"] == pytest.approx([1.6, 0.47, 0.47])


def test_the_real_full_size_cases_convert(real_data, tmp_path):
    result = convert(real_data / "native", 1, workdir=tmp_path)
    assert (len(result.training_cases), result.test_cases) == (7, ["BraTS-MET-00110-000"])
    assert not result.problems + result.warnings
    assert_stock_reads_it(result.folder)


@pytest.mark.parametrize("asked", [None, "brats2024-ped"])
def test_the_two_paediatric_editions_do_not_merge(tmp_path, asked):
    save_case(tmp_path / "ped" / "2023", "BraTS-PED-00001-000", mask=tumour())
    save_case(tmp_path / "ped" / "2024", "BraTS-PED-00002-000", mask=tumour(2, 4, 1))
    with pytest.raises(UsageError, match="seem to differ"):
        convert(tmp_path / "ped", 1, task=asked, workdir=tmp_path)


def test_a_4d_file_follows_the_channel_order_that_is_recorded_for_it(tmp_path):
    save(tmp_path / "set" / "imagesTs" / "BRATS_001.nii.gz", np.stack([scan(seed) for seed in range(4)], -1))
    save_json(
        tmp_path / "set" / "dataset.json",
        {"modality": dict(enumerate(["T1w", "t1gd", "T2w", "FLAIR"])), "labels": {"1": "edema"}},
    )
    outputs = sorted(convert(tmp_path / "set", 1, workdir=tmp_path).folder.glob("imagesTs/*"))
    assert [load(path).tolist() for path in outputs] == [scan(seed).tolist() for seed in range(4)]
