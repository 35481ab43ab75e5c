"""What replication promises, on three real processes."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import confluent_kafka
import pytest

from harness.batches import batch
from harness.errors import Error
from harness.events import events
from harness.raw import EARLIEST, LATEST, checked, only, produce_request, produced
from harness.routed import Routed
from harness.transactions import Producer
from harness.wait import holds_for, wait_until

EVENTS = list(events(60))
STAY = {"auto.leader.rebalance.enable": False}
# A leader that is cut off goes on serving for some seconds.
LONG_LEASE = {"broker.session.timeout.ms": 10_000}


def on_disk(node, topic):
    return b"".join(path.read_bytes() for path in node.segment_files(topic))


def wait_identical(cluster, topic):
    wait_until(lambda: len({on_disk(node, topic) for node in cluster.running()}) == 1, "equal logs")


def elect(cluster, topic, unclean):
    asked = {
        "election_type": int(unclean),
        "topic_partitions": [{"topic": topic, "partitions": [0]}],
    }
    reply = checked(cluster.raw.call("ElectLeaders", 2, **asked))
    return only(only(reply["replica_election_results"])["partition_result"])["error_code"]


def test_a_fenced_leader_acknowledges_nothing_and_cuts_what_only_it_has(new_cluster):
    cluster = new_cluster(STAY | LONG_LEASE, cuttable=True).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]], {"min.insync.replicas": 2})
    cluster.raw.append(topic, EVENTS[:20])
    assert (
        cluster[2].raw.produce(topic, batch(EVENTS))["error_code"] == Error.NOT_LEADER_OR_FOLLOWER
    )

    cluster.isolate(1)
    checked(cluster[1].raw.produce(topic, batch(EVENTS[40:50]), acks=1))
    hasty = produce_request(topic, batch(EVENTS[50:])) | {"timeout_ms": 200}
    reply = produced(cluster[1].raw.call("Produce", 9, **hasty))
    assert reply["error_code"] == Error.REQUEST_TIMED_OUT
    assert cluster[1].raw.read(topic) == EVENTS[:20]

    cluster.wait_for(topic, seen_by=2, leader_id=2, isr_nodes=[2, 3], leader_epoch=1)
    cluster[2].raw.append(topic, EVENTS[20:30])
    cluster.heal()
    cluster.wait_whole()
    wait_identical(cluster, topic)
    assert elect(cluster, topic, unclean=False) == 0
    cluster.wait_for(topic, leader_id=1)
    assert cluster.raw.read(topic) == EVENTS[:30]


def test_only_the_current_leader_calls_a_batch_out_of_order(new_cluster):
    cluster = new_cluster(STAY, cuttable=True).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])

    def send(node, sequence):
        data = batch(EVENTS[:1], producer_id=7, epoch=0, sequence=sequence)
        return cluster[node].raw.produce(topic, data)["error_code"]

    assert [send(1, 0), send(1, 2)] == [0, Error.OUT_OF_ORDER_SEQUENCE_NUMBER]
    cluster.isolate(1)
    cluster.wait_for(topic, seen_by=2, leader_id=2)
    wait_until(lambda: send(2, 1) == 0, "the successor to take over")
    assert [send(1, 2), send(2, 2)] == [Error.NOT_LEADER_OR_FOLLOWER, 0]


def test_a_new_leader_takes_a_gap_for_a_batch_that_its_predecessor_refused(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])

    def send(node, sequence):
        data = batch(EVENTS[sequence:][:1], producer_id=7, epoch=0, sequence=sequence)
        return cluster[node].raw.produce(topic, data)["error_code"]

    assert send(1, 0) == 0
    cluster[1].stop()
    cluster.wait_for(topic, seen_by=2, leader_id=2)
    assert [send(2, 2), send(2, 1), send(2, 2)] == [Error.NOT_LEADER_OR_FOLLOWER, 0, 0]
    assert cluster[2].raw.read(topic) == EVENTS[:3]


def test_the_end_does_not_go_back_when_a_sole_replica_moves(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1]])
    acknowledged, is_done = [0], threading.Event()

    def write():
        with ExitStack() as stack:
            clients = [stack.enter_context(node.connect()) for node in cluster.running()]
            for client in cycle(clients):
                if is_done.is_set():
                    return
                if not (reply := client.produce(topic, batch(EVENTS[:1])))["error_code"]:
                    acknowledged[0] = reply["base_offset"] + 1

    def end_on(node):
        least, reply = acknowledged[0], cluster[node].raw.list_offset(topic, LATEST)
        assert reply["error_code"] or reply["offset"] >= least
        return not reply["error_code"]

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            for node in (2, 3, 1) * 3:
                moves = [
                    {"name": topic, "partitions": [{"partition_index": 0, "replicas": [node]}]}
                ]
                checked(cluster.raw.call("AlterPartitionReassignments", 0, topics=moves))
                wait_until(lambda node=node: end_on(node), "the move", interval=0.001)
        finally:
            is_done.set()
        writing.result()
    assert acknowledged[0] > 0


def test_a_cut_off_leader_answers_a_request_of_many_doubtful_batches(new_cluster):
    cluster = new_cluster(STAY, cuttable=True).start().wait_whole()
    topic = cluster.create_topic("t", [[1]] * 30)

    def send(sequence):
        data = batch(EVENTS[:1], producer_id=7, epoch=0, sequence=sequence)
        request = produce_request(topic, data)
        only(request["topic_data"])["partition_data"] = [
            {"index": index, "records": data} for index in range(30)
        ]
        reply = only(cluster[1].raw.call("Produce", 9, **request)["responses"])
        return {row["error_code"] for row in reply["partition_responses"]}

    wait_until(lambda: send(0) == {0}, "every partition to take a batch")
    cluster.isolate(1)
    assert send(2) == {Error.NOT_LEADER_OR_FOLLOWER}
    cluster.heal()
    # If it was fenced meanwhile, it is a new leader, which calls no gap out of order for 30 s.
    wait_until(lambda: send(2) == {Error.OUT_OF_ORDER_SEQUENCE_NUMBER}, "a confirmed answer", 60)


def test_below_the_minimum_nothing_is_acknowledged_or_shown(new_cluster):
    cluster = new_cluster().start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2]], {"min.insync.replicas": 2})
    leader = cluster[1].raw
    leader.append(topic, EVENTS[:10])
    cluster[2].stop()
    cluster.wait_for(topic, isr_nodes=[1], offline_replicas=[2])
    assert leader.produce(topic, batch(EVENTS))["error_code"] == Error.NOT_ENOUGH_REPLICAS
    checked(leader.produce(topic, batch(EVENTS[10:20]), acks=1))
    holds_for(0.3, lambda: leader.offset(topic, LATEST) == 10, "the high watermark stands still")
    assert cluster[3].metric("tierlog_under_min_isr_partitions") == 1
    cluster.start([2])
    wait_until(lambda: leader.offset(topic, LATEST) == 20, "the record to be committed")


def test_after_a_power_cut_everywhere_the_longest_log_leads(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    configs = {"flush.policy": "never", "min.insync.replicas": 3}
    topic = cluster.create_topic("t", [[1, 2, 3]], configs)
    cluster.raw.append(topic, EVENTS)
    cluster.kill()
    for number, share in ((1, 0.3), (2, 0.6)):
        (segment,) = cluster[number].segment_files(topic)
        segment.write_bytes(segment.read_bytes()[: int(segment.stat().st_size * share)])

    cluster.start([1, 2])
    wait_until(lambda: cluster.status()["nodes"][2]["state"] == "silent", "node 3 to be fenced")
    assert cluster.placement(topic)["leader_id"] == -1
    cluster.start([3]).wait_whole()
    assert cluster.placement(topic)["leader_id"] == 3
    assert cluster.raw.read(topic) == EVENTS
    wait_identical(cluster, topic)


@pytest.mark.parametrize("asked_by", ["setting", "operator"])
def test_an_unclean_leader_needs_leave_and_starts_no_lower_than_the_bucket(
    new_cluster, bucket, proxy, asked_by
):
    cluster = new_cluster(STAY, bucket=bucket.via(proxy.endpoint)).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2]])
    cluster.raw.append(topic, EVENTS[:10])
    cluster[2].stop()
    cluster.raw.append(topic, EVENTS[10:30])
    cluster[3].flush(topic)
    cluster.raw.append(topic, EVENTS[30:40])
    cluster[1].kill()
    cluster.start([2])
    cluster.wait_for(topic, leader_id=-1)
    holds_for(0.5, lambda: cluster.placement(topic)["leader_id"] == -1, "nobody leads")

    proxy.fail()
    if asked_by == "setting":
        checked(cluster.raw.alter(topic, {"unclean.leader.election.enable": "true"}))
    else:
        assert elect(cluster, topic, unclean=True) == 0
    cluster.wait_for(topic, leader_id=2)
    refusal = cluster[2].raw.produce(topic, batch(EVENTS))
    assert refusal["error_code"] == Error.NOT_LEADER_OR_FOLLOWER
    assert "waits for the bucket" in refusal["error_message"]
    proxy.clear()
    cluster.raw.append(topic, EVENTS[40:])

    cluster.start([1]).wait_whole()
    assert elect(cluster, topic, unclean=False) == 0
    assert cluster.raw.read(topic) == EVENTS[:30] + EVENTS[40:]


def test_coordinators_fail_over_with_the_bucket_away(new_cluster, bucket, proxy):
    cluster = new_cluster(STAY, bucket=bucket.via(proxy.endpoint)).start().wait_whole()
    raw, topic = cluster.raw, cluster.create_topic("t", [[1, 2, 3], [2, 3, 1], [3, 1, 2]])
    checked(raw.commit("plain", topic, 7))
    kept, dropped = Producer(raw, "kept", v2=True).init(), Producer(raw, "dropped").init()
    proxy.fail()
    coordinator = raw.call("FindCoordinator", 3, key="kept", key_type=1)["node_id"]
    for partition in range(3):
        kept.write(topic, EVENTS[:5], partition)
        dropped.write(topic, EVENTS[5:10], partition)
    checked(kept.send_offset("within", topic, 5))

    cluster[coordinator].kill()
    kept.commit()
    dropped.abort()
    assert [raw.read_committed(topic, partition=index) for index in range(3)] == [EVENTS[:5]] * 3
    assert raw.committed_offsets("within") == {(topic, 0): 5}
    assert raw.committed_offsets("plain") == {(topic, 0): 7}
    cluster.start([coordinator]).wait_whole()


def test_deleted_records_stay_deleted_under_the_next_leader(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]], {"remote.storage.enable": "false"})
    cluster.raw.append(topic, EVENTS)
    checked(cluster.raw.delete_records(topic, 25))
    cluster[1].lose_disk()
    assert cluster.raw.offset(topic, EARLIEST) == 25
    cluster.start([1]).wait_whole()
    assert elect(cluster, topic, unclean=False) == 0
    assert cluster.raw.offset(topic, EARLIEST) == 25
    assert cluster.raw.read(topic, 25) == EVENTS[25:]


def test_a_paused_follower_leaves_the_isr_and_comes_back(new_cluster):
    cluster = new_cluster({"broker.session.timeout.ms": 60_000, "replica.lag.time.max.ms": 500})
    cluster.start().wait_whole()
    leader = cluster.controller()
    follower = leader % 3 + 1
    topic = cluster.create_topic("t", [[leader, follower]])
    cluster.raw.append(topic, EVENTS[:10])
    cluster.signal(follower, signal.SIGSTOP)
    cluster[leader].raw.append(topic, EVENTS[10:])
    assert cluster.placement(topic, seen_by=leader)["isr_nodes"] == [leader]
    cluster.signal(follower, signal.SIGCONT)
    cluster.wait_whole()
    assert on_disk(cluster[leader], topic) == on_disk(cluster[follower], topic)


def test_a_rolling_restart_under_load_fails_no_send(new_cluster):
    cluster = new_cluster().start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3], [2, 3, 1], [3, 1, 2]], {"min.insync.replicas": 2})
    options = {"bootstrap.servers": cluster.address, "enable.idempotence": True, "log_level": 0}
    producer, outcomes, stopping = confluent_kafka.Producer(options), [], threading.Event()

    def write():
        for number in range(10**9):
            if stopping.wait(0.002):
                return
            producer.produce(
                topic,
                b"%d" % number,
                partition=number % 3,
                on_delivery=lambda e, _: outcomes.append(e),
            )
            producer.poll(0)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for node in cluster.nodes.values():
            enough = len(outcomes) + 50
            wait_until(lambda enough=enough: len(outcomes) > enough, "more sends")
            node.restart()
            cluster.wait_whole()
    finally:
        stopping.set()
        writer.join()
    assert producer.flush(60) == 0 and not any(outcomes)
    for index in range(3):
        numbers = [int(event.value) for event in cluster.raw.read(topic, partition=index)]
        assert numbers == list(range(index, len(outcomes), 3))
    assert "fenced a silent node" not in cluster.all_logs()


@pytest.mark.parametrize("written", [0, 1])
def test_a_batch_waits_for_the_one_before_it_that_came_too_early(new_cluster, written):
    cluster = new_cluster(STAY).start().wait_whole()
    topic, identity = cluster.create_topic("t", [[1, 2, 3]]), cluster.raw.new_producer_id()
    batches = [batch([EVENTS[n]], producer_id=identity, epoch=0, sequence=n) for n in range(4)]
    for each in batches[:written]:
        checked(cluster.raw.produce(topic, each))
    heir, (early, following, *_) = cluster[2].raw, batches[written:]
    assert heir.produce(topic, early)["error_code"] == Error.NOT_LEADER_OR_FOLLOWER
    cluster[1].stop()
    cluster.wait_for(topic, seen_by=2, leader_id=2)
    assert heir.produce(topic, following)["error_code"] == Error.NOT_LEADER_OR_FOLLOWER
    for each in batches[written:]:
        checked(heir.produce(topic, each))
    assert cluster.raw.read(topic) == EVENTS[:4]


def test_a_transaction_whose_marker_an_unclean_leader_lacks_is_aborted(new_cluster):
    often = {"transaction.abort.timed.out.transaction.cleanup.interval.ms": 100}
    cluster = new_cluster(STAY | often).start().wait_whole()
    raw = cluster.raw
    lost, slow = (Producer(raw, name, timeout_ms=600_000).init() for name in ("lost", "slow"))
    for observer in (4, 5):
        cluster.add(observer)
    cluster.start([4, 5]).wait_whole()
    topic = cluster.create_topic("t", [[4, 5], [1, 2]], {"unclean.leader.election.enable": "true"})
    slow.write(topic, EVENTS[:3], partition=1)
    lost.write(topic, EVENTS[:5])
    cluster[5].stop()
    lost.abort()
    lost.wait_for("CompleteAbort")
    cluster[4].kill()
    cluster.start([5])
    wait_until(lambda: raw.stable_offset(topic) == 6, "a marker in place of the lost one")
    slow.commit()
    assert [raw.read_committed(topic, partition=index) for index in (0, 1)] == [[], EVENTS[:3]]


def test_a_replaced_node_coordinates_without_the_bucket(new_cluster, bucket, proxy):
    cluster = new_cluster(bucket=bucket.via(proxy.endpoint)).start().wait_whole()
    raw, topic = cluster.raw, cluster.create_topic("t", [[1, 2, 3]])
    checked(raw.commit("g", topic, 7))
    cluster[1].post("/v1/flush")
    keeper = raw.call("FindCoordinator", 3, key="g")["node_id"]
    cluster[keeper].lose_disk()
    proxy.fail("GET", "/topics/")
    cluster.start([keeper]).wait_whole()
    raw.call("ElectLeaders", 2, topic_partitions=None)
    wait_until(lambda: raw.call("FindCoordinator", 3, key="g")["node_id"] == keeper, "its return")
    assert raw.committed_offsets("g") == {(topic, 0): 7}


def test_a_fenced_coordinator_ends_no_producer_that_its_successor_began(new_cluster):
    cluster = new_cluster(STAY, cuttable=True).start().wait_whole()

    def coordinator_by(client):
        return client.call("FindCoordinator", 3, key="late", key_type=1)["node_id"]

    Producer(cluster.raw, "late").init()
    fenced = coordinator_by(cluster.raw)
    others = [node for number, node in cluster.nodes.items() if number != fenced]
    cluster.isolate(fenced)
    wait_until(lambda: coordinator_by(others[0].raw) not in (fenced, -1), "a successor")
    with Routed([node.address for node in others]) as current:
        producer = Producer(current, "late").init()
    stale = cluster[fenced].raw.call("EndTxn", 3, committed=True, **producer.identity())
    assert stale["error_code"] in (Error.NOT_COORDINATOR, Error.COORDINATOR_NOT_AVAILABLE)
