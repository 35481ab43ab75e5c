"""What compaction and export share: a fresh broker each round, at two numbers of keys."""

from collections.abc import Callable, Mapping
from pathlib import Path

from .plan import Plan
from .results import Results

PARTITIONS = 4
SPEED = "MB/s"
_ROUNDS_BY_KEYS = {1_000_000: 5, 10_000_000: 1}

Round = Callable[[Path, int], dict[str, float]]


def compare(
    plan: Plan, results: Results, job: str, columns: Mapping[str, Round], goal: float
) -> None:
    for size, rounds in _ROUNDS_BY_KEYS.items():
        keys = plan.sized(size)
        name = f"{job} of {keys:,} keys"
        for _ in plan.rounds(name, rounds):
            for column, measure in columns.items():
                with plan.directory() as directory:
                    samples = measure(directory, keys)
                results.add(column, {f"{name}: {row}": value for row, value in samples.items()})
        results.at_least(f"{name}: {SPEED}", goal)
