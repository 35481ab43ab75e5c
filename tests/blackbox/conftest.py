"""Fixtures for the black-box suite.

Tests that need only topics of their own share one `broker`. With --against-kafka that is Apache
Kafka and the other tests are left out, which checks the expectations themselves.
"""

from collections.abc import Callable, Iterator

import pytest

from harness.clients import LIBRARIES, Library
from harness.kafka import Kafka
from harness.minio import Bucket
from harness.proxy import FaultProxy
from harness.raw import RawClient
from harness.server import Tierlog


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--against-kafka", action="store_true", help="run the protocol tests against Apache Kafka"
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    if config.getoption("--against-kafka", False):
        items[:] = [
            item
            for item in items
            if "broker" in item.fixturenames and not item.get_closest_marker("unlike_kafka")
        ]


@pytest.fixture(scope="session")
def broker(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Tierlog | Kafka]:
    directory = tmp_path_factory.mktemp("broker")
    settings = {"group.initial.rebalance.delay.ms": 0}
    if request.config.getoption("--against-kafka", False):
        with Kafka(directory, settings | {"log.retention.ms": -1}) as kafka:
            yield kafka
    else:
        with Tierlog(directory, request.getfixturevalue("minio").bucket(), settings) as server:
            yield server
            assert "panicked" not in server.logs()


@pytest.fixture
def raw(broker: Tierlog | Kafka) -> Iterator[RawClient]:
    with RawClient(broker.address) as client:
        yield client


@pytest.fixture
def topic(raw: RawClient) -> str:
    """An empty topic of one partition on the shared broker."""
    return raw.create_topic()


@pytest.fixture(params=LIBRARIES, ids=lambda library: library.name)
def library(request: pytest.FixtureRequest) -> Library:
    chosen: Library = request.param
    return chosen


@pytest.fixture
def proxied(
    new_server: Callable[..., Tierlog], bucket: Bucket, proxy: FaultProxy
) -> Callable[..., Tierlog]:
    """Starts a server, with these settings, that reaches its bucket through `proxy`."""
    return lambda settings=None: new_server(settings, bucket=bucket.via(proxy.endpoint)).start()
