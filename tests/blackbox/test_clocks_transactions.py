"""What the transaction coordinator loads runs out by the steady clock."""

import sys

import pytest

from harness.clocks import FalseClock
from harness.events import events
from harness.transactions import Producer
from harness.wait import holds_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")

YEAR = 365 * 86400


@pytest.mark.parametrize(("before", "after"), [(0, 120), (0, YEAR), (-240, 0), (-YEAR, 0)])
def test_a_start_with_another_time_ends_no_transaction_and_forgets_no_id(new_server, before, after):
    brief = {
        "transactional.id.expiration.ms": 100_000,
        "transaction.remove.expired.transaction.cleanup.interval.ms": 50,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 50,
    }
    server = new_server(brief, bucket=None)
    clock = FalseClock(server)
    topic = server.start().raw.create_topic()
    server.stop()
    clock.set(before)
    server.start()
    idle, writer = Producer(server.raw, "idle").init(), Producer(server.raw, "writer").init()
    written = writer.write(topic, events(10, start_ms=0))
    server.kill()
    clock.set(after)
    idle.client = writer.client = server.start().raw

    def states():
        return [producer.describe()["transaction_state"] for producer in (idle, writer)]

    holds_for(0.5, lambda: states() == ["Empty", "Ongoing"], "both ids stay as they are")
    writer.commit()
    assert server.raw.read_committed(topic) == written


def test_restarts_do_not_put_a_time_out_off_for_ever(new_server):
    server = new_server(bucket=None)
    clock = FalseClock(server)
    topic = server.start().raw.create_topic()
    writer = Producer(server.raw, "writer", timeout_ms=200_000).init()
    writer.write(topic, events(10))
    # Each step is small enough to be believed.
    for seconds in (280, 560, 840):
        server.stop()
        clock.set(seconds)
        writer.client = server.start().raw
    writer.wait_for("CompleteAbort")
