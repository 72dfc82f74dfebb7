"""Search for the rule that scores best on some cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nnunet_ext.evaluation.pieces import Integers
from nnunet_ext.names import region_name
from nnunet_ext.postprocessing.forecast import Forecast
from nnunet_ext.postprocessing.rules import Limits
from nnunet_ext.postprocessing.subtypes import Preset
from nnunet_ext.tasks import Task

# A smaller difference between two mean scores is rounding.
NO_GAIN = 1e-9

# Gives rules that differ from one in a single respect.
Move = Callable[[Limits], list[Limits]]


@dataclass(frozen=True)
class Method:
    sizes: Sequence[float]
    in_voxels: bool
    leave_holes: bool
    shares: Sequence[float]
    only_target: str | None
    """Without one, a tissue may become any other."""
    tries_both_orders: bool
    """Whether shares are also searched before sizes. They are always applied after them."""
    needs_support: bool
    """Whether a rule must also help cases that it was not fitted on."""

    def doing_nothing(self, task: Task) -> Limits:
        zeros = (0.0,) * task.label_count
        return Limits(zeros, zeros, tuple(range(task.label_count)), self.in_voxels, self.leave_holes)


METHODS: dict[Preset, Method] = {
    "default": Method(
        sizes=(0, 5, 10, 25, 50, 75, 100, 150, 200, 300, 500, 750, 1000, 1500, 2000, 3000, 5000, 7500, 10000),
        in_voxels=False,
        leave_holes=False,
        shares=(0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5),
        only_target=None,
        tries_both_orders=True,
        needs_support=True,
    ),
    "paper": Method(
        sizes=range(0, 501, 25),
        in_voxels=True,
        leave_holes=True,
        shares=[step / 20 for step in range(21)],
        only_target="NETC",
        tries_both_orders=False,
        needs_support=False,
    ),
}


def search(forecast: Forecast, cases: Integers, method: Method) -> tuple[Limits, Limits]:
    """The best rule of sizes alone, and the best that may redefine tissues too."""
    task = forecast.task
    numbers = sorted(task.labels.values())
    targets = [n for name, n in task.labels.items() if method.only_target in (None, region_name(name))]

    def resize(moved: Sequence[int], rule: Limits) -> list[Limits]:
        return [rule._replace(sizes=_with(rule.sizes, moved, size)) for size in method.sizes]

    def redefine(number: int, rule: Limits) -> list[Limits]:
        return [
            rule._replace(
                shares=_with(rule.shares, [number], share), targets=_with(rule.targets, [number], target)
            )
            for share in method.shares
            for target in targets
            if target != number
        ] or [rule]

    # A speck of several tissues vanishes only when all go together, so whole regions move as well.
    regions = [tuple(sorted(task.numbers(region))) for region in task.all_regions]
    together = dict.fromkeys([tuple(numbers), *regions])
    resizing = [partial(resize, moved) for moved in together]
    redefining = [partial(redefine, number) for number in numbers]
    ascend, nothing = partial(_ascend, forecast, cases), method.doing_nothing(task)
    sized = ascend(nothing, resizing)
    whole = [ascend(sized, redefining)]
    # Sizes that were chosen first may have wiped out a tissue that its share would have judged better.
    if method.tries_both_orders and (shared := ascend(nothing, redefining)) != nothing:
        whole.append(ascend(ascend(shared, resizing), redefining))
    return sized, _best(forecast, cases, whole)


def _ascend(forecast: Forecast, cases: Integers, start: Limits, moves: Sequence[Move]) -> Limits:
    """Make each move in turn until none helps."""
    best, idle, turn = start, 0, 0
    while idle < len(moves):
        chosen = _best(forecast, cases, [best, *moves[turn % len(moves)](best)])
        best, idle, turn = chosen, idle + 1 if chosen == best else 1, turn + 1
    return best


def _best(forecast: Forecast, cases: Integers, rules: Sequence[Limits]) -> Limits:
    """Of rules that score alike, the mildest. It is never worse than the first, so an ascent must end."""
    scores = forecast.means(rules, cases).mean(axis=1)
    enough = max(scores[0], scores.max() - NO_GAIN)
    tied = [rule for rule, score in zip(rules, scores, strict=True) if score >= enough]
    return min(tied, key=lambda rule: (sum(rule.shares), sum(rule.sizes)))


def _with[Value](values: tuple[Value, ...], places: Sequence[int], new: Value) -> tuple[Value, ...]:
    return tuple(new if place in places else old for place, old in enumerate(values))
