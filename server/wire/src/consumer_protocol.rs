//! The subscriptions and assignments that consumers exchange through the classic group protocol.
//!
//! Every later version begins with the fields of version 0, which is all that is read or written here.

use bytes::{BufMut, Bytes, BytesMut};

use crate::messages::consumer_protocol_assignment::TopicPartition;
use crate::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName};
use crate::protocol::{Decodable, Encodable};
use crate::shape::Shape::{Array, Blob, Struct, Text};
use crate::shape::{I16, I32, Shape, Walk};
use crate::{MAX_REQUEST_ELEMENTS, WireError};

pub const PROTOCOL_TYPE: &str = "consumer";
const SUBSCRIPTION: Shape = Struct(&[I16, Array(&Text), Blob]);
const ASSIGNMENT: Shape = Struct(&[I16, Array(&Struct(&[Text, Array(&I32)])), Blob]);

/// Topic names, each with partition numbers.
pub type Assignment = Vec<(String, Vec<i32>)>;

pub fn encode_subscription(topic: &str) -> Result<Bytes, WireError> {
    encode(&ConsumerProtocolSubscription::default().with_topics(vec![topic.to_owned().into()]))
}

pub fn decode_subscription(bytes: &Bytes) -> Result<Vec<String>, WireError> {
    let subscription: ConsumerProtocolSubscription = decode(&SUBSCRIPTION, bytes)?;
    Ok(subscription.topics.iter().map(ToString::to_string).collect())
}

pub fn encode_assignment(assignment: Assignment) -> Result<Bytes, WireError> {
    let topics = assignment.into_iter().map(|(topic, partitions)| {
        TopicPartition::default().with_topic(TopicName(topic.into())).with_partitions(partitions)
    });
    encode(&ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect()))
}

/// A member that was given nothing may have no bytes at all.
pub fn decode_assignment(bytes: &Bytes) -> Result<Assignment, WireError> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let assignment: ConsumerProtocolAssignment = decode(&ASSIGNMENT, bytes)?;
    Ok(assignment.assigned_partitions.into_iter().map(|it| (it.topic.to_string(), it.partitions)).collect())
}

fn encode(message: &impl Encodable) -> Result<Bytes, WireError> {
    let mut bytes = BytesMut::new();
    bytes.put_i16(0);
    message.encode(&mut bytes, 0).map_err(WireError::unencodable)?;
    Ok(bytes.freeze())
}

fn decode<M: Decodable>(shape: &Shape, bytes: &Bytes) -> Result<M, WireError> {
    let end = Walk::measure(shape, bytes, 0, false, MAX_REQUEST_ELEMENTS)?;
    M::decode(&mut bytes.slice(size_of::<i16>()..end), 0).map_err(|error| WireError::malformed(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_versions_are_read_and_lying_counts_refused() {
        let mut later = BytesMut::from(&[0, 3][..]);
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec!["a".into(), "b".into()]);
        subscription.with_rack_id(Some("rack".into())).encode(&mut later, 3).unwrap();
        assert_eq!(decode_subscription(&later.freeze()).unwrap(), ["a", "b"]);

        let assignment = vec![("a".to_owned(), vec![0, 2])];
        assert_eq!(decode_assignment(&encode_assignment(assignment.clone()).unwrap()).unwrap(), assignment);
        for bytes in [&b"\0"[..], b"\0\0\x7f\xff\xff\xff", b"\0\0\0\0\0\x01\0\0\x7f\xff\xff\xff"] {
            assert!(decode_assignment(&Bytes::from_static(bytes)).is_err());
        }
    }
}
