"""A program that runs beside a test, with its output in files."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from harness.wait import wait_until

T = TypeVar("T")

# Far more than anything needs, even on a busy machine.
PATIENCE = 120


class Process:
    def __init__(self, stem: Path, command: Sequence[str]) -> None:
        self.name = stem.name
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                command, cwd=stem.parent, stdin=subprocess.PIPE, stdout=out, stderr=err, bufsize=0
            )

    def lines(self) -> list[str]:
        """The whole lines of standard output so far."""
        return self._out.read_text().split("\n")[:-1]

    def errors(self) -> str:
        return self._err.read_text(errors="replace")

    def tell(self, line: str) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(f"{line}\n".encode())

    def wait_until(self, condition: Callable[[], T | None], what: str, interval: float = 0.1) -> T:
        """Fails at once if the program ends meanwhile."""

        def checked() -> T | None:
            if (status := self.popen.poll()) is not None:
                raise AssertionError(f"{self.name} exited with {status} before {what}")
            return condition()

        return wait_until(checked, what, PATIENCE, interval)

    def finish(self) -> None:
        """Closes standard input, which our own programs take as the sign to stop cleanly."""
        assert self.popen.stdin
        self.popen.stdin.close()
        if status := self.popen.wait(PATIENCE):
            raise AssertionError(f"{self.name} exited with {status}")

    def terminate(self) -> None:
        """Stops a stock program cleanly."""
        self.popen.terminate()
        self.popen.wait(PATIENCE)

    def kill(self) -> None:
        """kill -9, if it is running."""
        assert self.popen.stdin
        self.popen.kill()
        self.popen.wait()
        self.popen.stdin.close()
