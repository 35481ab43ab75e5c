"""Every client gets past the gaps that compaction leaves."""

from harness.events import START_MS
from interop.clients import CODECS, REPLAYS, create_topic, produce
from interop.records import Record

TOPIC = "table"
# The others' programs stop at the last record instead of asking for their position.
STOP_BY_POSITION = ["java", "kafka-python", "kcat"]


def test_every_client_crosses_emptied_segments_and_reaches_the_end(new_server):
    server = new_server({"log.cleaner.enable": "false"}).start()
    # Segments this small are not merged, so that emptied ones follow each other.
    settings = {"cleanup.policy": "compact", "delete.retention.ms": 0, "segment.bytes": 8192}
    create_topic(server.address, TOPIC, 1, settings)
    written = []

    def write(keys, value=b"value", codec="none"):
        records = [
            Record(0, offset, START_MS + offset, b"key-%d" % key, value, [("at", b"%d" % offset)])
            for offset, key in enumerate(keys, len(written))
        ]
        produce(server.address, TOPIC, records, {"compression.type": codec})
        written.extend(records)
        server.flush(TOPIC)

    def check(clients):
        server.post(f"/v1/topics/{TOPIC}/compact")
        newest = {record.key: record for record in written}.values()
        expected = sorted(record for record in newest if record.value is not None)
        assert 0 < len(expected) < len(written) / 2
        for client in clients:
            assert list(REPLAYS[client](server.address, TOPIC, None)) == expected, client

    for number, codec in enumerate(CODECS):
        write([*range(50), 100 + number, *range(50)], codec=codec)
    write(range(50))
    write(range(50))
    write(range(0, 50, 2), value=None)
    check(STOP_BY_POSITION)
    write([200])
    check(REPLAYS)
