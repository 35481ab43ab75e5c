"""Data directories and buckets that earlier builds wrote, and that every later one must read.

A sample is NAME.tar.xz, with the folders `data-0` and `tierlog-bucket`, and NAME.json, with what
the build that wrote it served. clusters/NAME.tar.xz is one of three nodes. `tests/freeze NAME` adds
both. exports/0.1.0.tar.xz is the first release's bucket with an export that has no typed columns.
Never change or remove one.
"""

import hashlib
import json
import re
import tarfile
from pathlib import Path
from typing import Any

from harness import tools
from harness.access import all_acls
from harness.raw import EARLIEST, LATEST, RawClient, checked, only
from harness.security import Login
from harness.server import Tierlog

DIRECTORY = Path(__file__).parent
# Not part of the disk, which could not be served with it.
FENCE = "superseded/fenced.state"
ADMIN = Login("admin", "frozen")
TOPICS = ["paged", "trimmed", "table", "ledger", "exported"]

# Nothing may expire, however old the sample has become.
TIMELESS = {
    "log.cleaner.enable": False,
    "bucket.undelete.ms": 2**62,
    "bucket.sync.interval.ms": 2**31 - 1,
    "offsets.retention.minutes": 2**31 - 1,
    "group.consumer.session.timeout.ms": 600_000,
    "group.initial.rebalance.delay.ms": 0,
}


def names() -> list[str]:
    return sorted(path.name.removesuffix(".tar.xz") for path in DIRECTORY.glob("*.tar.xz"))


def cluster_names() -> list[str]:
    archives = DIRECTORY.glob("clusters/*.tar.xz")
    return sorted(f"clusters/{path.name.removesuffix('.tar.xz')}" for path in archives)


def files(name: str) -> dict[str, bytes]:
    with tarfile.open(DIRECTORY / f"{name}.tar.xz") as archive:
        opened = ((member.name, archive.extractfile(member)) for member in archive)
        return {path: file.read() for path, file in opened if file}


def document_kinds(data: bytes) -> set[tuple[str, int]]:
    headings = re.findall(rb"^tierlog ([a-z-]+) (\d+) [0-9a-f]{8}(?: \d+)?$", data, re.MULTILINE)
    return {(kind.decode(), int(version)) for kind, version in headings}


def replay(server: Tierlog) -> Any:
    command = ["replay", "table", "--to-topic", "replayed", "--server", server.address, "--json"]
    return json.loads(tools.output(*command))


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _topic(raw: RawClient, topic: str) -> dict[str, Any]:
    start = raw.offset(topic, EARLIEST)
    batches = raw.read_batches(topic, start)
    records = [(at, *event) for each in batches for at, event in each.records() if at >= start]
    committed = [tuple(event) for event in raw.read_committed(topic, start)]
    own = {name: it["value"] for name, it in raw.configs(topic).items() if it["config_source"] == 1}
    return {
        "id": str(raw.topic_id(topic)),
        "settings": own,
        "offsets": [start, raw.offset(topic, LATEST)],
        "records": [len(records), _digest(records)],
        "committed": [len(committed), _digest(committed)],
        "first_and_last_epoch": [each.leader_epoch for each in batches[:1] + batches[-1:]],
    }


def _groups(raw: RawClient) -> dict[str, Any]:
    classic = checked(only(raw.settled("DescribeGroups", 5, groups=["classic"])["groups"]))
    modern = only(raw.settled("ConsumerGroupDescribe", 0, group_ids=["modern"])["groups"])
    assigned = only(checked(modern)["members"])["assignment"]["topic_partitions"]
    return {
        "classic": [classic["group_state"], only(classic["members"])["member_assignment"].hex()],
        "modern": [
            modern["group_state"],
            [[it["topic_name"], it["partitions"]] for it in assigned],
        ],
    }


def access(admin: RawClient) -> dict[str, Any]:
    users = admin.call("DescribeUserScramCredentials", 0)["results"]
    return {
        "acls": all_acls(admin),
        "users": {user["user"]: user["credential_infos"] for user in users},
        "quotas": admin.call("DescribeClientQuotas", 1)["entries"],
    }


def contents(server: Tierlog) -> dict[str, Any]:
    """What clients can see of a sample, in a form that JSON keeps."""
    raw = server.raw
    return {
        "groups": _groups(raw),
        "offsets": {
            group: sorted([*key, offset] for key, offset in raw.committed_offsets(group).items())
            for group in ("classic", "modern", "plain")
        },
        "topics": {topic: _topic(raw, topic) for topic in TOPICS},
    }
