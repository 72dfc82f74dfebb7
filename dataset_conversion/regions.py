"""nnU-Net's region form of a task's labels."""

from typing import Any

from nnunet_ext.tasks import Task


def region_form(task: Task) -> dict[str, Any]:
    """The `labels` and `regions_class_order` of a `dataset.json`, which decode back to the task's labels.

    nnU-Net paints the regions in order, each with one label. So every tissue needs one region that is the
    last to contain it: a composite for one of the tissues that it adds, and one of their own for the rest.
    """
    composites = [region for region, tissues in task.regions.items() if len(tissues) > 1]
    if not composites:
        return {}
    painted: dict[str, str] = {}  # by region, from the last to be painted to the first
    for region in [*sorted(composites, key=lambda name: len(task.regions[name])), *task.labels]:
        added = [tissue for tissue in task.all_regions[region] if tissue not in painted.values()]
        if added:
            painted |= {tissue: tissue for tissue in added[1:]} | {region: added[0]}
    # The numbered names keep the order even through a tool that sorts the keys.
    digits = len(str(len(painted)))
    order = list(reversed(painted))
    labels = {f"{place:0{digits}}_{region}": task.numbers(region) for place, region in enumerate(order, 1)}
    return {
        "labels": {"background": 0, **labels},
        "regions_class_order": [task.labels[painted[region]] for region in order],
    }
