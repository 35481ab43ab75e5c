"""`tierlog compact`, `tierlog export run|status`, and the demo."""

import json
import re
import subprocess
import sys

import psutil
import pytest

from harness import ROOT
from harness.events import START_MS, Event, events
from harness.minio import ACCESS_KEY, SECRET_KEY
from harness.server import binary, environment

from .test_cli import Cli

COMPACTED = {"cleanup.policy": "compact"}
EXPORTED = {"export.enable": "true"}

# Runs the printed scripts in a process whose environment holds the credentials, as a user's does.
READER = """
import contextlib, importlib.resources, json, sys
import duckdb

sql, python = json.load(sys.stdin)
db = duckdb.connect(config={"autoinstall_known_extensions": False})
package = importlib.resources.files("duckdb_extension_httpfs")
db.load_extension(str(next(package.rglob("*.duckdb_extension"))))
db.execute(sql).fetchall()
with contextlib.redirect_stdout(sys.stderr):
    exec(python)
columns = ["kafka_partition", "kafka_offset"]
print(json.dumps([
    [sorted(db.table(name).select(*columns).fetchall()) for name in ("records", "latest")],
    [sorted(frame.select(columns).collect().rows()) for frame in (records, latest)],
]))
"""


def test_compact_reports_what_it_removed(new_server):
    server = new_server({"log.cleaner.enable": False}).start()
    cli, topic = Cli(server.address), server.raw.create_topic(COMPACTED, partitions=2)
    cli("produce", topic, "--key-separator", "=", stdin=b"a=1\nb=2\na=3\na=4\n")

    report = cli.json("compact", topic)
    assert (report["partitions"], report["records_removed"]) == (2, 2)
    assert report["bytes_after"] < report["bytes_before"]
    assert sorted(cli.values(topic)) == [b"2", b"4"]
    assert cli("compact", topic).endswith(b"(2 partitions, 0 records removed).\n")

    plain = server.raw.create_topic()
    assert "cleanup.policy=compact" in cli.error("compact", plain)
    assert "export.enable=true" in cli.error("export", "run", plain)
    for command in (["compact"], ["export", "run"], ["export", "status"]):
        assert "nowhere" in cli.error(*command, "nowhere")
        assert "not a topic name" in cli.error(*command, "../flush")


def test_status_shows_lag_totals_and_the_last_error(server):
    cli = Cli(server.address)
    server.raw.create_topic(name="plain")
    assert cli("export", "status").startswith(b"No topic is exported")
    assert b"--config export.enable=true" in cli("export", "status", "plain")

    server.raw.create_topic(EXPORTED, name="orders")
    server.raw.append("orders", events(30))
    status = cli.json("export", "status", "orders")
    assert (status["lag_records"], status["rows"], status["queries"]) == (30, 0, None)
    assert b"30 rows in 1 file " in cli("export", "run", "orders")
    server.raw.append("orders", events(5))
    assert re.search(rb"\norders +on +5 +30 +1 ", cli("export", "status"))
    assert b"latest" not in cli("export", "status", "orders")
    assert cli.json("export", "run", "orders")["rows"] == 35

    server.raw.create_topic(EXPORTED | {"export.name": "orders"}, name="rival")
    server.raw.append("rival", events(1))
    reason = cli.error("export", "run", "rival")
    assert [status["topic"] for status in cli.json("export", "status")] == ["orders", "rival"]
    listing = cli("export", "status").decode()
    assert re.search(r"\nrival +failing ", listing) and f"Last error of rival: {reason}" in listing


@pytest.mark.parametrize("store", ["s3", "folder"])
def test_the_printed_queries_run_as_they_are(new_server, tmp_path, store):
    folder = {"bucket": None, "args": ["--bucket", str(tmp_path / 'it\'s [a] "lake"? é*')]}
    server = new_server(**(folder if store == "folder" else {})).start()
    cli, topic = Cli(server.address), server.raw.create_topic(COMPACTED | EXPORTED, partitions=2)
    pairs = [(b"a", b"1"), (b"\xff", b"2"), (b"\xfe", b"\xff"), (b"gone", b"3"), (b"a", b"")]
    pairs += [(b"gone", None), (b"\xff", b"4")]
    written = [Event(*pair, START_MS - age * 40_000_000) for age, pair in enumerate(pairs)]
    server.raw.append(topic, written)
    server.raw.append(topic, written[:1], partition=1)
    cli("export", "run", topic)

    text = cli("export", "status", topic).decode()
    assert ACCESS_KEY not in text and SECRET_KEY not in text
    scripts = re.split(r"^(?:-- DuckDB|# Polars)\n", text, flags=re.MULTILINE)[1:]
    queries = cli.json("export", "status", topic)["queries"]
    assert scripts == [queries["duckdb"] + "\n", queries["polars"]]
    found = subprocess.check_output(
        [sys.executable, "-c", READER], input=json.dumps(scripts).encode(), env=environment()
    )
    records = [[0, offset] for offset in range(7)] + [[1, 0]]
    assert json.loads(found) == 2 * [[records, [[0, 2], [0, 4], [0, 6], [1, 0]]]]


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    env = environment() | {"TIERLOG_TEST_BINARY": str(binary()), "TMPDIR": str(tmp_path)}
    story = subprocess.check_output([ROOT / "infra/demo", "2100"], env=env, text=True)

    users = {event.key for event in events(2100)}
    replayed = [json.loads(line)["time"] for line in story.splitlines() if line.startswith("{")]
    assert [time // 86_400_000 for time in replayed] == 3 * [20153]  # 2025-03-06
    assert f"{2100 - len(users)} records removed" in story
    assert len(re.findall(r"│ 2025-03-0\d │ +300 │", story)) == 7
    assert sum(map(int, re.findall(r"^│ [a-z_]+ +│ +(\d+) │$", story, re.MULTILINE))) == len(users)
    assert not list(tmp_path.iterdir())
    assert not [p for p in psutil.process_iter(["cwd"]) if str(tmp_path) in (p.info["cwd"] or "")]
