//! Why bytes could not become a message, or a message bytes.

use crate::messages::ApiKey;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("API key {api_key} is not part of the Kafka protocol")]
    UnknownApi { api_key: i16 },
    /// Also returned for every version of an API that is not served.
    #[error("{api_key:?} version {version} is not supported")]
    UnsupportedVersion { api_key: ApiKey, version: i16, correlation_id: i32 },
    #[error("the message is shorter than its lengths and counts claim")]
    Truncated,
    #[error("the message holds more than {limit} array elements and tagged fields")]
    TooManyElements { limit: usize },
    #[error("the message is malformed: {0}")]
    Malformed(String),
    #[error("the message cannot be encoded: {0}")]
    Unencodable(String),
}

impl WireError {
    pub(crate) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    pub(crate) fn unencodable(cause: impl ToString) -> Self {
        Self::Unencodable(cause.to_string())
    }
}
