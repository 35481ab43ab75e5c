"""Options of the interop suite."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--replay-mib",
        type=int,
        default=64,
        help="size of the history in test_replay.py; 2048 keeps 64 MiB of each partition on disk",
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.name == "test_replay.py":
            item.add_marker(pytest.mark.timeout(300 + 2 * config.getoption("--replay-mib")))
