"""`tierlog replay` after interruptions. The destination is read uncommitted, with dense offsets."""

import signal

import pytest

from harness.events import events
from harness.raw import LATEST, checked
from harness.server import Tierlog
from harness.wait import wait_until

from . import test_cli
from .logs import remove_points
from .relay import END_TXN, PRODUCE, TXN_OFFSET_COMMIT, Relay

cli_for = test_cli.cli_for

PARTS = [list(events(150, seed=seed, jitter_ms=50)) for seed in range(2)]
# About five records to a batch, so that a round has several.
SMALL_BATCHES = {"max.message.bytes": 2500}


class Job:
    """A filled source, an empty destination, and the command that copies one to the other."""

    def __init__(self, server, cli, parts=PARTS, source_settings=None):
        self.server, self.cli, self.parts = server, cli, parts
        self.source = server.raw.create_topic(source_settings, len(parts))
        self.destination = server.raw.create_topic(SMALL_BATCHES, len(parts))
        for partition, part in enumerate(parts):
            server.raw.append(self.source, part, partition, per_batch=50)
        self.command = ["replay", self.source, "--to-topic", self.destination]

    def copied(self):
        return [self.server.raw.read(self.destination, 0, p) for p in range(len(self.parts))]

    def count(self):
        partitions = range(len(self.parts))
        return sum(self.server.raw.offset(self.destination, LATEST, p) for p in partitions)

    def spawn_and_wait(self, *options):
        """Returns a slow run once it has written something."""
        before, process = self.count(), self.cli.spawn(*self.command, "--rate", 100, *options)
        wait_until(lambda: self.count() > before, "the replay to write")
        return process

    def kill_at(self, relay, api, skip, *options):
        trap = relay.catch(api, skip)
        process = self.cli.spawn(*self.command, "--server", relay.address, *options)
        assert trap.sprung.wait(60), process.communicate()
        process.kill()
        process.wait()
        return trap

    def finish(self):
        left = sum(map(len, self.parts)) - self.count()
        report = self.cli.json(*self.command)
        assert self.copied() == self.parts
        assert (report["records"], report["total_records"]) == (left, self.count())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Tierlog(tmp_path_factory.mktemp("replay")) as server:
        yield server


@pytest.fixture
def job(shared, cli_for):
    return Job(shared, cli_for(shared.address))


@pytest.fixture
def relay(shared):
    with Relay(shared.port) as running:
        yield running


@pytest.mark.parametrize("arrives", [False, True], ids=["lost", "unanswered"])
@pytest.mark.parametrize("api", [PRODUCE, TXN_OFFSET_COMMIT, END_TXN])
def test_kill_9_at_each_kind_of_request(job, relay, api, arrives):
    for skip in (0, 2, 1):
        trap = job.kill_at(relay, api, skip, "--rate", 300)
        if arrives:
            relay.deliver(trap)
    assert 0 < job.count() < 300
    job.finish()


def test_a_killed_runs_write_may_arrive_while_the_next_run_is_at_work(job, relay):
    late = job.kill_at(relay, PRODUCE, 3)
    # This run's batches are of other sizes, and it has looked at the destination already.
    trap = relay.catch(PRODUCE)
    process = job.cli.spawn(*job.command, "-b", relay.address, "--rate", 10, "--timeout", "1s")
    assert trap.sprung.wait(60)
    relay.deliver(late)
    landed = job.count()
    wait_until(lambda: job.count() > landed, "the run to get past the collision")
    process.kill()
    process.wait()
    job.cli(*job.command)
    assert job.copied() == PARTS


def test_compaction_of_the_source_between_runs_loses_and_repeats_nothing(shared, cli_for, relay):
    # The last ten records supersede the first ten.
    part = [event._replace(key=b"%d" % (n % 50)) for n, event in enumerate(events(60))]
    job = Job(shared, cli_for(shared.address), [part], {"cleanup.policy": "compact"})
    relay.deliver(job.kill_at(relay, PRODUCE, 4))
    assert 10 < job.count() < 50
    assert shared.post(f"/v1/topics/{job.source}/compact")["records_removed"] == 10
    job.finish()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_says_how_to_resume(job, how):
    process = job.spawn_and_wait("--restart")
    process.send_signal(how)
    assert process.wait(60) == 1
    assert process.stderr.read().endswith(b"run the command without --restart to resume\n")
    job.cli(*job.command)
    assert job.copied() == PARTS


def test_a_second_run_takes_over_from_the_first(job):
    first = job.spawn_and_wait()
    first.send_signal(signal.SIGSTOP)
    second = job.spawn_and_wait()
    first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 1 and b"another run has taken this replay over" in first.stderr.read()
    second.kill()
    job.cli(*job.command)
    assert job.copied() == PARTS


def test_progress_that_was_overwritten_is_not_guessed_at(job):
    group = job.cli.json(*job.command)["group"]
    checked(job.server.raw.commit(group, job.source, 7))
    assert "--restart" in job.cli.error(*job.command)
    assert job.copied() == PARTS


def test_kill_9_of_the_server_is_outlasted_or_resumed(new_server, cli_for):
    server = new_server(bucket=None).start()
    job = Job(server, cli_for(server.address))
    process = job.spawn_and_wait()
    for _ in range(2):
        server.restart(kill=True)
        seen = job.count()
        wait_until(lambda seen=seen: job.count() > seen, "the replay to go on")
    assert process.poll() is None
    server.kill()
    process.kill()
    server.start()
    job.finish()


def test_a_producer_that_the_server_has_forgotten_is_found_in_the_log(new_server, cli_for):
    # Producers expire at checkpoints.
    settings = {"producer.id.expiration.ms": 1, "log.flush.offset.checkpoint.interval.ms": 100}
    server = new_server(settings, bucket=None).start()
    job = Job(server, cli_for(server.address))
    with Relay(server.port) as relay:
        relay.deliver(job.kill_at(relay, PRODUCE, 3))

    def producers():
        topics = [{"name": job.destination, "partition_indexes": [0, 1]}]
        rows = server.raw.call("DescribeProducers", 0, topics=topics)["topics"][0]["partitions"]
        return [producer for row in rows for producer in row["active_producers"]]

    wait_until(lambda: not producers(), "the producer to expire")
    job.finish()


def test_a_restore_that_takes_back_progress_or_records(new_server, cli_for):
    server = new_server(bucket=None, args=["--restore=always"]).start()
    job = Job(server, cli_for(server.address))
    with Relay(server.port) as relay:
        job.kill_at(relay, PRODUCE, 3)
    server.flush()
    job.finish()
    server.flush(job.destination)
    remove_points(server)
    server.lose_disk()
    server.start()
    job.finish()

    server.raw.append(job.source, events(5, seed=9))
    job.cli(*job.command)
    for topic in (job.source, "__consumer_offsets"):
        server.flush(topic)
    remove_points(server)
    server.lose_disk()
    server.start()
    assert "has lost records that this replay had copied" in job.cli.error(*job.command)
    assert job.copied() == PARTS
