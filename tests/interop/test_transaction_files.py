"""Markers and `.txnindex` files, judged by DumpLogSegments."""

import re

from harness import kafka
from harness.events import events
from harness.transactions import Producer


def test_kafka_reads_our_markers_and_aborted_transactions(server):
    topic = server.raw.create_topic()
    first, second = (Producer(server.raw, name).init() for name in ("first", "second"))
    first.write(topic, events(2))
    second.write(topic, events(1))
    first.abort()
    second.commit()
    server.flush(topic)

    log = server.segment_files(topic)[0]
    files = f"{log},{log.with_suffix('.txnindex')}"
    dumped = kafka.run_tool("kafka-dump-log", "--deep-iteration", "--files", files).stdout
    markers = re.findall(r"offset: (\d+) .* endTxnMarker: (\w+)", dumped)
    assert markers == [("3", "ABORT"), ("4", "COMMIT")]
    assert f"producerId: {first.id} firstOffset: 0 lastOffset: 3 lastStableOffset: 2" in dumped
