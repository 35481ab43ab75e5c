//! The names of a partition's objects.

use std::sync::Arc;

use uuid::Uuid;

use crate::journal::Epoch;
use crate::point::PartitionId;

pub(crate) const LOG: &str = "log";
pub(crate) const INDEX: &str = "index";
pub(crate) const PAGE: &str = "page";
pub(crate) const PRODUCERS: &str = "producers";

/// Keeps `<topic>-<id>` within the 255 bytes that file systems allow a name. The id tells topics apart.
const MAX_TOPIC_CHARS: usize = 200;

/// A partition's prefix in the bucket.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Folder(Arc<str>);

impl Folder {
    /// The prefix of all of a topic's partitions.
    pub fn topic_prefix(topic: &str, topic_id: u128) -> String {
        format!("topics/{topic:.MAX_TOPIC_CHARS$}-{topic_id:032x}")
    }

    pub fn new(topic: &str, topic_id: u128, partition: i32) -> Self {
        Self(format!("{}/{partition}", Self::topic_prefix(topic, topic_id)).into())
    }

    /// The folder that `key` lies in, with its topic's name (as far as the key has it), id and partition number.
    pub fn containing(key: &str) -> Option<(Self, &str, u128, i32)> {
        let mut parts = key.strip_prefix("topics/")?.split('/');
        let (topic, id) = parts.next()?.rsplit_once('-')?;
        let (id, partition) = (u128::from_str_radix(id, 16).ok()?, parts.next()?.parse().ok()?);
        let folder = Self::new(topic, id, partition);
        key.strip_prefix(folder.as_str())?.starts_with('/').then_some((folder, topic, id, partition))
    }

    pub(crate) fn partition_id(&self) -> Option<PartitionId> {
        Self::containing(&self.manifest_prefix()).map(|(_, _, id, index)| (Uuid::from_u128(id), index))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn key(&self, name: &str, extension: &str) -> String {
        format!("{}/{name}.{extension}", self.0)
    }

    pub(crate) fn manifest_prefix(&self) -> String {
        format!("{}/manifest", self.0)
    }

    /// The name and the writer's epoch, if `key` is a segment, index, page or snapshot in this folder.
    pub(crate) fn parse<'k>(&self, key: &'k str) -> Option<(&'k str, Epoch)> {
        let (name, extension) = key.strip_prefix(&*self.0)?.strip_prefix('/')?.rsplit_once('.')?;
        let epoch = Epoch::parse(name.split('-').nth(1)?)?;
        [LOG, INDEX, PAGE, PRODUCERS].contains(&extension).then_some((name, epoch))
    }
}

/// A name that has never been used, so that a delayed request for another object cannot touch this one.
pub(crate) fn fresh_name(base_offset: i64, epoch: Epoch) -> String {
    format!("{base_offset:020}-{epoch}-{:016x}", fastrand::u64(..))
}

/// The offset that a name begins with.
pub(crate) fn offset_of(name: &str) -> Option<i64> {
    name.split('-').next()?.parse().ok()
}
