import csv
import subprocess
import sys

import numpy as np
import pytest
from helpers import NAMES_2021, ORIENTATIONS, SHAPE, gli, load_json, save, save_case, save_json, scan, tumour

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate

TASK = "brats2023-gli"
PERFECT = dict.fromkeys(["WT", "TC", "ET", "NETC", "SNFH"], 1.0)


def dice(folder, task=TASK):
    result = evaluate(folder / "pred", folder / "ref", task)
    assert not result.problems
    return {region: summary["dice"].mean for region, summary in result.summary.items()}


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_scores_follow_by_arithmetic(tmp_path, run):
    prediction, reference = np.zeros((2, *SHAPE), np.uint8)
    reference[0, 0, :10], reference[1, 0, :4] = 2, 3
    prediction[0, 0, :5], prediction[1, 0, 2:8] = 2, 3
    save(tmp_path / "pred" / f"{gli(1)}.nii.gz", prediction)
    save(tmp_path / "ref" / f"{gli(1)}.nii.gz", reference)
    assert (
        run("evaluate", tmp_path / "pred", tmp_path / "ref", "--task", TASK, "-o", tmp_path / "out").code == 0
    )
    scores = {
        row["region"]: [float(row[name]) for name in ("dice", "precision", "recall")]
        for row in rows(tmp_path / "out" / "cases.csv")
    }
    assert scores["WT"] == pytest.approx([14 / 25, 7 / 11, 7 / 14])
    assert scores["ET"] == scores["TC"] == pytest.approx([4 / 10, 2 / 6, 2 / 4])
    assert scores["SNFH"] == pytest.approx([10 / 15, 1, 1 / 2])
    assert scores["NETC"] == [1, 1, 1]
    assert load_json(tmp_path / "out" / "summary.json")["regions"]["WT"]["dice"]["mean"] == 14 / 25


def test_references_keep_the_numbering_of_their_own_data_set(tmp_path):
    save_case(tmp_path / "ref" / "HGG", "Brats18_CBICA_AAB_1", NAMES_2021, tumour(et=4))
    save_case(tmp_path / "ref", gli(1), mask=tumour())
    save(tmp_path / "pred" / "Brats18_CBICA_AAB_1.nii.gz", tumour(), orientation=ORIENTATIONS[29])
    save(tmp_path / "pred" / f"model_{gli(1).lower()}_pred.nii", tumour())
    assert dice(tmp_path) == PERFECT


@pytest.mark.parametrize(
    "labels",
    [
        {"edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3},
        {"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]},
    ],
)
def test_a_model_with_swapped_numbers_is_read_by_its_label_names(tmp_path, labels):
    save_json(tmp_path / "pred" / "dataset.json", {"labels": {"background": 0, **labels}})
    save(tmp_path / "pred" / "fold_0" / "validation" / "case_0001.nii.gz", tumour(netc=2, snfh=1))
    save(tmp_path / "ref" / "case_0001.nii.gz", tumour(et=4))
    assert dice(tmp_path, "brats2021") == PERFECT


def test_label_names_that_tell_nothing_are_refused(tmp_path):
    save_json(tmp_path / "pred" / "dataset.json", {"labels": {"background": 0, "class 1": 1}})
    for folder in ("pred", "ref"):
        save(tmp_path / folder / "a.nii.gz", tumour())
    with pytest.raises(InputError, match=r"dataset\.json: has labels that brats2023-gli lacks: class 1"):
        dice(tmp_path)


def test_a_missing_or_unusable_prediction_stays_in_the_mean(tmp_path, run):
    for number in range(4):
        save(tmp_path / "ref" / f"{gli(number)}.nii.gz", tumour())
    save(tmp_path / "pred" / f"{gli(0)}.nii.gz", tumour())
    save(tmp_path / "pred" / f"{gli(1)}.nii.gz", tumour(et=4))
    (tmp_path / "pred" / f"{gli(2)}.nii.gz").write_text("not an image")
    command = ["evaluate", tmp_path / "pred", tmp_path / "ref", "--task", TASK, "-o", tmp_path / "out"]
    for options, count in [([], 4), (["--only-predicted"], 3)]:
        result = run(*command, *options)
        assert result.code == 1
        assert all(gli(number) in result.err for number in range(1, count))
        assert load_json(tmp_path / "out" / "summary.json")["regions"]["WT"]["dice"]["mean"] == 1 / count


def test_a_case_name_stays_text_in_a_spreadsheet(tmp_path):
    save(tmp_path / "masks" / "=1+1.nii.gz", tumour())
    evaluate(tmp_path / "masks", tmp_path / "masks", TASK, tmp_path / "out")
    assert rows(tmp_path / "out" / "cases.csv")[0]["case"] == "'=1+1"


@pytest.mark.parametrize(
    "name",
    ["00132-000", "SEG-00132-000", "BraTS-MET_00132-000", "brats-met-00132-000_pred", "00132-000/prediction"],
)
def test_predictions_pair_by_their_ids_under_the_names_that_people_give(tmp_path, name):
    save(tmp_path / "ref" / "BraTS-MET-00132-000" / "BraTS-MET-00132-000-seg.nii.gz", tumour())
    save(tmp_path / "ref" / "BraTS-MET-00132-001-seg.nii.gz", tumour(netc=2))
    save(tmp_path / "pred" / f"{name}.nii.gz", tumour())
    save(tmp_path / "pred" / "00132-001.nii.gz", tumour(netc=2))
    assert dice(tmp_path, "brats2023-met") == PERFECT


@pytest.mark.parametrize(
    ("reference", "prediction", "pairs"),
    [
        ("case1_gt", "unet_case1_final", True),
        ("case 1/seg", "Case_1/pred", True),
        ("P01_T1", "P01_T1", True),
        (gli(1), f"{gli(1)}/unet", True),
        ("P1", "P1b", False),
        ("1", "model_1/7", False),
        ("case1", "case10", False),
        ("case_1", "case_1_2", False),
        (gli(1), "BraTS-SSA-00001-000", False),
    ],
)
def test_other_names_pair_only_if_they_are_the_same_id(tmp_path, run, reference, prediction, pairs):
    save(tmp_path / "ref" / f"{reference}.nii.gz", tumour())
    save(tmp_path / "pred" / f"{prediction}.nii.gz", tumour())
    result = run("evaluate", tmp_path / "pred", tmp_path / "ref", "--task", TASK, "-o", tmp_path / "out")
    assert (result.code, "Name each prediction after its case" in result.err) == (int(not pairs), not pairs)


@pytest.mark.parametrize("others", [["Pat2"], ["Pat1", "Pat2"], ["Pat2 before"]])
def test_a_follow_up_is_never_scored_as_the_scan_whose_id_it_holds(tmp_path, others):
    for case in ("Pat1", "Pat2"):
        save(tmp_path / "ref" / f"{case}.nii.gz", tumour())
    for case in ("Pat1 followup", *others, "Pat3"):
        save(tmp_path / "pred" / f"{case}.nii.gz", tumour())
    save(tmp_path / "ref" / "Pat3.nii.gz", tumour())
    result = evaluate(tmp_path / "pred", tmp_path / "ref", TASK)
    assert {case for case, scores in result.scores.items() if scores["WT"].dice == 1} == {"Pat3"} | (
        {"Pat1", "Pat2"} & set(others)
    )


def test_two_predictions_for_one_case_are_not_chosen_between(tmp_path):
    for path in (f"ref/{gli(1)}", f"pred/{gli(1)}", "pred/00001-000"):
        save(tmp_path / f"{path}.nii.gz", tumour())
    result = evaluate(tmp_path / "pred", tmp_path / "ref", TASK)
    assert result.problems[0].cause.startswith("each claims")
    assert result.scores[gli(1)]["WT"] == (0, 0, 0, 374, 0, 374, 0, 0, 1)


def test_evaluate_writes_its_files_without_torch_and_says_whose_settings_it_borrows(tmp_path):
    save(tmp_path / "masks" / "a.nii.gz", tumour(et=4))
    masks, out = str(tmp_path / "masks"), tmp_path / "out"
    command = [
        "-X",
        "importtime",
        "-m",
        "nnunet_ext",
        "evaluate",
        masks,
        masks,
        "--task",
        "upenn-gbm",
        "-o",
        out,
    ]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert "numpy" in result.stderr
    assert " torch" not in result.stderr
    assert "those of brats2023-gli apply" in result.stdout
    assert {path.name for path in out.glob("[!.]*")} == {
        "cases.csv",
        "lesions.csv",
        "summary.json",
        "report.html",
    }
    assert (
        ",".join(rows(out / "cases.csv")[0])
        == "case,region,dice,precision,recall,hd95,lesion_dice,lesion_hd95,tp,fp,fn"
    )
    assert [row["status"] for row in rows(out / "lesions.csv")] == ["tp", "tp", "tp", "too small", "tp"]


def test_further_images_of_a_case_and_copies_in_a_model_folder_are_passed_over(tmp_path):
    for name in ("h1_seg", "h1_brainmask", "h1_adc"):
        save(tmp_path / "ref" / f"{name}.nii.gz", tumour())
    for folder in ("fold_0/validation", "crossval_results_folds_0_1_2_3_4"):
        save(tmp_path / "pred" / folder / "h1.nii.gz", tumour())
    assert dice(tmp_path) == PERFECT


def test_a_record_at_the_top_covers_the_folders_below(tmp_path):
    save_json(tmp_path / "pred" / "dataset.json", {"labels": {"edema": 1, "necrosis": 2, "enhancing": 3}})
    save(tmp_path / "pred" / "h1" / "prediction.nii.gz", tumour(netc=2, snfh=1))
    save(tmp_path / "ref" / "h1.nii.gz", tumour())
    assert dice(tmp_path) == PERFECT


def test_a_hospitals_folder_gives_its_references_and_not_its_stray_scans(tmp_path):
    for case, ending in (("P1", "_seg"), ("P2", "_mask")):
        save_case(tmp_path / "scans", case, ("_t1", "_t1ce", "_t2", "_flair", ending), tumour())
        save(tmp_path / "pred" / f"{case}.nii.gz", tumour())
    for stray in ("localizer", "P1_mask"):
        save(tmp_path / "scans" / "P1" / f"{stray}.nii.gz", scan(0))
    result = evaluate(tmp_path / "pred", tmp_path / "scans", "brats2023-gli")
    assert (list(result.scores), result.problems) == (["P1", "P2"], [])
