"""What members of classic consumer groups put in JoinGroup's and SyncGroup's opaque bytes."""

import struct
from collections.abc import Iterable, Mapping

from .codec import Decoder, Encoder, Message, schema

Partitions = Mapping[str, Iterable[int]]


def _encode(message: str, version: int, body: Message) -> bytes:
    return struct.pack(">h", version) + Encoder(schema(message, version), body).data


def _rows(partitions: Partitions) -> list[Message]:
    return [{"topic": topic, "partitions": list(indexes)} for topic, indexes in partitions.items()]


def subscription(
    topics: Iterable[str], owned: Partitions | None = None, generation: int = -1, version: int = 3
) -> bytes:
    body = {
        "topics": list(topics),
        "owned_partitions": _rows(owned or {}),
        "generation_id": generation,
    }
    return _encode("ConsumerProtocolSubscription", version, body)


def assignment(partitions: Partitions, version: int = 3) -> bytes:
    body = {"assigned_partitions": _rows(partitions)}
    return _encode("ConsumerProtocolAssignment", version, body)


def assigned(data: bytes) -> dict[str, list[int]]:
    """The inverse of `assignment`."""
    decoder = Decoder(data, flexible=False)
    body = decoder.struct(schema("ConsumerProtocolAssignment", decoder.fixed(">h")).fields)
    decoder.finish()
    return {row["topic"]: sorted(row["partitions"]) for row in body["assigned_partitions"]}
