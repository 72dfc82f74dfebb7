"""Decide which task a set of cases, masks or models follows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from nnunet_ext.dataset_json import read_dataset_json
from nnunet_ext.errors import UsageError, listing
from nnunet_ext.tasks import Task, TaskLike, get_task, tasks_naming


def detect_task(
    location: Path,
    *,
    override: TaskLike | None = None,
    dataset_json_paths: Iterable[Path | None] = (),
    case_ids: Sequence[str] = (),
    select_edition: Callable[[list[Task]], Task] | None = None,
    get_default: Callable[[], Task | None] = lambda: None,
) -> Task:
    """Return the task from the first of these that gives one.

    1. `override`.
    2. The task recorded in the first of `dataset_json_paths` that has one.
    3. The built-in tasks whose ID patterns match `case_ids`. `select_edition` gets those that match the first
       ID, oldest first. Without it, the newest edition of the most common data set is taken.
    4. The result of `get_default`.

    Raises `UsageError` for `location` if none does.
    """
    if override:
        return get_task(override)
    for path in filter(None, dataset_json_paths):
        if origin := read_dataset_json(path).nnunet_ext:
            return get_task(origin.task)
    editions = {case_id: tasks_naming(case_id) for case_id in case_ids}
    if editions and all(editions.values()):
        if select_edition:
            return select_edition(editions[case_ids[0]])
        return _select_most_common_task([tasks[-1] for tasks in editions.values()], location)
    if default := get_default():
        return default
    unknown_id = next((case_id for case_id, tasks in editions.items() if not tasks), location.name)
    remedy = "Pass --task with the task whose label numbers it follows, or with your own TOML file"
    raise UsageError.at(location, f"{unknown_id} is not an ID of any known data set", remedy)


def _select_most_common_task(tasks: Sequence[Task], location: Path) -> Task:
    distinct = [get_task(name) for name, _ in Counter(task.name for task in tasks).most_common()]
    if len({(task.sequences, task.radiomics_spacing) for task in distinct}) > 1:
        cause = f"mixes {listing(task.name for task in distinct)}, which are measured differently"
        raise UsageError.at(location, cause, "Name one as --task")
    return distinct[0]
