"""Measures tierlog beside Apache Kafka and prints Markdown tables. Needs Linux and a quiet machine.

sections:
  startup      time to ready
  throughput   produce and hot fetch: MB/s, CPU and memory
  cold         replay from MinIO, with and without 50 ms added to each request
  compaction   key compaction beside Kafka's cleaner
  export       Parquet export beside a consumer that writes with pyarrow

The first three are the default and take about five minutes; the last two take five more.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from harness import ROOT

from . import cold, compaction, export, startup, throughput
from .plan import Plan
from .report import setting

SECTIONS = {
    "startup": startup.run,
    "throughput": throughput.run,
    "cold": cold.run,
    "compaction": compaction.run,
    "export": export.run,
}
DEFAULT_SECTIONS = ["startup", "throughput", "cold"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def key_counts(text: str) -> list[int]:
    return [positive(count) for count in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        "tests/bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="any of the above, or all")
    add("--megabytes", type=positive, default=2000, help="for throughput and cold (default 2000)")
    add(
        "--keys",
        type=key_counts,
        default=[1_000_000, 10_000_000],
        metavar="N,...",
        help="for compaction and export (default 1000000,10000000)",
    )
    add(
        "--rounds",
        type=positive,
        help="default 5; for compaction and export 3, or 1 above a million keys",
    )
    add("--scratch", type=Path, default=ROOT / "target/benchmarks", help="on the disk to measure")
    options = parser.parse_args()
    names = list(SECTIONS) if "all" in options.sections else options.sections or DEFAULT_SECTIONS
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}, all")
    if sys.platform != "linux":
        parser.error("the benchmark reads /proc, so it needs Linux")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding stops the servers.
    options.scratch.mkdir(parents=True, exist_ok=True)
    print(setting(options.scratch), flush=True)
    for name in names:
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=options.scratch) as scratch:
            plan = Plan(Path(scratch).resolve(), options.megabytes, options.keys, options.rounds)
            for table in SECTIONS[name](plan):
                print(f"\n{table.markdown()}", flush=True)


if __name__ == "__main__":
    main()
