"""Tables of medians, and the machine that they came from."""

import os
import platform
import statistics
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from harness import kafka, server

MB = 1e6
GB = 1e9


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(samples: list[float]) -> str:
    if not samples:
        return ""
    median = _figure(statistics.median(samples))
    if len(samples) == 1:
        return median
    return f"{median} ({_figure(min(samples))}–{_figure(max(samples))})"


@dataclass
class Table:
    """Samples by row and column, both in the order of their first use."""

    title: str
    _rows: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    _remarks: list[str] = field(default_factory=list)

    def add(self, column: str, samples: Mapping[str, float]) -> None:
        for row, value in samples.items():
            self._rows.setdefault(row, {}).setdefault(column, []).append(value)

    def ratio(self, row: str, column: str, baseline: str) -> float:
        cells = self._rows[row]
        return statistics.median(cells[column]) / statistics.median(cells[baseline])

    def target(self, goal: str, measured: str, met: bool) -> None:
        self._remarks.append(f"- {'Met' if met else '**Missed**'}: {goal} ({measured}).")

    def remark(self, text: str) -> None:
        self._remarks.append(f"- {text}")

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for cells in self._rows.values() for column in cells))
        grid = [["", *columns]]
        for row, cells in self._rows.items():
            grid.append([row, *(_cell(cells.get(column, [])) for column in columns)])
        widths = [max(map(len, texts)) for texts in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, texts, widths))} |" for texts in grid]
        return "\n".join([f"### {self.title}", "", *lines, "", *self._remarks]).rstrip()


def _first_line(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).splitlines()[0]


def setting(scratch: Path) -> str:
    models = (
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    )
    mounts = [
        m for m in psutil.disk_partitions(True) if scratch.resolve().is_relative_to(m.mountpoint)
    ]
    file_system = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    return (
        f"Hardware: {len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {file_system}, "
        f"Linux {platform.release()}; load average {os.getloadavg()[0]:.1f} at the start.\n"
        f"Software: {_first_line(server.binary(), '--version')}; "
        f"Apache Kafka {kafka.version()} on {_first_line('java', '--version')}.\n"
        "Cells are medians, with the range in brackets. A MB is 10^6 bytes."
    )
