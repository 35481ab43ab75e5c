"""The Go program in load/: producer, consumer and delay proxy."""

import functools
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT

from .report import GB, MB

BULK_VALUE_BYTES = 1024
SMALL_VALUE_BYTES = 128


@functools.cache
def _program() -> str:
    program = str(ROOT / "target/benchmarks/load")
    source = Path(__file__).with_name("load")
    subprocess.run(["go", "build", "-buildvcs=false", "-o", program], cwd=source, check=True)
    return program


@dataclass(frozen=True)
class Transfer:
    """`bytes` counts whole record batches; `cpu_seconds` is the client's."""

    bytes: int
    records: int
    seconds: float
    cpu_seconds: float

    @property
    def megabytes_per_second(self) -> float:
        return self.bytes / MB / self.seconds

    def per_gigabyte(self, amount: float) -> float:
        return amount / (self.bytes / GB)


@dataclass(frozen=True)
class Topic:
    address: str
    name: str
    partitions: int

    def produce(self, keys: int, value_bytes: int, versions: int = 1) -> Transfer:
        """Writes each key `versions` times, in random order."""
        return self._run(
            "produce", f"-keys={keys}", f"-versions={versions}", f"-value-bytes={value_bytes}"
        )

    def produce_bulk(self, megabytes: int) -> Transfer:
        return self.produce(int(megabytes * MB / BULK_VALUE_BYTES), BULK_VALUE_BYTES)

    def fetch(self, expected_records: int) -> Transfer:
        """Reads everything, and refuses to give a figure for a wrong answer."""
        read = self._run("fetch")
        if read.records != expected_records:
            raise RuntimeError(f"{self.name} holds {read.records} records, not {expected_records}")
        return read

    def _run(self, command: str, *flags: str) -> Transfer:
        where = [
            f"-address={self.address}",
            f"-topic={self.name}",
            f"-partitions={self.partitions}",
        ]
        return Transfer(
            **json.loads(subprocess.check_output([_program(), command, *where, *flags]))
        )


@contextmanager
def delay_proxy(upstream: str, milliseconds: int) -> Iterator[str]:
    """An endpoint that reaches `upstream` so much later on every request."""
    command = [_program(), "delay", f"-upstream={upstream}", f"-delay={milliseconds}ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        assert proxy.stdout
        try:
            yield f"http://{proxy.stdout.readline().strip()}"
        finally:
            proxy.kill()
