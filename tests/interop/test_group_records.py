"""What the group coordinator stores, judged by Kafka's own decoder."""

import json

from harness.groups import assignment, subscription
from harness.kafka import run_tool
from harness.raw import checked

GROUP = "d"  # The name hashes to partition 0.


def test_kafka_decodes_every_kind_of_record(new_server):
    server = new_server({"group.initial.rebalance.delay.ms": 0}).start()
    raw = server.raw
    topic = raw.create_topic(partitions=2)
    checked(raw.commit(GROUP, topic, 41))
    topics = [{"name": topic, "partitions": [{"partition_index": 1, "committed_offset": 42}]}]
    raw.call("OffsetCommit", 2, group_id=GROUP, retention_time_ms=10**9, topics=topics)
    common = {"group_id": GROUP, "rebalance_timeout_ms": 50_000}
    protocols = [{"name": "range", "metadata": subscription([topic])}]
    join = {"session_timeout_ms": 40_000, "protocol_type": "consumer", "protocols": protocols}
    old = checked(raw.call("JoinGroup", 3, **common, **join))["member_id"]
    shares = [{"member_id": old, "assignment": assignment({topic: [0, 1]})}]
    sync = {"group_id": GROUP, "member_id": old, "generation_id": 1, "assignments": shares}
    checked(raw.call("SyncGroup", 3, **sync))
    beat = {"member_id": "new", "subscribed_topic_regex": "topic-.*", "topic_partitions": []}
    checked(raw.call("ConsumerGroupHeartbeat", 1, **common, **beat))

    (log,) = server.segment_files("__consumer_offsets")
    dumped = run_tool("kafka-dump-log", "--offsets-decoder", "--files", log).stdout
    values = {}
    for line in dumped.splitlines():
        if line.startswith("| offset"):
            key, _, payload = line.partition(" key: ")[2].partition(" payload: ")
            key = json.loads(key)
            if payload != "<DELETE>":
                detail = key["data"].get("memberId", key["data"].get("partition"))
                values[int(key["type"]), detail] = json.loads(payload)["data"]

    assert [values[1, index]["offset"] for index in (0, 1)] == [41, 42]
    assert [member["memberId"] for member in values[2, None]["members"]] == [old]
    assert values[3, None]["epoch"] == values[6, None]["assignmentEpoch"] == 2
    assert values[5, old]["classicMemberMetadata"]["sessionTimeoutMs"] == 40_000
    assert values[5, "new"]["subscribedTopicRegex"] == "topic-.*"
    assert values[7, "new"]["topicPartitions"][0]["partitions"] == [1]
    (held,) = values[8, old]["assignedPartitions"]
    assert (held["partitions"], held["assignmentEpochs"]) == ([0, 1], [1, 1])
