"""A user's own cohort, from a TOML task or a table of paths."""

import numpy as np
import openpyxl
import pytest
from helpers import NAMES_2021, gli, load, load_json, save, save_case, scan, tumour
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.cohorts import find_cases
from nnunet_ext.dataset_conversion import convert
from nnunet_ext.errors import InputError, UsageError
from nnunet_ext.evaluation import Evaluation, evaluate
from nnunet_ext.postprocessing import fit_rules, postprocess
from nnunet_ext.tasks import get_task

TOML = """\
# Hôpital Saint-Luc
sequences = ["T1Gd", "FLAIR"]
masks = ["contour"]
endings = { mprage = "T1Gd" }
case_ids = { '(P\\d+)_visit\\d' = '\\1' }
labels = { background = 0, oedema = 10, enhancing = 20, NCR = 30 }
regions = { "whole tumour" = ["oedema", "enhancing", "NCR"] }
"""


def test_a_toml_task_serves_the_whole_chain_and_travels_with_its_files(tmp_path):
    task = tmp_path / "saint luc.toml"
    task.write_text(TOML, encoding="utf-8")
    for case in ("P1_visit1", "P1_visit2", "P2_visit1"):
        save_case(tmp_path / "scans", case, ("_MPRAGE", "_flair", "_contour"), tumour(30, 10, 20))
    folder = convert(tmp_path / "scans", 1, task=task, workdir=tmp_path).folder
    assert load_json(folder / "dataset.json")["labels"] == {"background": 0, "SNFH": 1, "ET": 2, "NETC": 3}
    assert np.array_equal(load(folder / "labelsTr" / "P2_visit1.nii.gz"), tumour(3, 1, 2))
    assert [split["val"] for split in load_json(folder / "splits_final.json")] == [
        ["P1_visit1", "P1_visit2"],
        ["P2_visit1"],
    ]
    assert not convert(tmp_path / "scans", 1, task=task, workdir=tmp_path).problems
    assert evaluate(folder / "labelsTr", tmp_path / "scans", task).summary["WT"]["dice"].mean == 1

    fit_rules(folder / "labelsTr", tmp_path / "scans", task, tmp_path / "rules.json")
    task.unlink()
    postprocess(folder / "labelsTr", tmp_path / "clean", tmp_path / "rules.json")
    assert np.array_equal(load(tmp_path / "clean" / "P2_visit1.nii.gz"), tumour(30, 10, 20))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_task_reads_alike_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "own.toml"
    path.write_text(TOML, encoding="utf-8")
    clean = get_task(path)
    path.write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    assert get_task(path) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sequences = [", "not valid TOML"),
        ('based_on = "brats"', "not a known task"),
        ('based_on = "brats2021"\nsequence = ["t1"]', "sequence: Extra inputs"),
        ('based_on = "brats2021"\nsequences = ["t1", "T1n"]', "one sequence twice"),
        ('based_on = "brats2021"\nlabels = { ET = 1 }', "the region WT must list some of ET"),
        ('sequences = ["t1"]\nlabels = { a = 1, b = 1 }', "share one number"),
        ('sequences = ["t1"]\nlabels = { ED = 1, oedema = 2 }', "one tissue twice"),
        ('sequences = ["t1"]\nlabels = 3', "labels: Input should be"),
        ("based_on = 'brats2021'\ncase_ids = { '(' = '' }", "case_ids has"),
        ('based_on = "brats2021"\nname = "upenn-gbm"', "differs from the built-in"),
    ],
)
def test_a_faulty_task_names_its_fault(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(InputError, match=f"own.toml: .*{message}"):
        get_task(tmp_path / "own.toml")


def test_own_numbers_under_brats_names_are_not_guessed(tmp_path):
    task = tmp_path / "own.toml"
    task.write_text('sequences = ["t1c"]\nlabels = { SNFH = 1, NETC = 2, ET = 3 }')
    save_case(tmp_path / "scans", gli(1), mask=tumour())
    with pytest.raises(UsageError, match="--source-task"):
        convert(tmp_path / "scans", 1, task=task, workdir=tmp_path)
    with pytest.raises(UsageError, match="--source-task"):
        evaluate(tmp_path / "scans", tmp_path / "scans", task)
    assert (
        evaluate(tmp_path / "scans", tmp_path / "scans", task, source_task=task).scores[gli(1)]["NETC"].dice
        == 1
    )


def test_files_may_be_named_by_their_sequence_alone(tmp_path):
    for seed, name in enumerate(NAMES_2021[:4]):
        save(tmp_path / "scans" / "Müller, J." / f"{name[1:]}.nii", scan(seed))
    assert convert(tmp_path / "scans", 1, task="brats2021", workdir=tmp_path).test_cases == ["Müller, J."]


ROWS = [
    ["case", "patient", "flair", "t1", "t1ce", "t2", "mask", "age"],
    *(
        [case, patient, *(f"é/{case}/{name}.nii.gz" for name in "dabcm"), "61"]
        for case, patient in [("x1", "Ann"), ("x2", "ann"), ("y", "Bo")]
    ),
]


def lines(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def test_a_table_of_paths_converts_with_its_patients(tmp_path):
    for seed, path in enumerate(cell for row in ROWS[1:] for cell in row[2:7]):
        save(tmp_path / path, tumour(et=4) if path.endswith("m.nii.gz") else scan(seed))
    (tmp_path / "cohort.csv").write_text(lines(ROWS), encoding="utf-8")
    folder = convert(tmp_path / "cohort.csv", 1, task="brats2021", workdir=tmp_path).folder
    assert [split["val"] for split in load_json(folder / "splits_final.json")] == [["x1", "x2"], ["y"]]
    for channel, name in enumerate("abcd"):
        assert np.array_equal(
            load(folder / f"imagesTr/y_000{channel}.nii.gz"), load(tmp_path / f"é/y/{name}.nii.gz")
        )

    for references in (folder, tmp_path / "cohort.csv"):
        assert (
            len(set(evaluate(folder / "labelsTr", references, "brats2021", tmp_path / "scores").patients))
            == 2
        )
        assert len(set(Evaluation.read(tmp_path / "scores").patients)) == 2
    assert "ANN" not in (folder / "dataset.json").read_text().upper().replace("CHANNEL", "")

    later = [
        "x3",
        "Ann",
        *(save(tmp_path / f"{seed}.nii", scan(99 + seed)).name for seed in range(4)),
        "",
        "",
    ]
    (tmp_path / "later.csv").write_text(lines([ROWS[0], later]))
    with pytest.raises(InputError, match="has the patient"):
        convert(tmp_path / "later.csv", 2, task="brats2021", exclude_overlap=1, workdir=tmp_path)


SAVED = {
    "semicolons": lines(ROWS, ";").encode("cp1252"),
    "tabs": lines(ROWS, "\t").encode("utf-16"),
    "title": f"Our cohort, 2026\n\n{lines(ROWS)},,,\nExported on Monday\n".encode("utf-8-sig"),
    "windows": lines(ROWS).replace("/", "\\").replace("\n", "\r\n").encode(),
    "spaces and quotes": lines([[f'"{cell}"' for cell in row] for row in ROWS], ", ").encode(),
    "other titles": lines(
        [["Case ID", "Subject", "T2-FLAIR path", "T1", "T1Gd", "T2w", "Seg", "Age"], *ROWS[1:]]
    ).encode(),
    "xlsx": None,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, form):
    (tmp_path / "clean.csv").write_text(lines(ROWS), encoding="utf-8")
    path = tmp_path / ("saved.XLSX" if form == "xlsx" else "saved.csv")
    if form == "xlsx":
        book = openpyxl.Workbook()
        sheet = book.create_sheet("Cohort")
        for row in [["A title"], [], *ROWS]:
            sheet.append([None, *row])
        book.save(path)
    else:
        path.write_bytes(SAVED[form])
    assert find_cases(path) == find_cases(tmp_path / "clean.csv")


@given(
    st.text(st.characters(categories=["Lo", "Lu"]), min_size=1, max_size=6),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_an_id_in_any_script_is_kept(tmp_path_factory, case, encoding):
    path = tmp_path_factory.mktemp("table") / "cohort.csv"
    path.write_text(f"case,t1\n{case},a.nii\n", encoding=encoding)
    assert [found.id for found in find_cases(path)] == [case]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header row"),
        ("case,t1\n../up,a.nii", r"row 2: has the ID '\.\./up'"),
        ("case,t1\nx,a.nii\ny,a.dcm", "row 3: has a.dcm"),
        ("case,t1\nx,a.nii\ny,", "row 3: has nothing"),
        ("case,patient,t1\nx,,a.nii", "row 2: names no patient"),
        ("case,patient,t1\nx,P1\0,a.nii", "row 2: has the patient"),
        ("case,id,t1\nx,y,a.nii", "columns that mean the same"),
    ],
)
def test_a_faulty_table_names_the_row(tmp_path, text, message):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        find_cases(tmp_path / "cohort.csv")
