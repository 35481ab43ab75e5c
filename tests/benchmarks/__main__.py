"""Measures tierlog beside Apache Kafka and prints Markdown tables. Needs Linux and a quiet machine.

sections:
  throughput   bulk produce and hot fetch beside their floors; memory
  small        one record in each request, unsynced and synced
  latency      from produce to consume, alone and beside background work
  stock-tools  bulk produce and fetch by Kafka's own perf tools
  compaction   key compaction beside Kafka's cleaner
  export       Parquet export beside a consumer that writes with pyarrow
  typed-export typed columns from JSON and Avro, beside DuckDB
  startup      time to ready
  partitions, connections, segments, replays
               growth: the usual number of each, and ten times that
  cluster      three nodes beside three Kafka brokers; moving a replica; failover
  synced       small writes over few and many partitions, on both brokers' defaults
  regression   produce, fetch, latency and time to ready, beside the first release
  history      stored bytes, uploads, cold replay and searches, beside the first release
  points       what restore points cost, and waiting for them
  cost         bucket requests and their price
  doc          no measurement: writes the latest results into docs/performance.md

The default is all of them, which takes up to an hour.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import ROOT

from . import (
    cluster,
    compaction,
    cost,
    export,
    growth,
    history,
    latency,
    points,
    regression,
    report,
    small,
    startup,
    stock_tools,
    synced,
    throughput,
    typed_export,
)
from .plan import Plan
from .results import Results

TABLES: dict[str, dict[str, Callable[[Plan, Results], None]]] = {
    "comparison": {
        "throughput": throughput.run,
        "small": small.run,
        "latency": latency.run,
        "stock-tools": stock_tools.run,
        "compaction": compaction.run,
        "export": export.run,
        "typed-export": typed_export.run,
        "startup": startup.run,
    },
    "synced": {"synced": synced.run},
    "regression": {"regression": regression.run},
    "history": {"history": history.run},
    "growth": {each.noun: partial(growth.run, each) for each in growth.DIMENSIONS},
    "cluster": {"cluster": cluster.run},
    "points": {"points": points.run},
    "cost": {"cost": cost.run},
}
SECTIONS = {name: run for sections in TABLES.values() for name, run in sections.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        "tests/bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="any of the above")
    add("--scale", type=float, default=1, help="multiplies every size; such results are not kept")
    add("--rounds", type=int, help="default 5, fewer for the longest; such results are not kept")
    add("--scratch", type=Path, default=ROOT / "target/benchmarks", help="on the disk to measure")
    options = parser.parse_args()
    known = [*SECTIONS, "doc"]
    if unknown := [name for name in options.sections if name not in known]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(known)}")
    if options.scale <= 0 or (options.rounds or 1) < 1:
        parser.error("--scale and --rounds must be positive")
    if sys.platform != "linux":
        parser.error("the benchmark reads /proc, so it needs Linux")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding stops the servers.
    options.scratch.mkdir(parents=True, exist_ok=True)
    print(report.setting(options.scratch), flush=True)
    for name in options.sections or known:
        if name == "doc":
            report.write_doc(TABLES, options.scratch)
            continue
        results = Results()
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=options.scratch) as scratch:
            SECTIONS[name](Plan(Path(scratch).resolve(), options.scale, options.rounds), results)
        print(f"\n{report.markdown(results)}", flush=True)
        if options.scale == 1 and not options.rounds:
            report.save(name, results)


if __name__ == "__main__":
    main()
