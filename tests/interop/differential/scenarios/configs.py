"""Describing and altering the settings of topics and brokers."""

from collections.abc import Mapping
from typing import Any

from blackbox.protocol import SERVED
from harness.codec import Message
from harness.raw import (
    APPEND,
    BROKER,
    BROKER_LOGGER,
    DELETE,
    GROUP,
    SUBTRACT,
    TOPIC,
    config_entries,
)

from ..side import Side

_ALTERS = ("AlterConfigs", "IncrementalAlterConfigs")


def _resource(name: str, kind: int = TOPIC, **fields: Any) -> Message:
    return {"resource_type": kind, "resource_name": name, **fields}


def _describe(s: Side, name: str, *keys: str, kind: int = TOPIC) -> None:
    resource = _resource(name, kind, configuration_keys=list(keys) or None)
    s.call("DescribeConfigs", 4, resources=[resource], include_synonyms=bool(keys))


def _refuse(s: Side, *resources: Message) -> None:
    for api in _ALTERS:
        s.every(api, resources=list(resources))


def all_settings_of_a_topic(s: Side) -> None:
    _describe(s, s.topic())


def settings_in_every_version(s: Side) -> None:
    topic = s.topic(configs={"cleanup.policy": "compact"})
    keys = ["cleanup.policy", "max.message.bytes", "min.cleanable.dirty.ratio", "no.such.setting"]
    resources = [_resource(topic, configuration_keys=keys)]
    for more in (False, True):
        s.every(
            "DescribeConfigs",
            resources=resources,
            include_synonyms=more,
            include_documentation=more,
        )


def settings_of_the_broker_that_tools_read(s: Side) -> None:
    _describe(
        s,
        "1",
        *("num.partitions", "default.replication.factor", "auto.create.topics.enable"),
        *("message.max.bytes", "log.cleanup.policy", "compression.type", "delete.topic.enable"),
        *("group.max.session.timeout.ms", "group.min.session.timeout.ms"),
        *("transaction.max.timeout.ms", "offsets.retention.minutes"),
        kind=BROKER,
    )


def odd_resources(s: Side) -> None:
    for kind, name in ((TOPIC, "missing"), (TOPIC, "a b"), (BROKER, "9"), (BROKER, "x"), (99, "x")):
        s.every("DescribeConfigs", resources=[_resource(name, kind)])
        _refuse(s, _resource(name, kind, configs=config_entries({"retention.ms": 1})))
    s.every("DescribeConfigs", resources=[])
    _refuse(s)


def settings_of_groups_and_loggers(s: Side) -> None:
    _describe(s, s.name("group"), "consumer.session.timeout.ms", kind=GROUP)
    _describe(s, "1", "root", kind=BROKER_LOGGER)


def a_change_replaces_or_adds_in_every_version(s: Side) -> None:
    for api in _ALTERS:
        for version in SERVED[api]:
            topic = s.topic(configs={"delete.retention.ms": 5})
            for validate_only, size in ((True, 7000), (False, 5000)):
                resources = [_resource(topic, configs=config_entries({"max.message.bytes": size}))]
                s.call(api, version, resources=resources, validate_only=validate_only)
                s.settle()
                _describe(s, topic, "delete.retention.ms", "max.message.bytes")


def lists_are_added_to_and_taken_from(s: Side) -> None:
    topic = s.topic()
    for operation, value in (
        (APPEND, "compact"),
        (APPEND, "compact"),
        (SUBTRACT, "delete"),
        (SUBTRACT, "shred"),
        (APPEND, "shred"),
        (DELETE, ""),
        (DELETE, ""),
    ):
        s.alter(topic, {"cleanup.policy": value}, operation)
        s.settle()
        _describe(s, topic, "cleanup.policy")
    s.alter(topic, {"retention.ms": 1}, APPEND)


def an_unknown_operation(s: Side) -> None:
    s.alter(s.topic(), {"cleanup.policy": "compact"}, 9)


def resetting_an_unknown_setting(s: Side) -> None:
    s.alter(s.topic(), {"no.such.setting": 1}, DELETE)


def a_keyword_in_another_case(s: Side) -> None:
    s.alter(s.topic(), {"compression.type": "GZIP"})
    s.alter(s.topic(), {"message.timestamp.type": "createtime"})


def bad_changes(s: Side) -> None:
    topic = s.topic()
    mistakes: list[Mapping[str, object]] = [
        *({"retention.ms": value} for value in ("soon", "", -2, "9" * 30, 1.5)),
        {"segment.bytes": 1},
        {"cleanup.policy": "shred"},
        {"message.timestamp.type": "never"},
        {"min.cleanable.dirty.ratio": 2},
        {"min.insync.replicas": 0},
        {"min.compaction.lag.ms": 9, "max.compaction.lag.ms": 8},
        {"no.such.setting": 1},
    ]
    for configs in mistakes:
        _refuse(s, _resource(topic, configs=config_entries(configs)))
    entry = {"name": "retention.ms", "value": "1"}
    _refuse(s, _resource(topic, configs=[entry, entry]))
    _refuse(s, _resource(topic, configs=[entry | {"value": None}]))


def a_small_segment(s: Side) -> None:
    s.alter(s.topic(), {"segment.bytes": 4096})


def an_internal_topic(s: Side) -> None:
    s.alter("__consumer_offsets", {"cleanup.policy": "delete"}, validate_only=True)


def tiering_a_compacted_topic(s: Side) -> None:
    s.alter(s.topic(configs={"cleanup.policy": "compact"}), {"remote.storage.enable": "true"})


def a_default_is_changed_for_all_topics(s: Side) -> None:
    topic, name = s.topic(), "log.cleaner.delete.retention.ms"
    for broker in ("", "1"):
        for operation in (0, DELETE):
            configs = [{"name": name, "value": "86400001", "config_operation": operation}]
            s.call(
                "IncrementalAlterConfigs", 1, resources=[_resource(broker, BROKER, configs=configs)]
            )
            s.settle()
            _describe(s, topic, "delete.retention.ms")
            _describe(s, broker, name, kind=BROKER)
    fixed = config_entries({"transaction.max.timeout.ms": 5})
    s.call("IncrementalAlterConfigs", 1, resources=[_resource("1", BROKER, configs=fixed)])
