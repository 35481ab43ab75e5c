"""The layouts of Kafka's messages: kafka-python's JSON schemas, and KIP-848's, which it lacks."""

from typing import Any

from kafka.protocol.schemas import load_json

Spec = dict[str, Any]


def _field(name: str, kind: str, *fields: Spec, **options: str) -> Spec:
    return {"name": name, "type": kind, "versions": "0+", "fields": list(fields), **options}


def _optional(name: str, kind: str, *fields: Spec, **options: str) -> Spec:
    return _field(name, kind, *fields, nullableVersions="0+", default="null", **options)


def _message(api_key: int, *fields: Spec) -> Spec:
    return {"apiKey": api_key, "flexibleVersions": "0+", "fields": list(fields)}


_TOPIC_ID, _PARTITIONS = _field("TopicId", "uuid"), _field("Partitions", "[]int32")
_NAMED_PARTITIONS = _field(
    "TopicPartitions", "[]Struct", _TOPIC_ID, _field("TopicName", "string"), _PARTITIONS
)
_DESCRIBED_MEMBERS = _field(
    "Members",
    "[]Struct",
    _field("MemberId", "string"),
    _optional("InstanceId", "string"),
    _optional("RackId", "string"),
    _field("MemberEpoch", "int32"),
    _field("ClientId", "string"),
    _field("ClientHost", "string"),
    _field("SubscribedTopicNames", "[]string"),
    _optional("SubscribedTopicRegex", "string"),
    _field("Assignment", "Struct", _NAMED_PARTITIONS),
    _field("TargetAssignment", "Struct", _NAMED_PARTITIONS),
    _field("MemberType", "int8", versions="1+"),
)

_KIP_848 = {
    "ConsumerGroupHeartbeatRequest": _message(
        68,
        _field("GroupId", "string"),
        _field("MemberId", "string"),
        _field("MemberEpoch", "int32"),
        _optional("InstanceId", "string"),
        _optional("RackId", "string"),
        _field("RebalanceTimeoutMs", "int32", default="-1"),
        _optional("SubscribedTopicNames", "[]string"),
        _optional("SubscribedTopicRegex", "string", versions="1+"),
        _optional("ServerAssignor", "string"),
        _optional("TopicPartitions", "[]Struct", _TOPIC_ID, _PARTITIONS),
    ),
    "ConsumerGroupHeartbeatResponse": _message(
        68,
        _field("ThrottleTimeMs", "int32"),
        _field("ErrorCode", "int16"),
        _optional("ErrorMessage", "string"),
        _optional("MemberId", "string"),
        _field("MemberEpoch", "int32"),
        _field("HeartbeatIntervalMs", "int32"),
        _optional(
            "Assignment", "Struct", _field("TopicPartitions", "[]Struct", _TOPIC_ID, _PARTITIONS)
        ),
    ),
    "ConsumerGroupDescribeRequest": _message(
        69, _field("GroupIds", "[]string"), _field("IncludeAuthorizedOperations", "bool")
    ),
    "ConsumerGroupDescribeResponse": _message(
        69,
        _field("ThrottleTimeMs", "int32"),
        _field(
            "Groups",
            "[]Struct",
            _field("ErrorCode", "int16"),
            _optional("ErrorMessage", "string"),
            _field("GroupId", "string"),
            _field("GroupState", "string"),
            _field("GroupEpoch", "int32"),
            _field("AssignmentEpoch", "int32"),
            _field("AssignorName", "string"),
            _DESCRIBED_MEMBERS,
            _field("AuthorizedOperations", "int32"),
        ),
    ),
}


def load(message: str) -> Spec:
    """`message` is a name such as "FetchRequest"."""
    spec: Spec = _KIP_848.get(message) or load_json(message)
    return spec
