"""What the clients' threads share."""

import logging
import random
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException

from .history import History

# A client waits this many seconds for anything, through any number of kills.
PATIENCE = 120


def client_log(path: Path) -> logging.Logger:
    """Keeps the clients' complaints about lost connections off the terminal."""
    log, handler = logging.Logger("clients"), logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    return log


def client_settings(address: str, log: logging.Logger) -> dict[str, Any]:
    """The usual back-offs would sleep through most of the server's short lives."""
    return {
        "bootstrap.servers": address,
        "logger": log,
        # librdkafka 2.16 can drop the broker that a TxnOffsetCommit waits for when it bootstraps
        # again, and then never sends the request.
        "metadata.recovery.strategy": "none",
        "reconnect.backoff.ms": 50,
        "reconnect.backoff.max.ms": 200,
        "retry.backoff.ms": 20,
        "retry.backoff.max.ms": 100,
    }


def retrying(call: Callable[..., object], *arguments: object) -> None:
    """Repeats one of librdkafka's transactional calls for as long as it says to."""
    while True:
        try:
            call(*arguments, PATIENCE)
            return
        except KafkaException as failure:
            if not failure.args[0].retriable():
                raise


class Worker(threading.Thread):
    """Runs `work` until `stopping` is set. An exception that escapes it is an anomaly."""

    def __init__(self, name: str, settings: dict[str, Any], history: History, seed: int) -> None:
        super().__init__(name=name, daemon=True)
        self.settings = settings | {"client.id": name}
        self.history = history
        self.rng = random.Random(f"{seed}-{name}")
        self.stopping = threading.Event()
        # How often it got something done.
        self.successes = 0

    def work(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        try:
            self.work()
        except Exception:
            self.history.anomalies.append(f"{self.name} failed: {traceback.format_exc()}")
