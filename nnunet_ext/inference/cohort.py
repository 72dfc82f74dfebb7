"""Predict a folder of cases."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nnunet_ext.batch import progress_bar, worker_count
from nnunet_ext.cases import Case
from nnunet_ext.cohorts import Sources
from nnunet_ext.errors import InputError, Problem, UsageError
from nnunet_ext.evaluation.overlays import shown_sequence
from nnunet_ext.folds import cases_by_patient
from nnunet_ext.inference.models import Folds
from nnunet_ext.inference.prediction import Estimate
from nnunet_ext.inference.predictor import Precision, Predictor, Scan
from nnunet_ext.inference.results import Predictions, ResultDirectory
from nnunet_ext.inference.tiling import DEFAULT_MIRRORS
from nnunet_ext.io.hashing import hash_file, hash_file_sample
from nnunet_ext.io.mask_directory import CaseInputs
from nnunet_ext.storage import PathLike
from nnunet_ext.tasks import TaskLike
from nnunet_ext.volumes import Volume, list_volume_files


def predict(
    source: Sources,
    output: PathLike,
    models: Sources,
    *,
    folds: Folds = None,
    weights: Sequence[float] | None = None,
    vote: bool = False,
    mirrors: int = DEFAULT_MIRRORS,
    device: str = "auto",
    precision: Precision = "auto",
    task: TaskLike | None = None,
    resample: bool = False,
    allow_skull: bool = False,
    probabilities: bool = False,
    overlays: bool = False,
    shard: tuple[int, int] | None = None,
) -> Predictions:
    """Write `output/CASE.nii.gz` for each case, and `volumes.csv`. Results that are up to date are kept.

    With `shard=(index, count)`, several processes fill one folder. A last call without it writes the table.
    """
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise UsageError.at("shard", f"is {index} of {count}", "Count the shards from 0")
    predictor = Predictor(
        models,
        folds=folds,
        weights=weights,
        vote=vote,
        mirrors=mirrors,
        device=device,
        precision=precision,
        task=task,
        resample=resample,
        allow_skull=allow_skull,
    )
    every = predictor.find_cases(source)
    cases = {case.id: case for case in every[index::count]}
    results = ResultDirectory(
        Path(output),
        predictor.task,
        _method(predictor),
        predictor.channels,
        with_probabilities=probabilities,
        with_overlays=overlays,
    )
    patients = {case.id: case.stated_patient for case in every if case.stated_patient}
    with results.lock(shard):
        # Other cohorts may share the directory, if the same models and options made their masks.
        results.require_only(
            [*(case.id for case in every), *filter(results.is_computed_from, results.read_summaries())]
        )
        status = results.get_cache_status(_read_inputs, cases)
        if status.pending:
            predictor.expected_cases = len(status.pending)
            predictor.load()
        results.prepare(status, [group for group in cases_by_patient(patients) if len(group) > 1])
        problems = _predict_all(
            predictor, {case: cases[case] for case in status.pending}, status.pending, results
        )
        result = results.collect_results(status, problems)
        if shard is None:
            results.write_volumes(result)
    return result


def _read_inputs(case: Case) -> CaseInputs:
    content = sorted(
        (file.sequences, hash_file(path)) for file in case.files for path in list_volume_files(file.path)
    )
    return CaseInputs.from_files((file.path for file in case.files), content)


def _method(predictor: Predictor) -> object:
    pipeline = predictor.pipeline
    members = [
        [m.trainer, m.configuration_name, m.mirror_axes, m.orientation, *map(hash_file_sample, m.files)]
        for m in pipeline.models
    ]
    rules = pipeline.rules and pipeline.rules.model_dump()
    # `resample` and `allow_skull` only let more cases in, so they outdate no result.
    return [members, pipeline.shares, pipeline.vote, rules, predictor.mirrors, predictor.dtype]


def _predict_all(
    predictor: Predictor,
    cases: Mapping[str, Case],
    inputs: Mapping[str, CaseInputs],
    results: ResultDirectory,
) -> list[Problem]:
    """Threads read the next cases and write the last ones while the networks run, a few at a time."""
    problems: list[Problem] = []

    @contextmanager
    def noting_failure(case: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problems.extend(replace(problem, case=case) for problem in error.problems)

    def write(case: str, scan: Scan, estimate: Estimate) -> None:
        with noting_failure(case):
            shown = Volume(scan.case.images[shown_sequence(list(scan.case.images))].data, estimate.grid)
            results.write_prediction(case, inputs[case], predictor.finish(scan, estimate), shown)

    ahead = 1 if predictor.device.type == "cpu" else max(worker_count() // 2, 1)
    waiting = deque(cases.values())
    reading: deque[Future[Scan]] = deque()
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(2 * ahead) as pool, progress_bar("Predicting", len(cases)) as advance:
        for case in cases:
            while waiting and len(reading) <= ahead:
                reading.append(pool.submit(predictor.read, waiting.popleft()))
            with noting_failure(case):
                scan = reading.popleft().result()
                writing.append(pool.submit(write, case, scan, predictor.estimate(scan, advance)))
            while len(writing) > ahead:
                writing.popleft().result()
        for written in writing:
            written.result()
    return problems
