"""A step of a study: one function call, with what it needs and what it leaves."""

import json
from collections.abc import Sequence
from typing import Any

from nnunet_ext.io.hashing import hash_content
from nnunet_ext.storage import Record


class Step(Record):
    """Paths count from the study's folder, so that it can be moved."""

    name: str
    action: str
    """`module:function`, which is called with the folder and `arguments`, and may return case problems."""
    arguments: dict[str, Any] = {}
    needs: tuple[str, ...] = ()
    key: str = ""
    """Changes whenever the result would."""

    output: str | None = None
    """What is cleared away once the step is out of date."""
    proof: str | None = None
    """What a finished step has left, if not just `output`."""
    only_if: str | None = None
    """Without this path the step is skipped."""
    bytes: int = 0

    gpu: bool = False
    """The action also takes `device`, and continues where it was stopped."""
    cases: int = 0
    """For a prediction, whose action also takes `shard`."""
    is_precious: bool = False
    """Its output holds weights, or masks that a user may have corrected, and so is never deleted."""
    trains: bool = False
    """Too dear to repeat merely because something that it needs was made again, unchanged."""

    @property
    def written(self) -> list[str]:
        """Its output, and its proof if that lies elsewhere."""
        is_apart = self.proof and self.output and not self.proof.startswith(f"{self.output}/")
        return [path for path in (self.output, self.proof if is_apart else None) if path]


class Graph:
    """Steps in an order in which they can run."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}

    def add(self, step: Step, identity: object = None) -> str:
        """`identity` stands in for the arguments where those are paths, whose content is what matters."""
        own = step.arguments if identity is None else identity
        content = json.dumps([own, {need: self.steps[need].key for need in step.needs}], sort_keys=True)
        self.steps[step.name] = step.model_copy(update={"key": hash_content(content.encode())})
        return step.name


def with_shards(steps: Sequence[Step], most: int, least_cases: int) -> list[Step]:
    """Put shards before each prediction, which then only gathers their results."""
    expanded = []
    for step in steps:
        count = min(most, step.cases // least_cases)
        shards = [
            step.model_copy(
                update={
                    "name": f"{step.name}.shard-{index + 1}",
                    "arguments": step.arguments | {"shard": (index, count)},
                    "output": None,
                    "proof": None,
                }
            )
            for index in range(count if count > 1 else 0)
        ]
        needs = (*step.needs, *(shard.name for shard in shards))
        expanded += [*shards, step.model_copy(update={"needs": needs})]
    return expanded
