"""Data directories that are small, or fail their syncs. Linux only; neither needs root."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from .server import Tierlog


class PretendDisk:
    """Makes one of a server's data directories report `size`, and fail its syncs on demand.

    Writes beyond `size` succeed, so a test must check that the server made none. While the
    file `absurd` exists, a read makes Rust's standard library panic.
    """

    def __init__(self, server: Tierlog, index: int = 0, size: int = 1 << 40) -> None:
        library = server.directory / "faulty_disk.so"
        source = Path(__file__).with_name("faulty_disk.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        self._broken = server.directory / "broken"
        self._hanging = server.directory / "hanging"
        self.absurd = server.directory / "absurd"
        server.env |= {
            "LD_PRELOAD": str(library),
            "FAULTY_DISK_DIR": str(server.data_dirs[index].resolve()),
            "FAULTY_DISK_BYTES": str(size),
            "FAULTY_DISK_BROKEN": str(self._broken),
            "FAULTY_DISK_ABSURD": str(self.absurd),
            "FAULTY_DISK_HANGING": str(self._hanging),
        }

    def fail_syncs(self) -> None:
        self._broken.touch()

    def repair(self) -> None:
        self._broken.unlink()

    @contextmanager
    def hanging(self, call: Literal["write", "sync", "send", "rename"]) -> Iterator[None]:
        flag = self._hanging.with_suffix(f".{call}")
        flag.touch()
        try:
            yield
        finally:
            flag.unlink()


class MountRefused(Exception):
    """This machine gives no user a mount namespace."""


@contextmanager
def mounted(directory: Path, size: int) -> Iterator[Path]:
    """A real file system of `size` bytes, in a namespace of its own that ends with the block."""
    directory.mkdir()
    script = f'mount -t tmpfs -o size={size} tierlog "$0" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(directory)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as holder:
        assert holder.stdout
        if (answer := holder.stdout.readline().strip()) != "mounted":
            raise MountRefused(answer)
        yield Path(f"/proc/{holder.pid}/root{directory}")
