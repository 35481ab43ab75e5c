"""Comparing a whole reply with what is expected of it."""

from collections.abc import Callable
from typing import Any


def assert_reply(actual: Any, expected: Any, path: str = "reply") -> None:
    """Every field that arrived must be expected, as a value or a predicate.

    Expected fields that did not arrive are those of other versions, and are ignored.
    """
    if callable(expected):
        if not expected(actual):
            raise AssertionError(f"{path} is {actual!r}, which {expected.__qualname__} rejects")
    elif isinstance(actual, dict):
        for name, value in actual.items():
            if name not in expected:
                raise AssertionError(f"{path}.{name} is {value!r}, and was not expected at all")
            assert_reply(value, expected[name], f"{path}.{name}")
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_reply(item, expected_item, f"{path}[{index}]")
    elif actual != expected:
        raise AssertionError(f"{path} is {actual!r}, not {expected!r}")


def one_of(*values: Any) -> Callable[[Any], bool]:
    return lambda actual: actual in values


def mentions(*words: str) -> Callable[[str | None], bool]:
    return lambda text: text is not None and all(word.lower() in text.lower() for word in words)


def optional_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def blank(value: Any) -> bool:
    return value in (None, "", [])
