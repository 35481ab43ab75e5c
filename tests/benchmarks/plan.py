"""How much a section measures, and where it keeps its files."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    scratch: Path
    megabytes: int
    key_counts: list[int]
    chosen_rounds: int | None

    def rounds(self, section: str, keys: int | None = None) -> Iterator[int]:
        """Counts from 1, and shows progress."""
        usual = 5 if keys is None else 3 if keys <= 1_000_000 else 1
        total = self.chosen_rounds or usual
        for number in range(1, total + 1):
            size = "" if keys is None else f", {keys:,} keys"
            print(f"{section}{size}: round {number} of {total}", file=sys.stderr)
            yield number

    @contextmanager
    def directory(self) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            yield path
        finally:
            shutil.rmtree(path)
