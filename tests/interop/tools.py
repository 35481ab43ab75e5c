"""Running Kafka's command-line tools against one broker, and reading what they print."""

import re
from pathlib import Path

from harness.kafka import run_tool


class Tools:
    def __init__(self, address: str) -> None:
        self._server = ("--bootstrap-server", address)

    def run(self, name: str, *arguments: str | Path, stdin: str = "", stderr: str = "") -> str:
        """Standard output. Standard error must match `stderr`: some tools fail and exit with 0."""
        done = run_tool(name, *self._server, *arguments, stdin=stdin)
        assert re.fullmatch(stderr, done.stderr.strip(), re.DOTALL), done.stderr + done.stdout
        return done.stdout


def table(printed: str, *columns: str) -> list[tuple[str, ...]]:
    """These columns of a printed table, with the rows sorted. Only the last cells may be empty."""
    header, *rows = (line.split() for line in printed.splitlines() if line.strip())
    named = [dict(zip(header, row, strict=False)) for row in rows if row != header]
    return sorted(tuple(row[column] for column in columns) for row in named)
