"""What a running process has cost so far."""

import time
from pathlib import Path

from harness.server import Tierlog


class CpuMeter:
    """User and system time of all of a process's threads, from now on."""

    def __init__(self, pid: int) -> None:
        # Linux's clock for another process. Unlike /proc/PID/stat, it is finer than a tick.
        self._clock = ~pid << 3 | 2
        self._began = time.clock_gettime(self._clock)

    def seconds(self) -> float:
        return time.clock_gettime(self._clock) - self._began


def bucket_requests(server: Tierlog) -> dict[str, float]:
    metrics = server.metrics()
    name = 'tierlog_bucket_requests_total{{operation="{}"}}'
    return {kind: metrics[name.format(kind)] for kind in ("get", "put", "list", "delete")}


def peak_megabytes(pid: int) -> float:
    """The most memory ever resident. The page cache counts only where it is mapped."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
