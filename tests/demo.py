"""The parts of infra/demo that a shell is poor at."""

import json
import sys
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path

import psutil

from harness import HOST, web
from harness.events import events
from harness.ports import free_port
from harness.wait import wait_until

FIRST_DAY = datetime(2025, 3, 3, tzinfo=UTC)
WEEK_MS = timedelta(weeks=1) // timedelta(milliseconds=1)


def print_ports() -> None:
    print(free_port(), free_port(), free_port())


def wait(pid: str, port: str, path: str) -> None:
    """Until the server is past starting. A stand-in for MinIO does not know its health route."""

    def is_ready() -> bool:
        if not psutil.pid_exists(int(pid)):
            sys.exit(1)
        try:
            return web.request(f"{HOST}:{port}", "GET", path, timeout=5)[0] < 500
        except OSError:
            return False

    wait_until(is_ready, f"port {port}", timeout=90, interval=0.1)


def print_events(count: str) -> None:
    start_ms = int(FIRST_DAY.timestamp()) * 1000
    for event in events(int(count), start_ms=start_ms, step_ms=WEEK_MS // int(count)):
        sys.stdout.buffer.write(event.value + b"\n")


def query(status_file: str, statement: str) -> None:
    """Runs the DuckDB script of `tierlog export status --json`, then prints a statement's rows."""
    import duckdb  # Slow to load, and only needed here.

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        package = Path(str(files("duckdb_extension_httpfs")))
        db.load_extension(str(next(package.rglob("*.duckdb_extension"))))
        db.execute(json.loads(Path(status_file).read_text())["queries"]["duckdb"])
        print(str(db.sql(statement)).rstrip())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["ports"]:
            print_ports()
        case ["wait", pid, port, path]:
            wait(pid, port, path)
        case ["events", count]:
            print_events(count)
        case ["query", status_file, statement]:
            query(status_file, statement)
        case _:
            sys.exit("run infra/demo instead")
