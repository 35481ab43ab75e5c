"""Broken requests get an error or a closed connection, cost little memory, and harm nobody."""

import contextlib
import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka import codec

from harness import HOST
from harness.batches import CODECS, batch, encode_records, varint
from harness.codec import NO_ID, schema, unsigned_varint
from harness.connection import encode, frame, header
from harness.errors import Error
from harness.events import Event, blobs, events
from harness.groups import subscription
from harness.raw import RawClient, checked, error_codes, fetch_request
from harness.transactions import Producer
from harness.wait import holds_for, wait_until

from .protocol import SERVED

MIB = 1 << 20
EVENTS = list(events(10))


@pytest.fixture
def victim(server):
    """A server with a well-behaved client that must notice nothing."""
    topic = server.raw.create_topic()
    done = threading.Event()

    def behave():
        with RawClient(server.address, timeout=10) as client:
            offset = 0
            while True:
                last_turn = done.wait(0.02)
                client.append(topic, EVENTS)
                assert client.read(topic, offset) == EVENTS
                offset += len(EVENTS)
                if last_turn:
                    return

    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(behave)
        yield server
        done.set()
        bystander.result()


@contextlib.contextmanager
def memory_grows_less_than(mebibytes, server):
    before = server.peak_memory()
    yield
    assert server.peak_memory() - before < mebibytes * MIB


def sample(fields):
    """A request body with one element in every array."""

    def value(field):
        if field.fields:
            return sample(field.fields)
        filled = {"string": "x", "bytes": b"x", "uuid": NO_ID, "records": batch(EVENTS[:1])}
        return filled.get(field.kind, field.default or 0)

    wanted = (field for field in fields if field.tag is None)
    return {field.name: [value(field)] if field.is_array else value(field) for field in wanted}


def samples(versions=lambda served: served):
    for api, served in SERVED.items():
        for version in versions(served):
            yield (
                api,
                version,
                encode(api, version, sample(schema(f"{api}Request", version).fields)),
            )


def is_hung_up_on(server, data):
    with RawClient(server.address, timeout=10) as client:
        with contextlib.suppress(ConnectionError):
            client.socket.sendall(data)
        return client.is_closed_by_server()


def test_frames_that_are_not_requests(victim):
    frames = {
        "negative size": struct.pack(">i", -1),
        "the largest size": struct.pack(">i", 2**31 - 1),
        "one byte too large": struct.pack(">i", 100 * MIB + 1),
        "HTTP": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "TLS": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(100),
        "unknown API": frame(struct.pack(">hhih", 9999, 0, 0, -1)),
        "negative API": frame(struct.pack(">hhih", -1, 0, 0, -1)),
        "unknown version": frame(struct.pack(">hhih", 3, 99, 0, -1)),
        "negative version": frame(struct.pack(">hhih", 3, -1, 0, -1)),
        "lying client id": frame(struct.pack(">hhih", 3, 1, 0, 30_000)),
        "endless varint": frame(header("Metadata", 12) + b"\xff" * 64),
    } | {f"{size} bytes": frame(bytes(size)) for size in range(10)}
    with memory_grows_less_than(16, victim):
        assert [name for name, data in frames.items() if not is_hung_up_on(victim, data)] == []


def test_truncated_requests(victim):
    with memory_grows_less_than(16, victim):
        for api, version, request in samples(lambda served: (served[0], served[-1])):
            for size in range(len(request.data)):
                data = frame(header(api, version) + request.data[:size])
                assert is_hung_up_on(victim, data), f"{api} v{version} cut at {size}"


def test_lying_counts_and_lengths(victim):
    with memory_grows_less_than(16, victim):
        for api, version, request in samples():
            for place in request.lengths:
                body = bytearray(request.data)
                if schema(f"{api}Request", version).flexible:
                    body[place] = unsigned_varint(2**31 - 1)
                else:
                    body[place] = b"\x7f" + b"\xff" * (place.stop - place.start - 1)
                data = frame(header(api, version) + body)
                assert is_hung_up_on(victim, data), f"{api} v{version} at {place.start}"


def test_randomly_damaged_requests(victim):
    victim.raw.append(victim.raw.create_topic(name="x"), EVENTS)
    rng = random.Random(6)
    with memory_grows_less_than(48, victim):
        # DeleteTopics would take away the topic that the others name.
        for api, version, request in (s for s in samples() if s[0] != "DeleteTopics" and s[2].data):
            for _ in range(10):
                body = bytearray(request.data)
                for _ in range(rng.randint(1, 3)):
                    body[rng.randrange(len(body))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF])
                with RawClient(victim.address, timeout=0.05) as client:
                    client.socket.sendall(frame(header(api, version) + body))
                    # A damaged Fetch may ask to wait, and a damaged Produce for no reply.
                    with contextlib.suppress(TimeoutError):
                        client.is_closed_by_server()


def test_millions_of_tiny_elements(victim):
    count = 10_000_000
    data = frame(header("Metadata", 1) + struct.pack(">i", count) + bytes(2 * count))
    with memory_grows_less_than(64, victim):
        assert is_hung_up_on(victim, data)


def test_a_small_request_cannot_ask_for_a_huge_reply(victim):
    topic = victim.raw.create_topic(partitions=50)
    resource = {"resource_type": 2, "resource_name": topic, "configuration_keys": None}
    requests = [
        ("Metadata", 12, {"topics": [{"name": topic}] * 50_000}),
        ("DescribeConfigs", 4, {"resources": [resource] * 50_000, "include_synonyms": True}),
    ]
    with memory_grows_less_than(96, victim):
        for api, version, body in requests:
            with RawClient(victim.address) as client:
                client.send(api, version, **body)
                client.is_closed_by_server()


def join_request(group, metadata=b"", **fields):
    return {
        "group_id": group,
        "session_timeout_ms": 600_000,
        "rebalance_timeout_ms": 600_000,
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": metadata}],
    } | fields


def heartbeat_request(group, **fields):
    joining = {"member_id": "m", "rebalance_timeout_ms": 600_000, "topic_partitions": []}
    return {"group_id": group, **joining, **fields}


def test_a_small_request_cannot_ask_a_coordinator_for_a_huge_reply(new_server):
    server = new_server({"group.initial.rebalance.delay.ms": 0}).start()
    raw, many = server.raw, 20_000
    topic = raw.create_topic(partitions=200)
    member = checked(raw.settled("JoinGroup", 3, **join_request("old", bytes(100_000))))
    checked(
        raw.call("SyncGroup", 3, group_id="old", generation_id=1, member_id=member["member_id"])
    )
    joining = heartbeat_request("new", subscribed_topic_names=[topic])
    checked(raw.settled("ConsumerGroupHeartbeat", 1, **joining))
    offsets = [{"partition_index": p, "committed_metadata": "x" * 4096} for p in range(200)]
    raw.settled("OffsetCommit", 9, group_id="g", topics=[{"name": topic, "partitions": offsets}])
    for number in range(50):
        Producer(raw, f"writer-{number}").init().write(topic, EVENTS[:1])
    repeated = [{"name": topic, "partition_indexes": [0] * many * 5}]
    requests = [
        ("DescribeGroups", 5, {"groups": ["old"] * many}),
        ("ConsumerGroupDescribe", 1, {"group_ids": ["new"] * many * 5}),
        ("OffsetFetch", 9, {"groups": [{"group_id": "g", "topics": None}] * many}),
        ("OffsetFetch", 7, {"group_id": "g", "topics": repeated}),
        ("DescribeProducers", 0, {"topics": repeated}),
        ("DescribeTransactions", 0, {"transactional_ids": ["writer-0"] * many * 5}),
        ("DescribeTopicPartitions", 0, {"topics": [{"name": topic}] * many}),
    ]
    with memory_grows_less_than(96, server):
        for api, version, body in requests:
            with RawClient(server.address) as client:
                client.send(api, version, **body)
                assert len(client.read_frame()) < 8 * MIB, api


@pytest.mark.parametrize("pattern", ["((a{1000}){1000}){1000}", "(" * 10_000 + ")" * 10_000])
def test_regular_expressions_that_would_be_huge(victim, pattern):
    joining = heartbeat_request("g", subscribed_topic_regex=pattern)
    with memory_grows_less_than(32, victim):
        for answer in (
            victim.raw.settled("ConsumerGroupHeartbeat", 1, **joining),
            victim.raw.settled("ListTransactions", 2, transactional_id_pattern=pattern),
        ):
            assert answer["error_code"] == Error.INVALID_REGULAR_EXPRESSION


def test_lying_counts_inside_a_subscription(new_server):
    server = new_server({"group.initial.rebalance.delay.ms": 0}).start()
    topic, honest = server.raw.create_topic(), subscription(["t"], {"t": [0]})
    with memory_grows_less_than(16, server):
        for at in range(len(honest) - 3):
            group, lying = f"g{at}", honest[:at] + b"\x7f\xff\xff\xff" + honest[at + 4 :]
            checked(server.raw.settled("JoinGroup", 3, **join_request(group, lying)))
            # Moving the group to KIP-848 makes the server read it.
            joining = heartbeat_request(group, subscribed_topic_names=[topic])
            answer = server.raw.call("ConsumerGroupHeartbeat", 1, **joining)
            assert answer["error_code"] in (Error.NONE, Error.GROUP_ID_NOT_FOUND)


def test_names_too_long_to_store_are_refused(victim):
    raw, name = victim.raw, "x" * 40_000
    topic = raw.create_topic()
    offsets = [{"name": topic, "partitions": [{}]}]
    for api, version, body in [
        ("JoinGroup", 9, join_request(name)),
        ("JoinGroup", 9, join_request("g", group_instance_id=name)),
        ("JoinGroup", 9, join_request("g", protocol_type=name, group_instance_id="i")),
        ("ConsumerGroupHeartbeat", 1, heartbeat_request("h", subscribed_topic_names=[name])),
        (
            "ConsumerGroupHeartbeat",
            1,
            heartbeat_request("h", member_id=name, subscribed_topic_names=[]),
        ),
        ("OffsetCommit", 9, {"group_id": name, "topics": offsets}),
        ("InitProducerId", 4, {"transactional_id": name, "transaction_timeout_ms": 1000}),
    ]:
        with RawClient(victim.address) as client, contextlib.suppress(ConnectionError):
            assert error_codes(client.settled(api, version, **body)), f"{api} took it"
    # Version 0 has no room for such a name, so one that got in would break every old client's list.
    assert all(len(group["group_id"]) < 100 for group in raw.call("ListGroups", 0)["groups"])


def test_a_vanished_member_does_not_leave_its_join_behind(new_server):
    server = new_server({"group.initial.rebalance.delay.ms": 0}).start()
    checked(server.raw.settled("JoinGroup", 3, **join_request("g")))
    for _ in range(50):
        with RawClient(server.address) as client:
            client.call("ApiVersions", 0)
            client.send("JoinGroup", 3, **join_request("g"))
    wait_until(lambda: server.metric("tierlog_connections") == 1, "the connections to go")


def test_large_frames_that_never_arrive(victim):
    with memory_grows_less_than(32, victim), contextlib.ExitStack() as stack:
        for _ in range(100):
            client = stack.enter_context(RawClient(victim.address))
            client.socket.sendall(struct.pack(">i", 99 * MIB) + header("Produce", 9))
        wait_until(lambda: victim.metric("tierlog_connections") > 100, "the connections")
        topic = victim.raw.create_topic()
        assert victim.raw.append(topic, blobs(2), per_batch=60) == victim.raw.read(topic)


@pytest.mark.parametrize("tier", ["hot", "cold"])
def test_clients_that_ask_and_never_read(new_server, tier):
    server = new_server({"bucket.cache.bytes": 32 * MIB}).start()
    topic = server.raw.create_topic()
    written = server.raw.append(topic, blobs(8))
    if tier == "cold":
        server.offload(topic)
    with memory_grows_less_than(80, server), contextlib.ExitStack() as stack:
        for _ in range(4):
            client = stack.enter_context(RawClient(server.address))
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            for _ in range(200):
                client.send("Fetch", 12, **fetch_request(topic, {0: 0}))
        holds_for(0.5, lambda: server.running, "the server runs while the replies back up")
        assert server.raw.read(topic) == written


def test_a_vanished_client_does_not_leave_its_long_poll_behind(server):
    topic = server.raw.create_topic()
    for _ in range(50):
        with RawClient(server.address) as client:
            client.call("ApiVersions", 0)
            client.send("Fetch", 12, **fetch_request(topic, {0: 0}, max_wait_ms=600_000))
    wait_until(lambda: server.metric("tierlog_connections") == 1, "the connections to go")


@pytest.mark.parametrize("compression", ["gzip", "lz4", "zstd"])
def test_decompression_bombs(victim, compression):
    topic = victim.raw.create_topic()
    bomb = batch([Event(None, bytes(200 * MIB), 1)], compression)
    assert len(bomb) < MIB

    def throw(_):
        with RawClient(victim.address) as client:
            return client.produce(topic, bomb)["error_code"]

    with memory_grows_less_than(200, victim), ThreadPoolExecutor(12) as pool:
        assert list(pool.map(throw, range(12))) == [Error.MESSAGE_TOO_LARGE] * 12
    assert victim.raw.offset(topic, -1) == 0


def test_lying_lengths_inside_a_batch(victim):
    topic = victim.raw.create_topic()
    huge = 2**31 - 1
    xerial_header = codec.snappy_encode(b"x")[:16]

    def record(body):
        return varint(len(body)) + body

    lies = [
        ("snappy", unsigned_varint(2**32 - 1) + b"\0x"),
        ("snappy", xerial_header + struct.pack(">i", huge) + b"x"),
        ("snappy", xerial_header + struct.pack(">i", 7) + unsigned_varint(huge) + b"\0x"),
        # A frame that asks for a 2 GiB window.
        ("zstd", b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00x"),
    ]
    for compression, (_, compress) in CODECS.items():
        lies += [
            (compression, compress(varint(huge) + b"x")),
            (compression, compress(record(b"\0\0\0" + varint(huge)))),
            (compression, compress(record(b"\0\0\0\1\1" + varint(huge)))),
            (compression, compress(encode_records(EVENTS[:1]))[:-9]),
        ]
    refusals = (Error.CORRUPT_MESSAGE, Error.INVALID_RECORD, Error.MESSAGE_TOO_LARGE)
    with memory_grows_less_than(32, victim):
        for compression, payload in lies:
            answer = victim.raw.produce(topic, batch(EVENTS[:1], compression, payload=payload))
            assert answer["error_code"] in refusals, (compression, payload[:40])
    assert victim.raw.offset(topic, -1) == 0


def test_a_clients_text_cannot_forge_log_lines(new_server):
    settings = {"group.initial.rebalance.delay.ms": 0}
    server = new_server(settings, args=["--log-level", "debug"]).start()
    forged = b"x\nFORGED \x1b[2J"
    request = struct.pack(">hhih", 3, 1, 0, len(forged)) + forged + b"\x7f\xff\xff\xff"
    assert is_hung_up_on(server, frame(request))
    assert server.raw.metadata(forged.decode(), create=True)["error_code"] != 0
    name, topic = forged.decode(), server.raw.create_topic()
    checked(server.raw.commit(name, topic, 0))
    checked(server.raw.call("JoinGroup", 5, **join_request(name, group_instance_id=name)))
    joining = heartbeat_request(name + "2", member_id=name, subscribed_topic_names=[name])
    checked(server.raw.settled("ConsumerGroupHeartbeat", 1, **joining))
    abandoned = Producer(server.raw, name, timeout_ms=1).init()
    abandoned.add(topic)
    abandoned.wait_for("CompleteAbort")
    assert b"\nFORGED" not in server.http("GET", "/metrics")
    server.stop()
    assert "\nFORGED" not in server.logs() and "\x1b" not in server.logs()


def test_a_partition_that_a_fetch_repeats_is_answered_once(server):
    topic = server.raw.create_topic()
    request = fetch_request(topic, {0: 0}, max_wait_ms=10)
    request["topics"][0]["partitions"] *= 5000
    assert len(server.raw.call("Fetch", 12, **request)["responses"][0]["partitions"]) == 1


def test_stalled_large_requests_do_not_hold_up_an_honest_one(server):
    topic = server.raw.create_topic({"max.message.bytes": 8 * MIB})
    with contextlib.ExitStack() as liars:
        for _ in range(6):
            liar = liars.enter_context(socket.create_connection((HOST, server.port)))
            liar.sendall(struct.pack(">i", 100 * MIB) + bytes(3 * MIB))
        reply = server.raw.produce(topic, batch([Event(b"k", bytes(5 * MIB), 1)]))
        assert reply["error_code"] == 0
        assert server.metric("tierlog_connections") == 7
