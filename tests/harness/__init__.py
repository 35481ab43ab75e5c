"""What the black-box suite, the interop suite and the benchmarks share.

Everything here binds to loopback, and stops only the processes that it started.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"
