"""Waiting for conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None], what: str, timeout: float = 30, interval: float = 0.02
) -> T:
    """Returns the condition's first true value. `what` completes "waiting for ..."."""
    deadline = time.monotonic() + timeout
    while True:
        if value := condition():
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout:g} s of waiting for {what}")
        time.sleep(interval)


def holds_for(seconds: float, condition: Callable[[], object], what: str) -> None:
    """Checks that something does not change, where no event marks the end of the danger."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if not condition():
            raise AssertionError(f"no longer true: {what}")
        time.sleep(0.05)
