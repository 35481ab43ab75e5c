//! Which versions of which APIs are served.

use crate::messages::{ApiKey, ProduceRequest};
use crate::protocol::Message;
use crate::requests::DECODABLE;

/// An inclusive range of versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ApiRange {
    pub key: ApiKey,
    pub min: i16,
    pub max: i16,
}

/// What ApiVersions advertises.
pub const SUPPORTED: &[ApiRange] = &{
    let mut ranges = DECODABLE;
    let mut index = 0;
    while index < ranges.len() {
        match ranges[index].key {
            // librdkafka before 2.11.1 compresses only for brokers that list version 0.
            ApiKey::Produce => ranges[index].min = 0,
            ApiKey::ListOffsets => ranges[index].max = LIST_OFFSETS_PENDING_UPLOAD,
            _ => {}
        }
        index += 1;
    }
    ranges
};

/// This version adds a timestamp sentinel and no field, so the one before it encodes and decodes it.
const LIST_OFFSETS_PENDING_UPLOAD: i16 = 11;

pub(crate) fn is_served(key: ApiKey, version: i16) -> bool {
    let only_advertised = key == ApiKey::Produce && version < ProduceRequest::VERSIONS.min;
    !only_advertised && SUPPORTED.iter().any(|range| range.key == key && (range.min..=range.max).contains(&version))
}

/// The version under which `kafka-protocol` knows the layout of `version`.
pub(crate) fn layout_version(key: ApiKey, version: i16) -> i16 {
    match (key, version) {
        (ApiKey::ListOffsets, LIST_OFFSETS_PENDING_UPLOAD) => version - 1,
        _ => version,
    }
}
