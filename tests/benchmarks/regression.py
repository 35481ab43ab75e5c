"""The loads that Kafka is given elsewhere, beside the first release. The two take turns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from harness.cluster import Cluster
from harness.server import Tierlog

from . import cluster, latency, small, startup, throughput
from .brokers import LIKE_KAFKA, PROMPT_REMOVAL, create_topic, new_minio
from .plan import Plan
from .releases import Binaries, releases
from .results import FIRST_RELEASE, Results

# Two runs of one binary differ by about as much.
NOISE = 0.05
UNSYNCED = "No sync, no tiering"


def _defaults(column: str) -> Mapping[str, object]:
    """The first release cannot undelete."""
    return {"bucket.delete.delay.ms": 0} if column == FIRST_RELEASE else PROMPT_REMOVAL


@contextmanager
def _servers(plan: Plan, binaries: Binaries, is_default: bool) -> Iterator[dict[str, Tierlog]]:
    with plan.directory() as directory, ExitStack() as stack:
        minio, servers = stack.enter_context(new_minio(directory / "minio")), {}
        for number, (column, program) in enumerate(binaries.items()):
            setup = (minio.bucket(), _defaults(column)) if is_default else (None, LIKE_KAFKA)
            servers[column] = Tierlog(directory / str(number), *setup)
            servers[column].program = program
            stack.enter_context(servers[column])
        yield servers


def _in_turn(columns: Mapping[str, object], number: int) -> list[str]:
    """Whoever goes first changes with each round."""
    return list(columns)[:: 1 if number % 2 else -1]


def _one_node(plan: Plan, binaries: Binaries, results: Results, is_default: bool) -> None:
    megabytes, prefix = plan.sized(throughput.MEGABYTES), "" if is_default else f"{UNSYNCED}: "
    with _servers(plan, binaries, is_default) as servers:
        live = {name: create_topic(it, "live", latency.PARTITIONS) for name, it in servers.items()}
        for server in servers.values():
            throughput.measure(server, "warm", megabytes, "none")
        for number in plan.rounds(f"{prefix}one node"):
            for column in _in_turn(servers, number):
                server, samples = servers[column], dict[str, float]()
                for codec in throughput.PRODUCE:
                    samples |= throughput.measure(server, f"{codec}{number}", megabytes, codec)
                for index, load in enumerate(small.WORKLOADS[: None if is_default else 2]):
                    samples |= small.measure(plan, server, f"small{number}w{index}", load)
                if is_default:
                    samples |= latency.measure(latency.QUIET, live[column])
                kept = {row: value for row, value in samples.items() if "CPU" not in row}
                results.add(column, {prefix + row: value for row, value in kept.items()})


def _three_nodes(plan: Plan, binaries: Binaries, results: Results) -> None:
    with plan.directory() as directory, ExitStack() as stack:
        minio, clusters = stack.enter_context(new_minio(directory / "minio")), {}
        for number, (column, program) in enumerate(binaries.items()):
            each = Cluster(directory / str(number), minio.bucket(), _defaults(column))
            for node in stack.enter_context(each).nodes.values():
                node.program = program
            clusters[column] = each.start().wait_whole().running()
            cluster.measure_bulk(clusters[column], "warm", plan.sized(cluster.MEGABYTES))
        for number in plan.rounds("three nodes"):
            for column in _in_turn(clusters, number):
                nodes, megabytes = clusters[column], plan.sized(cluster.MEGABYTES)
                speed = cluster.measure_bulk(nodes, f"bulk{number}", megabytes)[cluster.SPEED]
                results.add(column, {cluster.SPEED: speed})


def run(plan: Plan, results: Results) -> None:
    binaries = releases()
    _one_node(plan, binaries, results, is_default=True)
    _three_nodes(plan, binaries, results)
    for number in plan.rounds("startup"):
        for column in _in_turn(binaries, number):
            with plan.directory() as directory, closing(Tierlog(directory)) as server:
                server.program = binaries[column]
                results.add(column, {startup.READY: startup.measure(server) * 1000})
    _one_node(plan, binaries, results, is_default=False)
    for row in results.rows:
        if row.endswith("/s"):
            results.at_least(row, 1 - NOISE, FIRST_RELEASE)
        else:
            results.at_most(row, 1 + NOISE, FIRST_RELEASE)
