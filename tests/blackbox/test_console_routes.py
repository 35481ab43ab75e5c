"""The console's files, and its routes for topics, settings, history and groups."""

import re
from urllib.parse import urlencode

import pytest

from harness import ROOT
from harness.access import PREFIXED, Acl, Kind, Operation, create_acls, set_password
from harness.batches import batch
from harness.console import ask, member
from harness.events import events
from harness.secured import ADMIN
from harness.security import Login

from .logs import segment_bytes

pytestmark = pytest.mark.unlike_kafka

SOURCES = ROOT / "server/tierlog/console"
KINDS = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
EVENTS = list(events(10))
BATCH_BYTES = len(batch(EVENTS))


def named(rows, name):
    (row,) = (row for row in rows if row["name"] == name)
    return row


def test_every_file_is_built_in_under_a_strict_policy(broker):
    files = [path for path in SOURCES.rglob("*") if path.suffix in KINDS]
    assert len(files) > 30
    served = {f"/console/{path.relative_to(SOURCES)}": path for path in files}
    for url, path in (served | {"/": SOURCES / "index.html"}).items():
        answer = ask(broker, url)
        assert (answer.status, answer.body) == (200, path.read_bytes()), url
        assert answer.headers["Content-Type"].startswith(KINDS.get(path.suffix, "text/html"))
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "require-trusted-types-for" in policy
        assert "unsafe" not in policy and "http" not in policy
        assert set(re.findall(rb"https?://[\w.]+", answer.body)) <= {b"http://www.w3.org"}
        assert ask(broker, url, headers={"If-None-Match": answer.headers["ETag"]}).status == 304
    for missing in ("index.html", "../Cargo.toml", "%2e%2e%2fCargo.toml", "lib"):
        assert ask(broker, f"/console/{missing}").json(404)["error"]


def test_traffic_counts_what_happened(server, bucket):
    assert server.get("/v1/me") == {"user": None, "may_flush": True}
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS * 3)
    server.offload(topic)
    server.raw.append(topic, EVENTS * 2)
    server.raw.read(topic)
    traffic = server.get("/v1/traffic")
    assert traffic.pop("uploaded_bytes") > segment_bytes(bucket, topic)
    assert traffic.pop("time_ms") > 0
    assert traffic == {
        "connections": 1,
        "produced_bytes": 5 * BATCH_BYTES,
        "produced_records": 50,
        "fetched_hot_bytes": 2 * BATCH_BYTES,
        "fetched_cold_bytes": 3 * BATCH_BYTES,
        "bucket_errors": 0,
    }


def test_a_topic_is_created_and_listed(broker, raw):
    settings = {"cleanup.policy": "compact", "segment.bytes": 4096, "export.enable": True}
    wanted = {"name": "made-by-http", "partitions": 3, "settings": settings}
    created = ask(broker, "/v1/topics", wanted).json()
    assert (created["partitions"], created["is_compacted"], created["is_exported"]) == (3, 1, 1)
    assert raw.configs("made-by-http")["segment.bytes"]["value"] == "4096"
    raw.append("made-by-http", EVENTS, partition=2)
    listed = named(broker.get("/v1/topics")["topics"], "made-by-http")
    assert (listed["offsets"], listed["local_bytes"]) == (10, BATCH_BYTES)
    assert "already exists" in ask(broker, "/v1/topics", wanted).json(409)["error"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"name": "no spaces"}, "name"),
        ({"name": "refused", "partitions": 0}, "at least 1"),
        ({"name": "refused", "partitions": "many"}, "partitions"),
        ({"name": "refused", "partition": 2}, "unknown field"),
        ({"name": "refused", "settings": {"retention": "1"}}, "retention"),
        ({"name": "refused", "settings": {"retention.ms": [1]}}, "must be text"),
        ({}, "name"),
    ],
)
def test_a_bad_topic_is_refused_with_a_sentence(broker, body, reason):
    assert reason in ask(broker, "/v1/topics", body).json(400)["error"]
    assert ask(broker, "/v1/topics/refused").status == 404


def test_a_body_that_a_plain_form_could_send_is_refused(broker):
    answer = ask(broker, "/v1/topics", {"name": "refused"}, headers={"Content-Type": "text/plain"})
    assert "application/json" in answer.json(415)["error"]


def test_settings_change_all_together_or_not_at_all(broker, raw):
    topic = raw.create_topic({"segment.ms": 60_000})
    path = f"/v1/topics/{topic}/settings"
    before = broker.get(path)["settings"]
    own = named(before, "segment.ms")
    assert (own["value"], own["default"], own["is_set"]) == ("60000", "300000", True)
    assert named(before, "flush.policy")["choices"] == ["auto", "always", "never", "bucket"]
    assert "preallocate" not in {row["name"] for row in before}

    changes = {"segment.ms": None, "retention.bytes": 2**63 - 1}
    refused = ask(broker, path, {"settings": changes | {"segment.bytes": "1"}})
    assert "segment.bytes must be" in refused.json(400)["error"]
    assert broker.get(path)["settings"] == before

    after = ask(broker, path, {"settings": changes}).json()["settings"]
    assert {row["name"] for row in after if row["is_set"]} == {"retention.bytes"}
    seen = raw.configs(topic)
    assert all(seen[row["name"]]["value"] == row["value"] for row in after)
    assert seen["retention.bytes"]["value"] == str(2**63 - 1)
    assert ask(broker, "/v1/topics/missing/settings", {"settings": {}}).status == 404


def test_history_places_each_segment_without_asking_the_bucket(proxied, proxy):
    server = proxied()
    topic = server.raw.create_topic(partitions=3)
    server.raw.append(topic, EVENTS * 3, partition=1)
    server.offload(topic)
    server.raw.append(topic, EVENTS * 2, partition=1)
    server.flush(topic)
    server.raw.append(topic, EVENTS, partition=1)
    proxy.fail("GET", ".", times=10**6)

    history = server.get(f"/v1/topics/{topic}/history?skip=1&limit=1")
    (partition,) = history["partitions"]
    assert (partition["partition"], history["topic"]["offsets"]) == (1, 60)

    def spans(tier):
        return [(s["base_offset"], s["end_offset"], s["bytes"]) for s in partition[tier]]

    assert spans("bucket") == [(0, 30, 3 * BATCH_BYTES), (30, 50, 2 * BATCH_BYTES)]
    assert spans("disk") == [(30, 50, 2 * BATCH_BYTES), (50, 60, BATCH_BYTES)]
    assert partition["disk"][0]["max_timestamp"] == EVENTS[-1].timestamp
    assert "at most" in ask(server, f"/v1/topics/{topic}/history?limit=9999").json(400)["error"]

    # The records that only the bucket has are an error, never an empty page.
    records = f"/v1/topics/{topic}/partitions/1/records"
    assert len(server.get(records)["records"]) == 20
    assert ask(server, f"{records}?offset=0").json(503)["error"]


def test_many_segments_are_drawn_as_few(broker, raw):
    settings = {"segment.bytes": BATCH_BYTES + 1, "remote.storage.enable": "false"}
    topic = raw.create_topic(settings)
    raw.append(topic, EVENTS * 70)
    spans = broker.get(f"/v1/topics/{topic}/history")["partitions"][0]["disk"]
    assert len(spans) <= 64 and sum(span["segments"] for span in spans) == 70
    assert [span["base_offset"] for span in spans] + [700] == [0] + [s["end_offset"] for s in spans]


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_group_shows_its_members_and_lag(broker, raw, protocol):
    topic, other = raw.create_topic(partitions=2), raw.create_topic()
    group = f"../{protocol} & <b>?#%"
    raw.append(topic, EVENTS * 3)
    raw.commit(group, topic, 12)
    with member(broker, group, topic, "reader", protocol):
        described = broker.get("/v1/group?" + urlencode({"name": group}))
    assert (described["state"], described["protocol"], described["lag"]) == ("Stable", protocol, 18)
    (reader,) = described["members"]
    assert (reader["client_id"], reader["host"]) == ("reader", "127.0.0.1")
    fields = ("partition", "committed_offset", "end_offset", "lag", "member")
    assert [tuple(place[name] for name in fields) for place in described["partitions"]] == [
        (0, 12, 30, 18, reader["id"]),
        (1, None, 0, None, reader["id"]),
    ]
    listed = named(broker.get("/v1/groups")["groups"], group)
    assert (listed["topics"], listed["lag"]) == ([topic], 18)
    assert [it["name"] for it in broker.get(f"/v1/groups?topic={topic}")["groups"]] == [group]
    assert broker.get(f"/v1/groups?topic={other}")["groups"] == []
    assert "no group" in ask(broker, "/v1/group?name=missing").json(404)["error"]


def test_listings_hold_only_what_the_caller_may_describe(new_server):
    server, ann = new_server(admin=ADMIN).start(), Login("ann", "her password")
    set_password(server.raw, ann.user, ann.password)
    kinds = (Kind.TOPIC, Kind.GROUP)
    create_acls(server.raw, [Acl("ann", Operation.DESCRIBE, it, "our", PREFIXED) for it in kinds])
    for topic, count in [("ours", 10), ("theirs", 30)]:
        server.raw.append(server.raw.create_topic(name=topic), events(count))
        for group in ("our-group", "their-group"):
            server.raw.commit(group, topic, 1)

    def seen(path, status=200):
        return ask(server, path, login=ann).json(status)

    assert seen("/v1/me") == {"user": "ann", "may_flush": False}
    assert [topic["name"] for topic in seen("/v1/topics")["topics"]] == ["ours"]
    assert not seen("/v1/topics/ours/history")["may_alter"]
    (listed,) = seen("/v1/groups")["groups"]
    assert (listed["name"], listed["topics"], listed["lag"]) == ("our-group", ["ours"], 9)
    assert seen("/v1/groups?topic=theirs")["groups"] == []
    described = seen("/v1/group?name=our-group")
    assert described["lag"] == 9 and "theirs" not in str(described)
    assert seen("/v1/group?name=their-group", 403) == seen("/v1/group?name=missing", 403)
    assert "Read" in seen("/v1/topics/ours/partitions/0/records", 403)["error"]
    assert [group["lag"] for group in server.get("/v1/groups")["groups"]] == [38, 38]
