"""The leaderboards' algorithm, step by step on whole arrays, with no regard for speed."""

import numpy as np
import surface_distance
from scipy import ndimage

NEIGHBOURS_18, NEIGHBOURS_26 = (ndimage.generate_binary_structure(3, rank) for rank in (2, 3))


def dilate(mask, steps):
    return ndimage.binary_dilation(mask, NEIGHBOURS_18, steps) if steps else mask


def group(mask, steps):
    numbers, count = ndimage.label(dilate(mask, steps), NEIGHBOURS_26)
    return [(numbers == number) & mask for number in range(1, count + 1)]


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum()) if a.any() or b.any() else 1


def hd95(a, b, spacing, penalty):
    if not (a.any() and b.any()):
        return penalty if a.any() or b.any() else 0
    distances = surface_distance.compute_surface_distances(a, b, spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


def unfused(labels, task, region, spacing, is_prediction):
    rules, mask = task.scoring, np.isin(labels, task.numbers(region))
    if not is_prediction:
        return group(mask, rules.steps(region))
    if rules.predictions == "as they are":
        return group(mask, 0)
    unit = np.prod(spacing) if rules.predictions.endswith("mm3") else 1
    return [
        piece for piece in group(mask, rules.steps(region)) if piece.sum() * unit > rules.size_limit(region)
    ]


def lesions(labels, task, region, spacing, is_prediction):
    pieces = unfused(labels, task, region, spacing, is_prediction)
    for other in task.scoring.fusions.get(region, ()):
        anchors = unfused(labels, task, other, spacing, is_prediction)
        fused = {}
        for index, piece in enumerate(pieces):
            key = next(
                (n for n, anchor in enumerate(anchors) if (dilate(piece, 1) & anchor).any()), f"own {index}"
            )
            fused[key] = fused.get(key, False) | piece
        pieces = list(fused.values())
    return pieces


def score(prediction, reference, task, region, spacing):
    rules, penalty = task.scoring, task.scoring.penalty_on(reference.shape)
    found = lesions(prediction, task, region, spacing, True)
    scored, excused, tp, fn = [], set(), 0, 0
    for lesion in lesions(reference, task, region, spacing, False):
        reach = dilate(lesion, rules.steps(region))
        hits = [index for index, piece in enumerate(found) if (piece & reach).any()]
        excused.update(hits)
        if lesion.sum() * np.prod(spacing) > rules.size_limit(region):
            match = np.any([found[index] for index in hits] or [np.zeros_like(lesion)], axis=0)
            scored.append((dice(lesion, match), hd95(lesion, match, spacing, penalty)))
            tp, fn = tp + bool(hits), fn + (not hits)
    fp = len(found) - len(excused)
    scored += [(0, penalty)] * fp * rules.charges_false_positives
    lesion_dice, lesion_hd95 = np.mean(scored, axis=0) if scored else (1, 0)
    whole = [np.isin(labels, task.numbers(region)) for labels in (prediction, reference)]
    scores = {"dice": dice(*whole), "hd95": hd95(*whole, spacing, penalty)}
    return scores | {"lesion_dice": lesion_dice, "lesion_hd95": lesion_hd95, "tp": tp, "fp": fp, "fn": fn}
