import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import NAMES_2023, SHAPE, gli, load, load_json, save, tumour
from rules_helpers import TASK, cohort, with_speck

from nnunet_ext.errors import InputError
from nnunet_ext.evaluation import evaluate
from nnunet_ext.evaluation.statistics import standard_error
from nnunet_ext.postprocessing import Rules, fit_rules, fitting, postprocess, write_fit_report

WIDE = (44, 30, 20)


def mean_dice(scores):
    return np.mean([list(regions.values()) for regions in scores.values()])


def lesion_dice_after(rules, folder, references, images=None):
    """By case and ranked region, through the files."""
    assert not postprocess(folder, folder.with_name("clean"), rules, images=images).problems
    scores = evaluate(folder.with_name("clean"), references, TASK, only_predicted=True).scores
    return {case: {name: of[name].lesion_dice for name in ("WT", "TC", "ET")} for case, of in scores.items()}


def two_kinds(folder, numbers, is_satellite_real):
    """Small dark tumours and large bright ones. Each is predicted with a satellite of 64 to 125 voxels."""
    pairs = []
    for number in numbers:
        random, kind = np.random.default_rng(number), number % 2
        reference = np.zeros(WIDE, np.uint8)
        x, y, z = random.integers(0, 3, 3) + ((18, 22, 14) if kind else (11, 11, 9))
        reference[1:x, 1:y, 1:z] = 2
        reference[2 : x - 1, 2 : y - 1, 2 : z - 1] = 3
        prediction, (x, y, z) = reference.copy(), random.integers(4, 6, 3)
        prediction[35 : 35 + x, 4 : 4 + y, 4 : 4 + z] = 3
        pairs.append((prediction, prediction if is_satellite_real(kind, random) else reference))
        for ending in NAMES_2023[:4]:
            image = random.normal(300, 20, WIDE) + (reference > 0) * random.normal(
                300 * kind, 10 + 60 * kind, WIDE
            )
            save(folder / "scans" / f"{gli(number)}{ending}.nii", image.astype(np.int16))
    return *cohort(folder, pairs, list(map(gli, numbers))), folder / "scans"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The large kind's satellites are real, and the small kind's are false."""
    folder = tmp_path_factory.mktemp("planted")
    seen, unseen = (
        two_kinds(folder / name, numbers, lambda kind, _: kind)
        for name, numbers in [("seen", range(20)), ("unseen", range(100, 108))]
    )
    return fit_rules(*seen[:2], TASK, folder / "rules.json", images=seen[2]), folder, seen, unseen


def test_subtypes_that_need_opposite_thresholds_beat_every_global_rule_on_unseen_cases(planted):
    fit, folder, _, unseen = planted
    assert fit.rules == Rules.read(folder / "rules.json")
    assert (fit.subtypes.count, fit.rules.needs_images) == (2, True)
    assert mean_dice(lesion_dice_after(folder / "rules.json", *unseen)) == 1
    # A global rule keeps all satellites, some, or none.
    for size in (0, 75, 100, 110, 150):
        rules = Rules(task=TASK, min_component_mm3={"ET": size})
        assert mean_dice(lesion_dice_after(rules, *unseen)) < 0.9
    assert [mean_dice(scores) for scores in fit.ablation.values()] == pytest.approx([0.75, 0.75, 1])
    assert list(fit.ablation) == ["unprocessed", "global rules", "per-subtype rules"]


def test_the_ablation_holds_each_patient_out_of_the_subtypes_too(planted, monkeypatch):
    real, fitted_on = fitting.fit_subtypes, []
    monkeypatch.setattr(
        fitting, "fit_subtypes", lambda *given: fitted_on.append(set(given[0])) or real(*given)
    )
    predictions, references, scans = planted[3]
    fit_rules(predictions, references, TASK, images=scans)
    *folds, everything = fitted_on
    assert sorted(case for fold in folds for case in everything - fold) == [gli(n) for n in range(100, 108)]


def test_subtypes_that_need_nothing_different_get_no_rules(tmp_path):
    predictions, references, scans = two_kinds(tmp_path, range(20), lambda _, random: random.random() < 0.5)
    fit = fit_rules(predictions, references, TASK, images=scans)
    assert (fit.subtypes.count, fit.rules.subtypes, fit.rules.describe()) == (2, None, "changes nothing")
    assert not fit.rules.needs_images


def test_the_papers_preset_gives_every_subtype_a_rule_on_its_grids(planted):
    predictions, references, scans = planted[2]
    fit = fit_rules(predictions, references, TASK, images=scans, preset="paper")
    assert list(fit.rules.subtype_rules) == list(range(fit.subtypes.count))
    assert fit.subtypes.preset == "paper"
    for rule in (fit.rules, *fit.rules.subtype_rules.values()):
        assert (rule.leave_holes, rule.min_component_mm3) == (True, {})
        assert set(rule.min_component_voxels.values()) <= set(range(0, 501, 25))


def test_the_report_shows_the_subtypes_the_rules_and_earlier_steps_as_text(planted):
    fit, folder, *_ = planted
    assert "unprocessed" in (folder / "rules.report.html").read_text()
    before = fit.ablation["unprocessed"]
    halved = {case: {region: dice / 2 for region, dice in of.items()} for case, of in before.items()}
    steps = {"<b>good": before, "poor": halved, "fitted weights": before}
    write_fit_report(folder / "report.html", fit, steps, {"<b>good": 1, "poor": 0})
    page = BeautifulSoup((folder / "report.html").read_text(), "html.parser")
    rows = [[cell.text for cell in row.select("th, td")] for row in page.table.select("tr")[1:]]
    # Ten cases score 1 and ten 0.5, so the error is 0.25 / sqrt(19).
    assert [(row[0], *row[-2:]) for row in rows] == [
        ("<b>good", "0.750 ± 0.057", ""),
        ("poor", "0.375 ± 0.029", ""),
        ("fitted weights", "0.750 ± 0.057", "+0.000 ± 0.000"),
        ("global rules", "0.750 ± 0.057", "+0.000 ± 0.000"),
        ("per-subtype rules", "1.000 ± 0.000", "+0.250 ± 0.057"),
    ]
    assert len(page.select("circle")) == 20
    assert "removes components of ET under 150 mm³" in page.text
    assert next(iter(fit.subtypes.marks()[1])) in page.text
    assert not page.select("[src], [href], script")


def test_repeated_scans_of_a_patient_do_not_shrink_the_standard_error():
    values = np.array([0.2, 0.9, 0.4])
    assert standard_error(values.repeat(4), list("aaaabbbbcccc")) == pytest.approx(
        values.std(ddof=1) / 3**0.5
    )


def test_the_fit_removes_specks_and_keeps_small_true_parts(tmp_path, run):
    predictions, references = cohort(tmp_path, [(with_speck(tumour(), 3), tumour())] * 6)
    fitted = run("fit-rules", predictions, references, "--task", TASK, "-o", tmp_path / "rules.json")
    assert (fitted.code, "removes components of ET under 10 mm³." in fitted.out) == (0, True)
    stored = load_json(tmp_path / "rules.json")
    assert stored["min_component_mm3"] == {"NETC": 0, "SNFH": 0, "ET": 10}
    assert stored["evidence"] == {"metric": "lesion_dice", "cases": 6, "unprocessed": 0.5, "held_out": 1}

    assert (
        run("postprocess", predictions, "-o", tmp_path / "out", "--rules", tmp_path / "rules.json").code == 0
    )
    assert np.array_equal(load(tmp_path / "out" / f"{gli(0)}.nii.gz"), tumour())


def with_enhancement(side, size):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:side, :side, :side] = 2
    mask[1 : 1 + size, 1 : 1 + size, 1 : 1 + size] = 3
    return mask


@pytest.mark.parametrize(("preset", "share", "target"), [("default", 0.075, "SNFH"), ("paper", 0.1, "NETC")])
def test_a_rare_tissue_is_redefined_where_its_size_tells_nothing(tmp_path, preset, share, target):
    pairs = [(with_enhancement(16, 6), with_enhancement(16, 0)), (with_enhancement(9, 5),) * 2] * 6
    rules = fit_rules(*cohort(tmp_path, pairs), TASK, preset=preset).rules
    assert rules.model_dump()["redefine"] == {"ET": {"below_share": share, "becomes": target}}


def test_only_the_papers_preset_keeps_a_rule_that_helps_just_one_patient(tmp_path):
    pairs = [(with_speck(tumour()), tumour())] * 5 + [(tumour(), tumour())] * 5
    names = [gli(0, scan) for scan in range(5)] + [gli(number) for number in range(1, 6)]
    default, paper = (
        fit_rules(*cohort(tmp_path, pairs, names), TASK, preset=name) for name in ("default", "paper")
    )
    assert default.rules.describe() == "changes nothing"
    assert paper.rules.min_component_voxels == {"NETC": 0, "SNFH": 25, "ET": 0}
    assert paper.ablation["global rules"] == paper.ablation["unprocessed"]


def test_with_nothing_planted_unseen_cases_come_to_no_harm(tmp_path):
    """Satellites of any size are real in two cases of three, so every removal loses on average."""

    def pair(random):
        reference = np.pad(tumour(), ((0, 24), (0, 6), (0, 4)))
        prediction, (x, y, z) = reference.copy(), random.integers(4, 9, 3)
        prediction[30 : 30 + x, 4 : 4 + y, 4 : 4 + z] = random.integers(1, 4)
        return prediction, prediction if random.random() < 2 / 3 else reference

    kept = {"default": 0, "paper": 0}
    for seed in range(4):
        random = np.random.default_rng(seed)
        folders = cohort(tmp_path, [pair(random) for _ in range(15)])
        for preset in kept:
            kept[preset] += fit_rules(*folders, TASK, preset=preset).rules.describe() != "changes nothing"
    assert kept["default"] == 0 < kept["paper"]


def test_a_bad_case_is_reported_and_the_others_are_fitted(tmp_path):
    predictions, references = cohort(tmp_path, [(with_speck(tumour()), tumour())] * 5)
    (predictions / f"{gli(0)}.nii.gz").write_bytes(b"cut short")
    (references / f"{gli(1)}.nii.gz").unlink()
    fit = fit_rules(predictions, references, TASK)
    assert ([problem.case for problem in fit.problems], fit.evidence.cases) == ([gli(0), gli(1)], 3)
    assert (fit.rules.min_component_mm3["SNFH"], list(fit.ablation)) == (10, ["unprocessed", "global rules"])


def test_one_patient_is_too_few(tmp_path):
    with pytest.raises(InputError, match="fewer than two patients"):
        fit_rules(*cohort(tmp_path, [(tumour(), tumour())]), TASK)


def test_in_fold_predictions_are_refused(tmp_path):
    save(tmp_path / "fold_all" / "validation" / f"{gli(1)}.nii.gz", tumour())
    with pytest.raises(InputError, match="own training cases"):
        fit_rules(tmp_path, tmp_path, TASK)


def test_rules_fitted_on_half_the_real_patients_help_the_others(real_data, tmp_path):
    pairs, halves = real_data / "pairs" / "real_gli", [tmp_path / name / "pred" for name in ("even", "odd")]
    for path in (pairs / "prediction").iterdir():
        half = halves[int(path.name[10:15]) % 2]
        half.mkdir(parents=True, exist_ok=True)
        (half / path.name).symlink_to(path)
    scores = {}
    for seen, unseen in (halves, halves[::-1]):
        scores |= lesion_dice_after(
            fit_rules(seen, pairs / "reference", TASK).rules, unseen, pairs / "reference"
        )
    assert mean_dice(scores) >= 0.52
