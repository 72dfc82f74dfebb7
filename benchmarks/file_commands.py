"""Time the commands that work on files, and their functions, on a cohort and on ten times as much.

Real full-size cases, and real predictions with their references, are repeated under new names.
"""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from commands import TASK, labelled_cases, repeat, row
from table import DATA, Row, print_table, seconds_of

from nnunet_ext.dataset_conversion import check, convert, split
from nnunet_ext.evaluation import compare, evaluate
from nnunet_ext.postprocessing import fit_rules, postprocess
from nnunet_ext.postprocessing.radiomics import radiomics
from nnunet_ext.submission import submit_check, submit_zip

SCAN_COUNTS, MASK_COUNTS = (20, 200), (45, 450)
LABELS = (1, 2, 3)
STOCK_APPLYING = """
import pickle
from nnunetv2.{module} import apply_postprocessing_to_folder
steps = pickle.load(open({folder!r} + "/postprocessing.pkl", "rb"))
apply_postprocessing_to_folder({folder!r}, {folder!r} + "-out", *steps, {plans!r}, {dataset!r}, 2)
"""


def stock(module: str, function: str, *arguments: object) -> list[object]:
    code = f"from nnunetv2.{module} import {function}; {function}(*{arguments!r})"
    return ["python", "-c", code]


def time_scans(source: Path, count: int, work: Path) -> Iterator[Row]:
    scans = repeat(
        labelled_cases(convert(source, 1, task=TASK, workdir=work / "seed").folder), count, work / "scans"
    )
    size = f"{count} cases"
    raw = work / "nnUNet_raw" / f"Dataset001_{TASK}"
    converting = ["convert", scans, "--dataset-id", 1, "--workdir", work]
    yield row(size, converting, lambda: convert(scans, 2, workdir=work))
    verify = stock("experiment_planning.verify_dataset_integrity", "verify_dataset_integrity", str(raw), 2)
    yield row(size, ["check", scans], lambda: check(scans), verify)
    packing = ["submit", "zip", raw / "labelsTr", "--task", TASK, "--images", scans, "-o", work / "a.zip"]
    yield row(size, packing, lambda: submit_zip(raw / "labelsTr", scans, TASK, work / "b.zip"))
    checking = ["submit", "check", work / "a.zip", "--task", TASK, "--images", scans]
    yield row(size, checking, lambda: submit_check(work / "b.zip", TASK, scans))
    yield row(size, ["radiomics", scans, "-o", work / "a.csv"], lambda: radiomics(scans, work / "b.csv"))
    yield row(size, ["split", 1, "--workdir", work], lambda: split(2, workdir=work))


def time_masks(predictions: Path, references: Path, count: int, work: Path) -> Iterator[Row]:
    groups = [
        {"pred/{}.nii.gz": path, "ref/{}.nii.gz": references / path.name}
        for path in sorted(predictions.glob("*.nii.gz"))
    ]
    repeat(groups, count, work)
    size = f"{count} cases"
    pred, ref, rules = work / "pred", work / "ref", work / "rules.json"
    yield row(
        size,
        ["evaluate", pred, ref, "--task", TASK, "-o", work / "a"],
        lambda: evaluate(pred, ref, TASK, work / "b"),
    )

    # Stock post-processing tries only keeping the largest component. It is too slow to wait for at scale.
    fitting = applying = ()
    if count == MASK_COUNTS[0]:
        plans = {"image_reader_writer": "SimpleITKIO", "label_manager": "LabelManager"}
        dataset = {"labels": {"background": 0, **{str(n): n for n in LABELS}}, "file_ending": ".nii.gz"}
        copy = repeat([{"{}.nii.gz": group["pred/{}.nii.gz"]} for group in groups], count, work / "stock")
        module = "postprocessing.remove_connected_components"
        fitting = stock(module, "determine_postprocessing", str(copy), str(ref), plans, dataset, 2)
        code = STOCK_APPLYING.format(module=module, folder=str(copy), plans=plans, dataset=dataset)
        applying = ["python", "-c", code]
    yield row(
        size,
        ["fit-rules", pred, ref, "--task", TASK, "-o", rules],
        lambda: fit_rules(pred, ref, TASK),
        fitting,
    )
    cleaning = ["postprocess", pred, "-o", work / "c", "--rules", rules]
    yield row(size, cleaning, lambda: postprocess(pred, work / "d", rules), applying)
    evaluate(work / "c", ref, TASK, work / "cleaned")
    pair = [work / "a", work / "cleaned"]
    yield row(size, ["compare", *pair, "-o", work / "e"], lambda: compare(pair, work / "f"))


def measure() -> Iterator[Row]:
    logging.disable()
    yield Row("`--help`", min(seconds_of("nnunet-ext", "--help") for _ in range(3)), most=0.3)
    pairs = DATA / "pairs" / "real_gli"
    for scans, masks in zip(SCAN_COUNTS, MASK_COUNTS, strict=True):
        with tempfile.TemporaryDirectory() as work:
            yield from time_scans(DATA / "native", scans, Path(work, "scans"))
            yield from time_masks(pairs / "prediction", pairs / "reference", masks, Path(work, "masks"))


if __name__ == "__main__":
    print_table(measure())
