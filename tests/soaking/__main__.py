"""Runs the soak, and exits with 1 if a record was lost, doubled, reordered or wrongly shown."""

import argparse
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness.minio import Minio

from . import cluster, disasters
from .run import soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="default: %(default)s")
    parser.add_argument(
        "--cluster",
        type=int,
        metavar="FAULTS",
        help="run three nodes through this many faults instead",
    )
    parser.add_argument(
        "--disasters",
        type=int,
        metavar="COUNT",
        help="lose every disk under an exactly-once pipeline this often instead",
    )
    parser.add_argument(
        "--pause",
        type=float,
        default=0.5,
        help="mean seconds between kills, if the clients keep up (%(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="fixes the choices, not the timing",
    )
    options = parser.parse_args()
    if options.kills < 0 or not 0 <= options.pause < 3600:
        parser.error("--kills must be 0 or more, and --pause from 0 to 3600")

    directory = Path(tempfile.mkdtemp(prefix="tierlog-soak-"))
    print(
        f"Seed {options.seed}. Data and logs stay in {directory} if anything is wrong.", flush=True
    )
    with Minio(directory / "minio") as minio:
        if options.disasters is not None:
            report = disasters.soak(
                directory, minio, options.disasters, options.seed, partial(print, flush=True)
            )
        elif options.cluster is None:
            report = soak(
                directory, minio, options.kills, options.pause, options.seed, progress=True
            )
        else:
            report = cluster.soak(
                directory, minio, options.cluster, options.seed, partial(print, flush=True)
            )
    for name, figure in report.figures.items():
        print(f"{figure:>10,}  {name}")
    for anomaly in report.anomalies:
        print(f"ANOMALY: {anomaly}")
    if report.anomalies:
        return 1
    print("No anomalies.")
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
