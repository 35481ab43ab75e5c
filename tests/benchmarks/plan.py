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
    scale: float
    chosen_rounds: int | None

    def sized(self, amount: int) -> int:
        return max(1, round(amount * self.scale))

    def rounds(self, what: str, usual: int = 5) -> Iterator[int]:
        """Counts from 1, and shows progress."""
        total = self.chosen_rounds or usual
        for number in range(1, total + 1):
            print(f"{what}: round {number} of {total}", file=sys.stderr)
            yield number

    @contextmanager
    def directory(self) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            yield path
        finally:
            shutil.rmtree(path)
