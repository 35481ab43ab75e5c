"""Fixtures for every suite."""

import gc
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from harness.cluster import ALERT, Cluster
from harness.minio import Bucket, Minio
from harness.proxy import FaultProxy
from harness.secured import Secured
from harness.server import Tierlog

# Background work that Kafka's defaults space minutes apart. Restore points are taken only for an
# upload or a flush, so that what a lost disk costs does not depend on timing.
BRISK = {
    "remote.log.manager.task.interval.ms": 50,
    "log.retention.check.interval.ms": 100,
    "bucket.sync.interval.ms": 3_600_000,
}


def pytest_collection_finish() -> None:
    gc.freeze()  # Or every full collection walks all the imported libraries again.


@pytest.fixture(scope="session")
def minio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio: Minio) -> Bucket:
    return minio.bucket()


@pytest.fixture
def proxy(minio: Minio) -> Iterator[FaultProxy]:
    with FaultProxy(minio.endpoint) as running:
        yield running


@pytest.fixture
def new_server(tmp_path: Path, bucket: Bucket) -> Iterator[Callable[..., Tierlog]]:
    """Makes servers, not yet started, on the test's bucket. Takes `Tierlog`'s options."""
    servers: list[Tierlog] = []

    def make(settings: Mapping[str, object] | None = None, **options: Any) -> Tierlog:
        options.setdefault("bucket", bucket)
        directory = tmp_path / f"server-{len(servers)}"
        servers.append(Tierlog(directory, settings={**BRISK, **(settings or {})}, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.close()
    for server in servers:
        logs = server.all_logs()
        print(f"--- log of {server.directory}\n{logs[-6000:]}")  # Shown when the test fails.
        assert "panicked" not in logs


@pytest.fixture
def new_cluster(tmp_path: Path, bucket: Bucket) -> Iterator[Callable[..., Cluster]]:
    """Makes clusters, not yet started, on the test's bucket. Takes `Cluster`'s options."""
    clusters: list[Cluster] = []

    def make(settings: Mapping[str, object] | None = None, **options: Any) -> Cluster:
        options.setdefault("bucket", bucket)
        quick = {**BRISK, **ALERT, "group.initial.rebalance.delay.ms": 0, **(settings or {})}
        clusters.append(Cluster(tmp_path / f"cluster-{len(clusters)}", settings=quick, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()
    for node in (node for cluster in clusters for node in cluster.nodes.values()):
        print(f"--- log of {node.directory}\n{node.all_logs()[-5000:]}")
    assert not any("panicked" in cluster.all_logs() for cluster in clusters)


@pytest.fixture(scope="session")
def secured(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Secured]:
    """A shared server with authentication, and a listener of every kind."""
    with Secured(tmp_path_factory.mktemp("secured")) as running:
        yield running
        assert "panicked" not in running.logs()


@pytest.fixture
def server(new_server: Callable[..., Tierlog]) -> Tierlog:
    """A running server with an empty bucket of its own."""
    return new_server().start()
