"""Folders as scanners and archives export them."""

import pytest
from helpers import gli, save, tumour

from nnunet_ext.cohorts import find_cases
from nnunet_ext.evaluation import evaluate
from nnunet_ext.tasks import get_task

SEQUENCES = ("t1n", "t1c", "t2w", "t2f")
USUAL = ("t1", "t1ce", "t2", "flair")


def found(root, *names):
    for name in names:
        (path := root / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return {case.id: case for case in find_cases(root)}


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("Zoé", ("T1_MPRAGE", "t1 post", "AX_T2", "T2_FLAIR")),
        ("Zoé", ("AX_T1", "AX_T1_POST", "AX_T2", "AX_FLAIR")),
        ("Zoé", ("3_t1_mprage_sag", "9_t1_mprage_sag_KM", "5_t2_tse_tra", "6_t2_flair")),
        ("Zoé", ("Sag 3D T1 pre-contrast", "Sag 3D T1 post contrast", "Ax T2 FSE", "Ax T2 FLAIR fs")),
        (
            "P7",
            [f"P7_{name}_20210304120000_{n}" for n, name in enumerate(("T1_SE", "T1_Gad", "T2", "3D_FLAIR"))],
        ),
        ("FS-01", [f"FS-01-{name}" for name in USUAL]),
        ("P7_ax", [f"P7_ax_{name}" for name in USUAL]),
        ("007", [f"007_{name}" for name in USUAL]),
    ],
)
def test_a_scanners_names_make_one_case(tmp_path, case, names):
    cases = found(tmp_path, *(f"Zoé/{name}" for name in (*names, "localizer", "t2_tirm_tra")))
    assert list(cases) == [case]
    assert [cases[case].image(name).path.name for name in SEQUENCES] == [f"{name}.nii.gz" for name in names]


@pytest.mark.parametrize(
    ("names", "cases"),
    [
        (("1_t1", "1_t1ce", "2_t2", "2_flair"), ["1", "2"]),
        (("1_t1ce", "2_t1ce", "3_t1ce"), ["1", "2", "3"]),
        (("P_ax_t1", "P_ax_t2", "P_sag_t1", "P_sag_t2"), ["P_ax", "P_sag"]),
    ],
)
def test_numbers_and_planes_that_tell_cases_apart_are_kept(tmp_path, names, cases):
    assert list(found(tmp_path, *names)) == cases


@pytest.mark.parametrize(
    ("others", "taken"),
    [
        (("t1_sag", "seg_2", "t2_cor"), ["t2_cor"]),
        (("t2_20210304", "flair_20220901"), []),
        (("t2_20210304120000_1", "flair_20220901120000_2"), []),
    ],
)
def test_further_files_only_fill_the_gaps_of_one_examination(tmp_path, others, taken):
    case = found(tmp_path, *(f"P/{name}" for name in ("t1", "t1ce", "seg", *others)))["P"]
    assert {file.path.name.split(".")[0] for file in case.files} == {"t1", "t1ce", "seg", *taken}


def test_a_tasks_own_ending_is_never_overruled(tmp_path):
    (task := tmp_path / "own.toml").write_text('based_on = "brats2023-gli"\nendings = { t1_mprage = "t1c" }')
    found(tmp_path, "P/T1_MPRAGE", "P/AX_T2", "P/FLAIR")
    files = [file for case in find_cases(tmp_path, get_task(task)) for file in case.files]
    assert [file.sequences for file in files if "MPRAGE" in file.path.name] == [("t1c",)]


def test_a_patients_visits_are_cases_of_that_patient(tmp_path):
    visits = ("Ann/2021-03-04", "Ann/6 months", f"{gli(1)}/baseline", "2021-05-06", "site/TP001")
    cases = found(tmp_path, *(f"{visit}/{name}" for visit in visits for name in USUAL))
    assert {name: case.stated_patient for name, case in cases.items()} == {
        "2021-05-06": tmp_path.name.upper(),
        "Ann_2021-03-04": "ANN",
        "Ann_6 months": "ANN",
        f"{gli(1)}_baseline": "BRATS-GLI-00001",
        "site_TP001": "SITE",
    }


@pytest.mark.parametrize("patient", ["Ann", "TCGA-02-0006"])
def test_each_visit_is_scored_against_its_own_mask(tmp_path, patient):
    for visit, mask in (("2021-03-04", tumour()), ("follow-up", tumour(netc=2))):
        save(tmp_path / "ref" / patient / visit / "seg.nii.gz", mask)
        save(tmp_path / "pred" / f"{patient}_{visit}.nii.gz", mask)
    result = evaluate(tmp_path / "pred", tmp_path / "ref", "brats2023-gli", source_task="brats2023-gli")
    assert (result.values("TC", "dice").tolist(), len(set(result.patients))) == ([1, 1], 1)


def test_a_stray_file_does_not_hide_a_workspace(tmp_path):
    assert list(found(tmp_path, "atlas", *(f"nnUNet_raw/P_{name}" for name in USUAL))) == ["P"]


def test_two_patients_halves_never_make_one_case(tmp_path):
    cases = found(tmp_path, "P1/MR_t1", "P1/MR_t1ce", "P2/MR_t2", "P2/MR_flair")
    assert {name: case.sequences for name, case in cases.items()} == {
        "P1_MR": {"t1n", "t1c"},
        "P2_MR": {"t2w", "t2f"},
    }


@pytest.mark.parametrize("pattern", ["{name}_images/Bo_{name}", "{name}/Bo/{name}"])
def test_a_case_may_lie_in_one_folder_for_each_sequence(tmp_path, pattern):
    cases = found(tmp_path, *(pattern.format(name=name) for name in USUAL))
    assert len({cases["Bo"].image(name).path for name in SEQUENCES}) == 4
