//! Carrying on from the bucket, and following it.

use std::path::Path;
use std::sync::Arc;

use tierlog_hot::disk::Disk;
use tierlog_hot::testing::MemoryDisk;

use crate::journal::Epoch;
use crate::testing::{Operation, Rig, threads};
use crate::{Mismatch, Rebuild, Tier, TierConfig, TierError, TieredLog};

impl Rig {
    /// Another process with an empty disk, whose log is yet to be replaced.
    fn elsewhere(&self) -> Self {
        let (disk, store) = (Arc::new(MemoryDisk::default()), self.store.another());
        disk.create_dir_all(Path::new(Self::DIR)).unwrap();
        let tier = Tier::new(store.bucket(), disk.clone(), self.clock.clone(), self.tier.config);
        let epoch = Epoch { generation: self.epoch.generation + 1, leader: self.epoch.leader + 1, start: 1 };
        let (clock, log, rng) = (self.clock.clone(), self.log.clone(), self.rng.clone());
        Self { disk, clock, store, tier, log, log_config: self.log_config, epoch, rng }
    }

    async fn restored(&self) -> Result<Self, TierError> {
        let rig = self.elsewhere();
        let history = rig.tier.take_history(self.log.folder().clone(), rig.epoch).await?;
        Ok(Self { log: Rebuild::begin(rig.tier.clone(), Path::new(Self::DIR), history, None)?.finish()?, ..rig })
    }

    fn follower(&self) -> Self {
        let rig = self.elsewhere();
        rig.tier.bucket.forbid_writes();
        Self { log: TieredLog::bucket_reader(rig.tier.clone(), self.log.folder().clone()).unwrap(), ..rig }
    }
}

#[tokio::test(start_paused = true)]
async fn any_chain_of_restores_keeps_what_was_uploaded_and_a_follower_sees_the_same() {
    for seed in 0..20 {
        let (mut rig, mut uploaded) = (Rig::new(seed), Vec::new());
        let follower = rig.follower();
        for _ in 0..4 {
            let count = rig.rng.usize(0..8);
            uploaded.extend(rig.fill(count));
            if rig.rng.bool() {
                let start = rig.rng.i64(rig.log.start_offset()..=rig.end_offset());
                rig.log.purge_below(start).unwrap();
                uploaded.retain(|record| record.offset >= start);
            }
            rig.upload().await.unwrap();
            rig.log.commit_start().await.unwrap();
            let end_offset = rig.end_offset();
            rig.fill(1);

            let mut next = rig.restored().await.unwrap();
            assert!(rig.upload().await.is_err(), "seed {seed}");
            next.cut_power();
            next.collect_all().await.unwrap();
            assert_eq!((next.end_offset(), next.replay().await.unwrap()), (end_offset, uploaded.clone()));
            assert_eq!(follower.log.catch_up(0).await.unwrap(), next.epoch.leader);
            assert_eq!((follower.end_offset(), follower.replay().await.unwrap()), (end_offset, uploaded.clone()));
            rig = next;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn segments_without_a_manifest_are_damage_and_stay() {
    let (rig, _) = Rig::offloaded(2).await;
    rig.store.keys().iter().filter(|key| key.contains("/manifest/")).for_each(|key| rig.store.remove_object(key));
    let keys = rig.store.keys();
    assert!(matches!(rig.restored().await, Err(TierError::Missing(key)) if key.ends_with("/manifest/")));
    assert_eq!(rig.store.keys(), keys);
}

#[tokio::test(start_paused = true)]
async fn a_follower_lists_only_after_a_change_or_a_pause() {
    let (mut rig, _) = Rig::offloaded(1).await;
    let follower = rig.follower();
    follower.log.catch_up(0).await.unwrap();
    follower.store.take_requests();
    follower.log.catch_up(0).await.unwrap();
    assert_eq!(follower.store.count(Operation::List), 0);

    // The entry after the one that it saw is collected meanwhile.
    rig.fill(3);
    rig.upload().await.unwrap();
    rig.collect_all().await.unwrap();
    follower.log.catch_up(0).await.unwrap();
    assert_eq!(follower.end_offset(), rig.end_offset());
}

#[tokio::test(start_paused = true)]
async fn a_read_only_bucket_sends_no_write() {
    let (rig, _) = Rig::offloaded(1).await;
    let (follower, keys) = (rig.follower(), rig.store.keys());
    let bucket = &follower.tier.bucket;
    follower.store.take_requests();
    let mut outcomes = vec![bucket.create("key", "".into()).await, bucket.delete(&keys).await, bucket.prepare().await];
    for bytes in [1, 40 << 20] {
        let mut writer = bucket.writer("key");
        outcomes.push(async { writer.write(&vec![0; bytes]).await.and(writer.finish().await) }.await);
    }
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(TierError::Refused(_)))), "{outcomes:?}");
    assert!(follower.store.take_requests().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_older_only_if_it_never_had_what_was_uploaded() {
    let mut rig = Rig::new(0);
    rig.append_random();
    rig.sync();
    let copy = Arc::new(rig.disk.after_power_cut(&mut rig.rng));
    let copy = Tier::new(rig.store.bucket(), copy, rig.clock.clone(), rig.tier.config);
    let folder = rig.log.folder().clone();
    assert_eq!(copy.compare(Rig::DIR.into(), &folder).await.unwrap(), None);

    rig.fill(1);
    rig.upload().await.unwrap();
    let end_offset = rig.end_offset();
    assert_eq!(copy.compare(Rig::DIR.into(), &folder).await.unwrap(), Some(Mismatch::DiskIsOlder(end_offset)));
    assert_eq!(rig.tier.compare(Rig::DIR.into(), &folder).await.unwrap(), None);
    rig.store.keys().iter().for_each(|key| rig.store.remove_object(key));
    assert_eq!(rig.tier.compare(Rig::DIR.into(), &folder).await.unwrap(), Some(Mismatch::BucketIsOlder(end_offset)));
}

#[tokio::test(start_paused = true)]
async fn a_base_for_a_new_replica_outlasts_the_eviction_of_what_it_was_reading() {
    threads::turn_on();
    let mut rig = Rig::with(0, TierConfig { is_replicated: true, ..Rig::TINY }, 2000);
    rig.fill(3);
    rig.upload().await.unwrap();
    let mut base = std::pin::pin!(rig.log.base());
    assert!(futures::FutureExt::now_or_never(&mut base).is_none());
    rig.evict();
    assert_eq!(base.await.unwrap().offset, rig.end_offset());
}

#[tokio::test(start_paused = true)]
async fn a_new_replica_opens_although_the_manifest_ends_inside_a_batch() {
    let mut rig = Rig::with(0, TierConfig { is_replicated: true, ..Rig::TINY }, 2000);
    while rig.append_random().len() < 2 {}
    let inside = rig.end_offset() - 1;
    rig.sync();
    rig.log.purge_below(inside).unwrap();
    rig.log.commit_start().await.unwrap();
    assert_eq!(rig.log.manifest().end_offset, inside);

    let (base, other, dir) = (rig.log.base().await.unwrap(), rig.elsewhere(), Path::new(Rig::DIR));
    let offset = base.offset;
    base.create(&other.tier, dir).unwrap();
    let replica = TieredLog::open(other.tier.clone(), dir, rig.log.folder().clone(), None, &rig.log_config).unwrap();
    assert!(offset < inside && replica.upload_offset() == offset);
}
