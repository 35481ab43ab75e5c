//! Someone who flushes, compacts, deletes records, and creates, changes and deletes topics.

use std::sync::Arc;

use tierlog_hot::batch::{BatchBuilder, Codec};

use super::{Client, pause};
use crate::simulation::model::{COMPACTED, PLACES};
use crate::transactions::Claim;
use crate::{Acks, ConfigEdit, ConfigTarget, NewTopic, Refusal, Topic};

/// A topic that comes and goes, and whose records nobody checks.
pub const SCRATCH: &str = "scratch";
/// The place whose records get deleted.
const TRIMMED: usize = 1;

impl Client {
    pub(super) async fn operate(self) {
        let known = self.host.model().clients.scratch.filter(|(lineage, _)| *lineage == self.host.lineage);
        let exists = self.broker.topic(SCRATCH).is_ok();
        assert!(known.is_none_or(|(_, known)| known == exists), "the creation or deletion of a topic is undone");
        loop {
            pause(1200).await;
            let outcome = match fastrand::u8(..8) {
                0 | 1 => self.flush().await,
                2 | 3 => self.compact().await,
                4 | 5 => self.delete_records().await,
                6 => self.toggle_scratch().await,
                _ => self.change_local_retention().await,
            };
            self.heard("operated", outcome.as_ref().map(|()| 0));
        }
    }

    /// After it, the bucket alone must have all that there was before.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let note_flush = self.prepare_flush();
        self.broker.flush(self.broker.topics()).await.map(|_| note_flush())
    }

    /// Call the result once all that there is now has been flushed.
    pub fn prepare_flush(&self) -> impl FnOnce() + use<> {
        let (host, model) = (self.host.clone(), self.host.model());
        let offsets = model.histories.each_ref().map(|history| history.promised.start..history.end_offset());
        let commits = model.clients.groups.each_ref().map(|commits| commits.acknowledged);
        move || {
            let model = &mut *host.model();
            model.histories.iter_mut().zip(offsets).for_each(|(history, offsets)| history.flushed = offsets);
            model.clients.groups.iter_mut().zip(commits).for_each(|(group, serial)| group.flushed = serial);
        }
    }

    pub async fn compact(&self) -> Result<(), Refusal> {
        self.broker.compact_now(self.broker.topic(COMPACTED)?).await.map(drop)
    }

    async fn delete_records(&self) -> Result<(), Refusal> {
        let (partition, (topic, index)) = (self.partition(TRIMMED)?, PLACES[TRIMMED]);
        let end = partition.high_watermark();
        let offset = fastrand::i64(partition.log.start_offset().min(end)..=end + 4).min(end);
        {
            let deletable_below = &mut self.host.model().histories[TRIMMED].deletable_below;
            *deletable_below = offset.max(*deletable_below);
        }
        let start = self.broker.topic(topic)?.delete_records(index, offset).await?;
        assert!(start >= offset, "a deletion below {offset} leaves the start at {start}");
        self.host.model().check_start(TRIMMED, partition.log.start_offset());
        self.host.world.log.count("deletions of records", 1);
        Ok(())
    }

    async fn toggle_scratch(&self) -> Result<(), Refusal> {
        self.host.model().clients.scratch = None;
        if let Ok(topic) = self.broker.topic(SCRATCH) {
            self.broker.delete_topic(topic.id).await?;
            self.host.model().clients.scratch = Some((self.host.lineage, false));
            self.host.world.log.count("deleted topics", 1);
            return Ok(());
        }
        let topic = self.broker.create_topic(NewTopic { name: SCRATCH.into(), ..NewTopic::default() }).await?;
        self.host.model().clients.scratch = Some((self.host.lineage, true));
        for expected in 0..2 {
            let mut batch = BatchBuilder::new(Codec::None);
            batch.push(self.broker.now_ms(), None, Some(&[0; 600]), &[]);
            let produced = self.broker.produce(&topic, 0, batch.finish().into(), Acks::All, Claim::default()).await?;
            assert_eq!(produced.base_offset, expected, "a new topic has the records of its namesake");
        }
        Ok(())
    }

    async fn change_local_retention(&self) -> Result<(), Refusal> {
        let topic = ConfigTarget::Topic(PLACES[fastrand::usize(..PLACES.len())].0.into());
        let edit = ConfigEdit::set("local.retention.bytes", fastrand::choice(["0", "2000", "-2"]));
        self.broker.configure(topic, vec![edit], false, false).await
    }

    /// Every committed record that no client has deleted is exported, whatever compaction and retention have done.
    pub async fn check_exports(&self) {
        let is_exported = |topic: &Arc<Topic>| topic.config.export_enable;
        for topic in self.broker.topics().into_iter().filter(is_exported) {
            self.broker.export_now(&topic).await.expect("an export");
            let model = self.host.model();
            for (place, history) in model.histories.iter().enumerate().filter(|(at, _)| PLACES[*at].0 == topic.name) {
                let from = history.deletable_below;
                let records = history.within(from..i64::MAX).filter(|it| it.counts()).flat_map(|it| &it.records);
                for offset in records.map(|record| record.offset).filter(|&offset| offset >= from) {
                    assert!(model.bucket.is_exported(place, offset), "rule 6: {} at {offset} is skipped", history.name);
                }
            }
        }
    }
}
