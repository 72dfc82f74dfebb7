"""What the subcommands print."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import typer

from nnunet_ext.errors import Problem

if TYPE_CHECKING:
    from nnunet_ext.evaluation import Evaluation


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_problems(problems: Sequence[Problem], severity: str = "error") -> None:
    for problem in problems:
        print(f"{severity}: {problem}", file=sys.stderr)


def finish(problems: Sequence[Problem]) -> None:
    """End a batch: list its failures, and exit with 1 if there are any."""
    if problems:
        print_problems(problems)
        print(f"{counted(len({problem.case for problem in problems}), 'case')} failed.", file=sys.stderr)
        raise typer.Exit(1)


def print_means(evaluation: "Evaluation") -> None:
    from nnunet_ext.evaluation.results import METRIC_TITLES

    print("Region " + "".join(f"{title:>13}" for title in METRIC_TITLES.values()))
    for region, summary in evaluation.summary.items():
        means = (f"{summary[metric].mean:>13.{1 if 'hd95' in metric else 3}f}" for metric in METRIC_TITLES)
        print(f"{region:<7}{''.join(means)}")
    if evaluation.note:
        print(evaluation.note)


def print_ablation(ablation: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """`ablation` has scores by step, case and region."""
    cases = next(iter(ablation.values()))
    regions, width = list(next(iter(cases.values()))), max(map(len, ablation)) + 1
    print(f"Lesion-wise Dice on {counted(len(cases), 'held-out case')}:")
    print(" " * width + "".join(f"{title:>7}" for title in [*regions, "Mean"]))
    for step, scores in ablation.items():
        means = [sum(case[region] for case in scores.values()) / len(scores) for region in regions]
        print(f"{step:<{width}}" + "".join(f"{mean:>7.3f}" for mean in [*means, sum(means) / len(means)]))
