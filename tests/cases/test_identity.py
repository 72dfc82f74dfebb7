"""Case IDs, patients and sequences, from directory trees of empty files."""

import random
import string
from collections import defaultdict

import pytest
from helpers import gli

from nnunet_ext.cohorts import discover_cohort, find_cases
from nnunet_ext.folds import patient_folds
from nnunet_ext.masks import find_predictions, find_references
from nnunet_ext.pairing import pair_with_cases
from nnunet_ext.tasks import Task, get_task, patient_of

SEQUENCES = ("t1n", "t1c", "t2w", "t2f")
TASK = get_task("brats2023-gli")


def create_files(root, names, suffix=".nii.gz"):
    paths = [root / f"{name}{suffix}" for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def get_file_types(source, task=None):
    return {
        case.id: {"+".join(file.sequences) or file.kind: file.path.name for file in case.files}
        for case in find_cases(source, task)
    }


def get_patients(source):
    return {case.id: case.stated_patient or patient_of(case.id, TASK) for case in find_cases(source)}


@pytest.mark.parametrize("visit", ["20230110", "TP1", "scan1"])
@pytest.mark.parametrize("pattern", ["{visit}/", "{visit}/{visit}_", "{visit}_"])
def test_discovery_same_visit_name_keeps_patients_apart(tmp_path, visit, pattern):
    prefix = pattern.format(visit=visit)
    create_files(tmp_path, [*(f"P1/{prefix}{name}" for name in ("t1n", "t1c", "t2f")), f"P3/{prefix}t2w"])
    assert {case.id: case.sequences for case in find_cases(tmp_path)} == {
        f"P1_{visit}": {"t1n", "t1c", "t2f"},
        f"P3_{visit}": {"t2w"},
    }


def test_discovery_mask_in_other_patients_directory_is_not_joined(tmp_path):
    create_files(tmp_path, [*(f"A/MR/{name}" for name in SEQUENCES), "B/MR/seg"])
    assert {case.id: bool(case.mask()) for case in find_cases(tmp_path)} == {"A_MR": False, "B_MR": True}


@pytest.mark.parametrize(
    "pattern",
    [
        "{patient}/2021030{visit}/t1c",
        "{patient}/2021-03-0{visit}/{patient}_2021-03-0{visit}_t1c",
        "{patient}_2021-03-0{visit}_t1c",
        "{patient}/{patient}_v{visit}_t1c",
        "{patient}/v{visit}/{patient}_t1c",
        "{patient}/exam{number}/exam{number}_t1c",
        "{patient}/exam{number}/MR/t1c",
        "download/{patient}/TP{visit}/t1c",
        "{patient}_{word}_t1c",
        "{patient} {word}/t1c",
    ],
)
def test_discovery_two_visits_have_one_patient(tmp_path, pattern):
    names = [
        pattern.format(patient=f"P0{index // 2}", visit=index % 2 + 1, number=index, word=word)
        for index, word in enumerate(["intake", "after-surgery"] * 6)
    ]
    create_files(tmp_path, names)
    assert sorted(get_patients(tmp_path).values()) == [f"P0{index // 2}" for index in range(12)]


@pytest.mark.parametrize("pattern", ["download/{case}/{case}_t1c", "a/b/{case}-t1c", "{case}/t1c"])
def test_discovery_own_ids_below_wrapper_are_separate_patients(tmp_path, pattern):
    create_files(tmp_path, [pattern.format(case=f"P{index}") for index in range(10)])
    assert get_patients(tmp_path) == {f"P{index}": f"P{index}" for index in range(10)}


@pytest.mark.parametrize("pattern", ["{exam}/{exam}_t1c", "{exam}_t1c", "{exam}/run{run}/t1c"])
@pytest.mark.parametrize("patients", [["ANN"], ["ANN", "BO"]])
@pytest.mark.parametrize("other", ["CY", "BraTS2021_00001"])
def test_discovery_uniquely_named_examinations_have_one_patient(tmp_path, pattern, patients, other):
    names = [
        f"{patient}/{pattern.format(exam=f'exam{index}{visit}', run=run)}"
        for index, patient in enumerate(patients)
        for visit in range(8)
        for run in (1, 2)
    ]
    create_files(tmp_path, [*names, f"{other}/t1c"])
    assert set(get_patients(tmp_path).values()) == {*patients, patient_of(other, TASK)}


@pytest.mark.parametrize("pattern", ["P1/{name}", "P1_{name}", "sub-01/anat/sub-01_{name}"])
def test_discovery_same_id_in_two_sources_makes_two_cases(tmp_path, pattern):
    create_files(tmp_path, [f"a/{pattern.format(name='t1')}", f"b/{pattern.format(name='t2')}"])
    cases = find_cases([tmp_path / "a", tmp_path / "b"])
    assert [(case.id[:2], case.sequences) for case in cases] == [("a_", {"t1n"}), ("b_", {"t2w"})]
    assert cases[0].stated_patient == cases[1].stated_patient


def test_discovery_overlapping_sources_give_each_case_once(tmp_path):
    create_files(tmp_path, ["P1/v1/t1c", "P1/v2/t1c"])
    assert find_cases([tmp_path / "P1", tmp_path]) == find_cases(tmp_path)


def test_discovery_type_directories_are_joined_but_time_points_are_not(tmp_path):
    create_files(tmp_path, ["images/P1_t1", "labels/P1_seg", "P2/T1/t1", "P2/T1/t2", "P2/T2/t1", "P2/T2/t2"])
    assert {case: set(files) for case, files in get_file_types(tmp_path).items()} == {
        "P1": {"t1n", "mask"},
        "P2_T1": {"t1n", "t2w"},
        "P2_T2": {"t1n", "t2w"},
    }


def test_discovery_mask_with_shorter_prefix_joins_its_images(tmp_path):
    task = Task(name="own", sequences=("t1c",), labels={"GTV": 1}, masks=("tumorMask",))
    create_files(
        tmp_path, ["P1_brain_t1c", "P1_tumorMask", "P2_brain_t1c", "P2_tumorMask", "P3_2_t1c", "P3_tumorMask"]
    )
    assert get_file_types(tmp_path, task) == {
        "P1": {"t1c": "P1_brain_t1c.nii.gz", "mask": "P1_tumorMask.nii.gz"},
        "P2": {"t1c": "P2_brain_t1c.nii.gz", "mask": "P2_tumorMask.nii.gz"},
        "P3_2": {"t1c": "P3_2_t1c.nii.gz"},
    }


def test_discovery_bids_entities_stay_in_their_session(tmp_path):
    names = {"t1n": "T1w", "t1c": "ce-gad_T1w", "t2w": "acq-tse_run-1_T2w", "t2f": "FLAIR"}
    create_files(tmp_path, [f"sub-01/ses-1/anat/sub-01_ses-1_{name}" for name in names.values()])
    create_files(tmp_path, ["derivatives/manual/sub-01/ses-1/anat/sub-01_ses-1_desc-tumor_seg"])
    expected = names | {"mask": "desc-tumor_seg"}
    assert get_file_types(tmp_path) == {
        "sub-01_ses-1": {k: f"sub-01_ses-1_{v}.nii.gz" for k, v in expected.items()}
    }


def test_discovery_bids_rawdata_is_joined_with_derivatives_of_its_dataset_only(tmp_path):
    root = tmp_path / "sub-study"
    create_files(root, ["a/rawdata/sub-01/anat/sub-01_T1w", "a/derivatives/manual/sub-01/anat/sub-01_seg"])
    create_files(root, ["b/sub-01/anat/sub-01_T2w"])
    assert {case: set(files) for case, files in get_file_types(root).items()} == {
        "a_sub-01": {"t1n", "mask"},
        "b_sub-01": {"t2w"},
    }


def test_discovery_directory_with_nifti_suffix_names_its_only_file(tmp_path):
    names = [f"{gli(1)}-t1c.nii/00000057_brain_t1ce", f"{gli(1)}-t2f.nii/brain", f"{gli(1)}-seg"]
    create_files(tmp_path / gli(1), names, ".nii")
    assert get_file_types(tmp_path) == {
        gli(1): {"t1c": "00000057_brain_t1ce.nii", "t2f": "brain.nii", "mask": f"{gli(1)}-seg.nii"}
    }


@pytest.mark.parametrize("prefix", ["", "P1_"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("T1W_3D_TFE", "t1n"),
        ("AX_T2_PROPELLER", "t2w"),
        ("t2_tirm_tra_dark-fluid", "t2f"),
        ("T2_SPACE_FLAIR", "t2f"),
        ("T2 FLAIR3mm", "t2f"),
        ("T1+C", "t1c"),
        ("T1_MPRAGE_post_op", "t1n"),
        ("T1 SE without contrast", "t1n"),
        ("T1_FLAIR", "is ambiguous"),
        ("T1-C", "is ambiguous"),
        ("t2_tirm_tra", "is ambiguous"),
        ("T2*", "is named as neither"),
        ("T2_star", "is named as neither"),
        ("t1_brainmask", "is named as neither"),
    ],
)
def test_discovery_series_description_is_classified_or_reported(tmp_path, prefix, name, expected):
    path, _ = create_files(tmp_path, [f"P1/{prefix}{name}", "P2/t1"])
    cohort = discover_cohort(tmp_path)
    if expected in SEQUENCES:
        assert cohort.cases[0].image(expected).path == path
    else:
        assert [(f.path, f.ignore_reason[: len(expected)]) for f in cohort.ignored_files] == [
            (path, expected)
        ]


def test_discovery_time_point_before_flair_is_part_of_the_id(tmp_path):
    create_files(tmp_path, ["P1_T1_FLAIR", "P1_T1_T2"])
    assert set(get_file_types(tmp_path)["P1_T1"]) == {"t2f", "t2w"}


@pytest.mark.parametrize(
    "names",
    [
        ("P1_t1_se", "P2_t2_tse"),
        ("Ann_t1", "Bo_t2"),
        ("001_t1", "002_t2"),
        ("t1_P1", "t2_P2"),
        ("Ann_t1_mprage", "Bo_t2_tse"),
        ("Ann_t1_mprage", "t2_tse"),
        ("2021_Ann_Ax_T1_SE", "2021_Bo_Ax_T2_FSE"),
        ("3_Ann_t1_mprage", "5_Bo_t2_tse"),
    ],
)
def test_discovery_different_ids_in_one_directory_are_not_joined(tmp_path, names):
    create_files(tmp_path, [*(f"scans/{name}" for name in names), "P9_t1"])
    assert {len(case.files) for case in find_cases(tmp_path)} == {1}


@pytest.mark.parametrize(
    "names",
    [
        ("3_t1_mprage", "9_t1_mprage_KM", "Ax T2 FSE", "Sag CUBE FLAIR"),
        ("301_T1W_3D_TFE", "1001_T1W_3D_TFE_Gd", "401_T2W_TSE", "1101_3D_FLAIR"),
        ("Ax T1 SE", "+C Ax T1 SE", "AXIAL FSE T2", "COR 3mm FLAIR"),
    ],
)
def test_discovery_series_with_acquisition_terms_are_one_case(tmp_path, names):
    create_files(tmp_path, [f"P1/{name}" for name in names])
    expected = {sequence: f"{name}.nii.gz" for sequence, name in zip(SEQUENCES, names, strict=True)}
    assert get_file_types(tmp_path) == {"P1": expected}


def test_discovery_series_of_several_patients_in_one_directory_are_grouped_by_name(tmp_path):
    series = ("Ax_T1_3", "Ax_T1_POST_9", "Cor_T2_FSE_5", "Sag_CUBE_FLAIR_6")
    create_files(tmp_path, [f"{patient}_{name}" for patient in ("Ann", "Bo") for name in series])
    assert {case.id: len(case.sequences) for case in find_cases(tmp_path)} == {"Ann": 4, "Bo": 4}


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".hdr", ".Nii.Gz"])
def test_discovery_other_formats_are_volumes(tmp_path, suffix):
    create_files(tmp_path, [f"P1/t1c{suffix}", "P1/Segmentation.seg.nrrd"], "")
    if suffix == ".hdr":
        (tmp_path / "P1" / "t1c.img").touch()
    assert [file.path.name for file in find_cases(tmp_path)[0].files] == [
        "Segmentation.seg.nrrd",
        f"t1c{suffix}",
    ]
    assert get_file_types(tmp_path) == {"P1": {"t1c": f"t1c{suffix}", "mask": "Segmentation.seg.nrrd"}}


def test_discovery_copy_in_another_format_is_ignored(tmp_path):
    _, copy = create_files(tmp_path, ["P1_t1c.nii", "P1_t1c.nrrd"], "")
    assert [file.path for file in discover_cohort(tmp_path).ignored_files] == [copy]


def test_discovery_unexplained_channel_number_does_not_stop_the_cohort(tmp_path):
    _, path = create_files(tmp_path, ["P1/t1c", "P1/localizer_0001"])
    assert [file.path for file in discover_cohort(tmp_path).ignored_files] == [path]


@pytest.mark.parametrize("patient", ["P1", gli(1)])
@pytest.mark.parametrize("visits", [["TP1"], ["TP1", "x"]])
@pytest.mark.parametrize("pattern", ["{patient}_{visit}", "{patient}/{visit}/pred"])
def test_pairing_visits_of_any_name_match_their_references(tmp_path, patient, visits, pattern):
    create_files(
        tmp_path / "ref", [f"{patient}/{visit}/{name}" for visit in visits for name in ("t1c", "seg")]
    )
    paths = create_files(tmp_path / "pred", [pattern.format(patient=patient, visit=v) for v in visits])
    references = find_references(tmp_path / "ref", TASK)
    paired, _ = pair_with_cases(find_predictions(tmp_path / "pred", TASK), references)
    assert {case: mask.paths for case, mask in paired.items()} == {
        f"{patient}_{visit}": (path,) for visit, path in zip(visits, paths, strict=True)
    }


def generate_tree(rng):
    """Return the patient of each file name in a random tree with missing files and repeated visit names."""

    def generate_name():
        letters = "".join(rng.choices(string.ascii_letters, k=rng.randint(5, 7)))
        return rng.choice(
            [
                letters,
                f"{letters}{rng.randrange(99)}",
                f"{letters} {rng.randrange(9)}",
                str(rng.randrange(10**6)),
            ]
        )

    dates = [f"2021{separator}03{separator}0{day}" for separator in ("", "-") for day in (1, 2, 3)]
    recurring_names = rng.choice([dates, [generate_name() for _ in range(3)], None])
    root = rng.choice(["", f"{generate_name()}/", "{site}/"])
    pattern = root + rng.choice(
        [
            "{patient}/{visit}/{name}",
            "{patient}/{visit}/MR/{name}",
            "{patient}/{visit}/{visit}_{name}",
            "{patient}/{visit}/{patient}_{name}",
            "{patient}/{visit}/{patient}_{visit}_{name}",
            "{patient}/{visit}/MR_{name}",
            "{patient}/{visit}_{name}",
            "{patient}/{patient}_{visit}_{name}",
            "{patient}_{name}",
            "{patient}_Ax_{name}",
        ]
    )
    names = rng.choice([(*SEQUENCES, "seg"), ("T1_MPRAGE", "T1_post", "T2_TSE", "T2_FLAIR", "seg")])
    # With few files, no sequence repeats to reveal that a directory holds several patients.
    file_count_range = rng.choice([(1, 1), (2, 5)])
    visit_count_range = rng.choice([(1, 3), (5, 9)])
    sites, patients = [generate_name() for _ in range(2)], {}
    for patient in [generate_name() for _ in range(rng.randint(2, 5))]:
        site = rng.choice(sites)
        if recurring_names:
            visits = rng.sample(recurring_names, rng.randint(1, 3))
        else:
            visits = [generate_name() for _ in range(rng.randint(*visit_count_range))]
        for visit in visits if "{visit}" in pattern else visits[:1]:
            for name in rng.sample(names, rng.randint(*file_count_range)):
                patients[pattern.format(site=site, patient=patient, visit=visit, name=name)] = patient
    # A source needs at least one image.
    patients[pattern.format(site=site, patient=patient, visit=visits[0], name=names[0])] = patient
    return patients


@pytest.mark.parametrize("seed", range(300))
def test_discovery_random_tree_never_mixes_or_splits_patients(tmp_path, seed):
    tree = generate_tree(random.Random(seed))
    patient_by_path = dict(zip(create_files(tmp_path, tree), tree.values(), strict=True))
    cohort = discover_cohort(tmp_path)
    owners = {case.id: {patient_by_path[file.path] for file in case.files} for case in cohort.cases}
    assert {len(patients) for patients in owners.values()} == {1}
    assert sum(len(case.files) for case in cohort.cases) + len(cohort.ignored_files) == len(tree)

    fold_indices = defaultdict(set)
    for index, fold in enumerate(patient_folds(get_patients(tmp_path))):
        for case_id in fold:
            fold_indices[min(owners[case_id])].add(index)
    assert {len(indices) for indices in fold_indices.values()} == {1}
