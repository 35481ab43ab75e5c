"""Seeded JSON events that look and compress like a web shop's."""

import json
import random
from collections.abc import Iterator
from typing import NamedTuple

START_MS = 1_700_000_000_000

_KINDS = ["page_view", "search", "add_to_cart", "checkout", "refund"]
_KIND_WEIGHTS = [60, 20, 12, 7, 1]
_CITIES = ["Lisbon", "Nairobi", "São Paulo", "Osaka", "Kraków", "Toronto", "Αθήνα", "Pune"]
_DEVICES = ["android", "ios", "linux", "macos", "windows"]
_WORDS = ["red", "wool", "kettle", "lamp", "oak", "boots", "travel", "mug", "steel", "linen"]


class Event(NamedTuple):
    key: bytes
    value: bytes
    timestamp: int


def events(
    count: int, seed: int = 0, start_ms: int = START_MS, step_ms: int = 10, jitter_ms: int = 0
) -> Iterator[Event]:
    """Yields distinct events of about 300 bytes. Jitter puts their timestamps out of order."""
    rng = random.Random(seed)
    for number in range(count):
        timestamp = start_ms + number * step_ms + rng.randint(-jitter_ms, jitter_ms)
        user = f"user-{rng.randrange(5000):04}"
        body = {
            "id": f"{seed}-{number}",
            "time": timestamp,
            "kind": rng.choices(_KINDS, _KIND_WEIGHTS)[0],
            "user": user,
            "session": f"{rng.getrandbits(128):032x}",
            "city": rng.choice(_CITIES),
            "device": rng.choice(_DEVICES),
            "path": "/" + "/".join(rng.choices(_WORDS, k=rng.randint(1, 4))),
            "items": [
                {"sku": f"sku-{rng.randrange(10**6):06}", "price": rng.randrange(20000) / 100}
                for _ in range(rng.randrange(7))
            ],
        }
        value = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        yield Event(user.encode(), value.encode(), timestamp)


def blobs(mebibytes: int, seed: int = 0) -> Iterator[Event]:
    """Yields that much in incompressible events of 16 KiB, for tests that need volume."""
    rng = random.Random(seed)
    for number in range(mebibytes * 64):
        yield Event(b"%d" % number, rng.randbytes(16 << 10), START_MS + number)
