"""What a running process has cost so far."""

from pathlib import Path

import psutil


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def peak_megabytes(pid: int) -> float:
    """The most memory ever resident. The page cache counts only where it is mapped."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
