//! Internal to tierlog: Kafka framing, guarded decoding and a small client
