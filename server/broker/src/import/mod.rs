//! Adopts the topics of a stopped Kafka broker.
