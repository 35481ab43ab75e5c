"""The samples of a section, and what is made of them: medians, ratios and verdicts."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

MB = 1e6
GB = 1e9

KAFKA = "Kafka"
TIERLOG = "tierlog"
DEFAULTS = "tierlog, defaults"
FLOOR = "Floor"
FIRST_RELEASE = "First release"
USUAL = "Usual"
TENFOLD = "Ten times"
COUNT = "Count"
PRICE = "On S3, US$"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


@dataclass
class Target:
    row: str
    goal: str
    measured: str
    met: bool


@dataclass
class Results:
    """Samples by row and column, both in the order of their first use."""

    rows: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def add(self, column: str, samples: Mapping[str, float]) -> None:
        for row, value in samples.items():
            self.rows.setdefault(row, {}).setdefault(column, []).append(value)

    def median(self, row: str, column: str = TIERLOG) -> float:
        return statistics.median(self.rows[row][column])

    def at_least(
        self, row: str, ratio: float, baseline: str = KAFKA, of: str = "", column: str = TIERLOG
    ) -> None:
        """tierlog's median must reach `ratio` times the baseline column's, or the row `of`'s."""
        measured = self._ratio(row, baseline, of, column)
        self._note(row, f"≥ {ratio:g}× {_name(baseline, of)}", measured, measured >= ratio)

    def at_most(
        self, row: str, ratio: float, baseline: str = KAFKA, of: str = "", column: str = TIERLOG
    ) -> None:
        measured = self._ratio(row, baseline, of, column)
        self._note(row, f"≤ {ratio:g}× {_name(baseline, of)}", measured, measured <= ratio)

    def within(self, row: str, limit: float, column: str = TIERLOG) -> None:
        worst = max(self.rows[row][column])
        self.targets.append(Target(row, f"≤ {limit:g}", figure(worst), worst <= limit))

    def reaches(self, row: str, limit: float) -> None:
        median = self.median(row)
        self.targets.append(Target(row, f"≥ {limit:g}", figure(median), median >= limit))

    def grows_at_most(self, row: str, ratio: float) -> None:
        measured = self.median(row, TENFOLD) / self.median(row, USUAL)
        self._note(row, f"≤ {ratio:g}×", measured, measured <= ratio)

    def _ratio(self, row: str, baseline: str, of: str, column: str = TIERLOG) -> float:
        reference = self.median(of, column) if of else self.median(row, baseline)
        return self.median(row, column) / reference

    def _note(self, row: str, goal: str, measured: float, met: bool) -> None:
        self.targets.append(Target(row, goal, f"{measured:.3g}×", met))


def _name(baseline: str, of: str) -> str:
    return baseline.lower() if baseline in (FLOOR, FIRST_RELEASE) and not of else baseline
