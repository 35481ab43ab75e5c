"""Options and fixtures of the interop suite."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from harness.kafka import Kafka, share_classes
from interop.brokers import PROMPT, Broker
from interop.process import Process
from interop.tools import Tools

# The first test to need a program also downloads and builds it.
TIMEOUT = 600


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--replay-mib",
        type=int,
        default=64,
        help="size of the history in test_replay.py; 2048 keeps 64 MiB of each partition on disk",
    )
    parser.addoption(
        "--on-kafka",
        action="store_true",
        help="run the tests that take `target` on Apache Kafka, which checks their expectations",
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    if config.getoption("--on-kafka", False):
        items[:] = [item for item in items if "target" in item.fixturenames]
    for item in items:
        if item.path.parent == Path(__file__).parent:
            extra = 2 * config.getoption("--replay-mib", 0) * (item.path.name == "test_replay.py")
            item.add_marker(pytest.mark.timeout(TIMEOUT + extra))


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kafka]:
    with Kafka(tmp_path_factory.mktemp("kafka"), {**PROMPT, "log.retention.ms": -1}) as kafka:
        yield kafka


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Iterator[Broker]:
    """A new tierlog, with the test module's `SERVER_SETTINGS`; or Kafka under --on-kafka."""
    if request.config.getoption("--on-kafka", False):
        node = request.getfixturevalue("stand_in")
    else:
        settings = {**PROMPT, **getattr(request.module, "SERVER_SETTINGS", {})}
        node = request.getfixturevalue("new_server")(settings).start()
    share_classes(node.address)
    broker = Broker(node)
    yield broker
    broker.close()


@pytest.fixture
def tools(target: Broker) -> Tools:
    return Tools(target.address)


@pytest.fixture
def launch(tmp_path: Path) -> Iterator[Callable[[str, Sequence[str]], Process]]:
    """Starts programs that end with the test at the latest."""
    processes: list[Process] = []

    def start(name: str, command: Sequence[str]) -> Process:
        processes.append(Process(tmp_path / f"{name}-{len(processes)}", command))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        print(f"--- log of {process.name}\n{process.errors()[-3000:]}")  # Shown on failure.
