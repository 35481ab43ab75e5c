"""The two binaries that are compared."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT
from harness.minio import Minio
from harness.server import Tierlog, binary

from .plan import Plan
from .results import FIRST_RELEASE, TIERLOG

FIRST_COMMIT = "7ad278b"

Binaries = Mapping[str, Path]


def releases() -> Binaries:
    """By column. The first release is built from git, unless TIERLOG_FIRST_RELEASE names it."""
    source = ROOT / "target/benchmarks" / FIRST_COMMIT
    first = Path(os.environ.get("TIERLOG_FIRST_RELEASE", source / "target/release/tierlog"))
    if not first.exists():
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", FIRST_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        build = ["cargo", "build", "--release", "--locked", "--target-dir=target"]
        subprocess.run(build, cwd=source, check=True)
    return {FIRST_RELEASE: first, TIERLOG: binary()}


@contextmanager
def serving(plan: Plan, program: Path, minio: Minio) -> Iterator[Tierlog]:
    """A fresh server on a fresh bucket."""
    with plan.directory() as directory:
        # The ownership check's requests would count as a seek's.
        server = Tierlog(directory, minio.bucket(), {"bucket.poll.interval.ms": 3_600_000})
        server.program = program
        with server:
            yield server
