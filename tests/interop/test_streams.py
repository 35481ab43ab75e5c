"""Kafka Streams counts exactly once through crashes, and rebuilds its state from the bucket."""

import random
import signal
from collections import Counter, defaultdict

from confluent_kafka import Producer

from interop import programs
from interop.brokers import unique
from interop.process import PATIENCE

# Uploads, eviction and compaction then go on in the midst of transactions and crashes.
SERVER_SETTINGS = {
    "log.segment.bytes": 8192,
    "log.local.retention.bytes": 0,
    "log.cleaner.backoff.ms": 500,
}
WORDS = [f"word-{number}" for number in range(40)]
VICTIMS = ["application", "server", "both", "server", "application", "both"]


class Counting:
    """The application's topics, and the counts that it owes."""

    def __init__(self, target):
        self.target = target
        self.name = unique("count")
        self.words = target.raw.create_topic(partitions=2, name=f"{self.name}-words")
        self.counts = target.raw.create_topic(partitions=2, name=f"{self.name}-counts")
        self.changelog = f"{self.name}-totals-changelog"
        self.sent = Counter()
        self.random = random.Random(1)
        settings = {"enable.idempotence": True, "reconnect.backoff.max.ms": 200, "log_level": 0}
        self.producer = Producer({"bootstrap.servers": target.address, **settings})

    def send(self, words):
        for word in words:
            self.producer.produce(self.words, word, partition=self.random.randrange(2))
        self.sent.update(words)
        assert self.producer.flush(PATIENCE) == 0

    def has_open_transaction(self):
        ends = self.target.end_offsets(self.counts).items()
        return any(self.target.raw.stable_offset(self.counts, index) < end for index, end in ends)

    def freeze_in_a_transaction(self, application):
        """Feeds it until it has committed something new, and has more that is not committed."""
        committed_before = len(self.target.read(self.counts))

        def caught():
            self.send(self.random.choices(WORDS, k=10))
            if not self.has_open_transaction():
                return False
            application.popen.send_signal(signal.SIGSTOP)
            progressed = len(self.target.read(self.counts)) > committed_before
            if progressed and self.has_open_transaction():
                return True
            application.popen.send_signal(signal.SIGCONT)
            return False

        application.wait_until(caught, "a commit, and then an open transaction", interval=0.2)

    def assert_exact(self, application):
        def output():
            records = self.target.read(self.counts)
            return len(records) >= self.sent.total() and records

        seen = defaultdict(list)
        for record in application.wait_until(output, "every count", interval=0.5):
            seen[record.key.decode()].append(int(record.value))
        assert seen == {word: list(range(1, total + 1)) for word, total in self.sent.items()}


def test_counts_are_exact_through_crashes_and_a_rebuild(target, launch, tmp_path):
    counting = Counting(target)

    def start(machine):
        arguments = [target.address, counting.name, machine, str(tmp_path / machine)]
        java, *rest = programs.java("WordCount", log_level="WARN")
        # RocksDB unpacks its library at each start, and a killed JVM leaves that behind.
        return launch("streams", [java, f"-Djava.io.tmpdir={tmp_path}", *rest, *arguments])

    counting.send(WORDS)
    application = start("first-machine")
    for victim in VICTIMS:
        counting.freeze_in_a_transaction(application)
        if victim == "server":
            application.popen.send_signal(signal.SIGCONT)
        else:
            application.kill()
        if victim != "application":
            target.crash()
        if victim != "server":
            application = start("first-machine")
    counting.assert_exact(application)
    application.finish()
    assert len(target.read(counting.counts, "read_uncommitted")) > counting.sent.total()

    if target.tierlog:
        target.compact(counting.changelog)
        target.offload(counting.changelog)
        target.crash()
        for state in target.tierlog.partitions(counting.changelog):
            assert state["local_start_offset"] == state["end_offset"] > len(WORDS)
    application = start("second-machine")
    counting.send(WORDS)
    counting.assert_exact(application)
    application.finish()
    restored = sum(int(line.removeprefix("restored ")) for line in application.lines())
    assert restored == (len(WORDS) if target.tierlog else counting.sent.total() - len(WORDS))
