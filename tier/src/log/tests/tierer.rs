use std::path::Path;
use std::sync::Arc;
use tierlog_hot::Append;

use tierlog_hot::batch::{self, Codec};
use tierlog_hot::testing::{OwnedRecord, accept, builder_of};
use tokio::time::Instant;

use super::let_loads_settle;
use crate::folder::LOG;
use crate::journal::Epoch;
use crate::testing::{Fault, FaultyStore, Operation, Rig};
use crate::{Tier, TierConfig, TierError, TieredLog};

#[tokio::test(start_paused = true)]
async fn an_upload_without_an_answer_times_out_shows_as_backlog_and_is_retried() {
    let mut rig = Rig::new(0);
    let records = rig.fill(3);
    rig.store.fail_once(Operation::Put, ".log", Fault::Hang);
    let started = Instant::now();
    let error = rig.upload().await.unwrap_err();
    assert!(error.to_string().contains("no answer"), "{error}");
    assert_eq!(started.elapsed().as_secs(), FaultyStore::TIMEOUT.as_secs());
    rig.evict();
    assert_eq!(rig.log.upload_backlog_bytes(), rig.log.status().local_bytes);
    assert_eq!(rig.log.status().local_start_offset, 0);

    rig.upload().await.unwrap();
    rig.evict();
    assert_eq!((rig.log.upload_backlog_bytes(), rig.log.status().local_bytes), (0, 0));
    assert_eq!(rig.replay().await.unwrap(), records);
}

#[tokio::test(start_paused = true)]
async fn a_kill_at_any_request_loses_nothing_and_leaves_nothing() {
    for requests in 1.. {
        let mut rig = Rig::new(0);
        let records = rig.fill(12);
        rig.store.die_after(requests);
        let outcome = rig.upload().await;
        rig.evict();
        rig.cut_power();
        rig.upload().await.unwrap();
        rig.evict();
        rig.collect_all().await.unwrap();
        rig.assert_bucket_is_tidy().await;
        assert_eq!(rig.replay().await.unwrap(), records);
        if outcome.is_ok() {
            return assert!(requests > 20);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_lands_after_the_first_sweep_is_found_by_the_second() {
    let mut rig = Rig::new(0);
    rig.fill(1);
    rig.store.fail_once(Operation::Put, ".log", Fault::Late);
    rig.upload().await.unwrap_err();
    rig.kill();
    rig.log.collect(true).await.unwrap();
    rig.store.land_late();
    assert!(rig.store.keys().iter().any(|key| key.ends_with(".log")));
    // Until the manifest has passed it, a restore point may list it.
    rig.upload().await.unwrap();
    rig.collect_all().await.unwrap();
    rig.assert_bucket_is_tidy().await;
}

#[tokio::test(start_paused = true)]
async fn a_delayed_delete_misses_the_next_upload_of_the_same_records() {
    let mut rig = Rig::new(0);
    let records = rig.fill(1);
    rig.store.fail_once(Operation::Put, ".index", Fault::LoseReply);
    rig.upload().await.unwrap_err();
    rig.store.fail_once(Operation::Delete, ".log", Fault::Late);
    rig.log.collect(true).await.unwrap_err();
    rig.offload().await;
    rig.store.land_late();
    assert_eq!(rig.replay().await.unwrap(), records);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_evicted_while_its_commit_is_in_doubt() {
    let mut rig = Rig::new(0);
    rig.fill(1);
    rig.log.claim().await.unwrap();
    rig.store.fail_once(Operation::List, "manifest", Fault::Fail);
    rig.upload().await.unwrap_err();
    rig.evict();
    assert_eq!(rig.log.status().local_start_offset, 0);

    assert!(rig.log.needs_collection(true));
    rig.log.collect(true).await.unwrap();
    rig.evict();
    assert_eq!(rig.log.status().local_bytes, 0);
    rig.assert_bucket_is_tidy().await;
}

#[tokio::test(start_paused = true)]
async fn only_sealed_segments_below_the_stable_offset_are_uploaded() {
    let mut rig = Rig::new(0);
    rig.fill(1);
    let sealed_end = rig.end_offset();
    rig.append_random();
    rig.log.hot().roll().unwrap();
    assert_eq!(rig.log.upload_next(sealed_end - 1).await.unwrap(), None);
    assert_eq!(rig.store.take_requests(), []);
    rig.upload().await.unwrap();
    assert_eq!(rig.log.manifest().end_offset, sealed_end);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_is_closed_during_an_upload_commits_nothing() {
    let mut rig = Rig::new(0);
    rig.fill(1);
    rig.store.fail_once(Operation::Put, ".log", Fault::Pause);
    let (outcome, ()) = tokio::join!(rig.upload(), async {
        tokio::time::sleep(FaultyStore::TIMEOUT / 2).await;
        rig.log.close();
        rig.store.resume();
    });
    assert!(matches!(outcome, Err(TierError::Closed)), "{outcome:?}");
    rig.kill();
    assert_eq!(rig.log.claim().await.unwrap().end_offset, 0);
}

#[tokio::test(start_paused = true)]
async fn records_that_are_deleted_during_their_upload_stay_deleted() {
    let mut rig = Rig::new(0);
    let records = rig.fill(3);
    let start = rig.end_offset() - 1;
    rig.store.fail_once(Operation::Put, ".log", Fault::Pause);
    let (outcome, ()) = tokio::join!(rig.upload(), async {
        tokio::time::sleep(FaultyStore::TIMEOUT / 2).await;
        rig.log.purge_below(start).unwrap();
        rig.evict();
        rig.store.resume();
    });
    outcome.unwrap();
    rig.offload().await;
    assert_eq!(rig.replay().await.unwrap(), records[start as usize..]);
    assert_eq!(rig.log.manifest().segments(), 1);
}

/// The start races with the uploader here, so the threads and the clock are real.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn deleting_records_under_the_uploader_is_not_mistaken_for_damage() {
    let mut rig = Rig::new(0);
    rig.fill(150);
    let (log, end) = (rig.log.clone(), rig.end_offset());
    let uploader = tokio::spawn(async move {
        while log.upload_next(i64::MAX).await?.is_some() {}
        Ok::<_, TierError>(())
    });
    while !uploader.is_finished() {
        rig.log.purge_below(end.min(rig.log.start_offset() + 3)).unwrap();
        rig.evict();
    }
    uploader.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_was_taken_over_evicts_and_deletes_nothing_of_its_successor() {
    let mut rig = Rig::new(0);
    let mut records = rig.fill(2);
    rig.upload().await.unwrap();
    records.extend(rig.fill(2));

    let disk = Arc::new(rig.disk.after_power_cut(&mut rig.rng));
    let tier = Tier::new(rig.store.another().bucket(), disk, rig.clock.clone(), Rig::TINY);
    let (folder, epoch) = (rig.log.folder().clone(), Epoch { leader: 1, ..rig.epoch });
    let successor = TieredLog::open(tier.clone(), Path::new(Rig::DIR), folder, epoch, &rig.log_config).unwrap();
    while successor.upload_next(i64::MAX).await.unwrap().is_some() {}
    rig.clock.advance(3_600_000);
    successor.collect(true).await.unwrap();

    let status = rig.log.status();
    assert!(matches!(rig.upload().await, Err(TierError::Fenced(_))));
    assert!(matches!(rig.log.collect(true).await, Err(TierError::Fenced(_))));
    rig.evict();
    assert_eq!(rig.log.status().local_start_offset, status.tiered_end_offset);

    (rig.log, rig.tier) = (successor, tier);
    rig.evict();
    assert_eq!(rig.replay().await.unwrap(), records);
}

#[tokio::test(start_paused = true)]
async fn an_older_copy_of_the_disk_and_an_emptied_bucket_are_refused() {
    let (mut rig, _) = Rig::offloaded(2).await;
    let older = Arc::new(rig.disk.after_power_cut(&mut rig.rng));
    rig.fill(1);
    rig.offload().await;
    let (newer, keys) = (std::mem::replace(&mut rig.disk, older), rig.store.keys());
    rig.kill();
    assert!(rig.log.claim().await.unwrap_err().to_string().contains("older copy"));
    assert_eq!(rig.store.keys(), keys);

    keys.iter().for_each(|key| rig.store.remove_object(key));
    rig.disk = newer;
    rig.kill();
    assert!(rig.log.claim().await.unwrap_err().to_string().contains("put its objects back"));
    assert!(rig.store.keys().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_older_copy_is_refused_even_after_it_has_outgrown_the_bucket() {
    let (mut rig, _) = Rig::offloaded(2).await;
    let older = Arc::new(rig.disk.after_power_cut(&mut rig.rng));
    rig.fill(1);
    rig.offload().await;
    (rig.disk, rig.epoch.leader) = (older, 1);
    rig.kill();
    rig.fill(5);
    rig.kill();
    assert!(rig.upload().await.unwrap_err().to_string().contains("older copy"));
    assert!(rig.log.check_usable().is_err());
}

#[tokio::test(start_paused = true)]
async fn the_disk_is_enough_while_the_bucket_is_away() {
    let (mut rig, mut records) = Rig::offloaded(3).await;
    rig.kill();
    rig.store.script(|_| Some(Fault::Fail));
    let hot_start = rig.end_offset();
    records.extend(rig.fill(3));
    assert!(!rig.log.read_bytes(rig.request(hot_start, 100)).await.unwrap().unwrap().is_empty());
    assert_eq!(rig.store.take_requests(), []);
    assert!(matches!(rig.replay().await, Err(TierError::Unavailable(_))));
    assert!(matches!(rig.upload().await, Err(TierError::Unavailable(_))));

    rig.store.heal();
    let_loads_settle().await;
    rig.upload().await.unwrap();
    rig.evict();
    assert_eq!(rig.replay().await.unwrap(), records);
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_is_freed_by_uploads_and_survives_a_power_cut() {
    for seed in 0..10 {
        let mut rig = Rig::new(seed);
        let records = rig.fill(6);
        rig.disk.set_full(true);
        rig.upload().await.unwrap();
        rig.evict();
        assert_eq!(rig.log.status().local_bytes, 0);
        rig.cut_power();
        assert!(matches!(rig.replay().await, Err(TierError::Unavailable(_))));
        assert!(rig.log.needs_collection(true));
        rig.log.collect(true).await.unwrap();
        assert_eq!(rig.replay().await.unwrap(), records);
    }
}

#[tokio::test(start_paused = true)]
async fn the_manifest_is_copied_to_a_disk_that_has_room_again() {
    let mut rig = Rig::new(0);
    let records = rig.fill(2);
    rig.log.claim().await.unwrap();
    rig.disk.set_full(true);
    rig.upload().await.unwrap();
    rig.evict();
    rig.disk.set_full(false);
    rig.log.collect(true).await.unwrap();
    rig.kill();
    assert_eq!(rig.replay().await.unwrap(), records);
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_recognised_after_its_original_left_the_disk() {
    let mut rig = Rig::new(0);
    let mut builder = builder_of(&[OwnedRecord::random(&mut rig.rng, 0, 0)], Codec::None);
    builder.set_producer(7, 0, 0);
    let batch = accept(builder);
    rig.append_batch(&batch);
    rig.fill(2);
    rig.offload().await;
    rig.cut_power();
    assert_eq!(rig.append_batch(&batch), 0..1);
    let end = rig.tier.log_end(rig.log.folder(), &rig.log.manifest()).await.unwrap().unwrap();
    assert_ne!(end.state.producers, Default::default());
}

#[tokio::test(start_paused = true)]
async fn a_segment_of_several_parts_appears_whole_or_not_at_all() {
    let mut rig = Rig::with(0, TierConfig::default(), 64 << 20);
    let record = |offset| OwnedRecord {
        offset,
        timestamp: 0,
        key: None,
        value: Some(Vec::from_iter((0..900_000).map(|_| fastrand::u8(..)))),
    };
    let records: Vec<_> = (0..20).map(record).collect();
    records.chunks(1).for_each(|batch| _ = rig.append(batch, Codec::None));
    rig.store.script(|request| (1 << 20..8 << 20).contains(&request.bytes).then_some(Fault::Fail));
    rig.flush().await.unwrap_err();
    let_loads_settle().await;
    assert_eq!(rig.store.count(Operation::Delete), 1, "the upload is aborted");
    assert!(!rig.store.keys().iter().any(|key| key.ends_with(".log")));
    rig.store.heal();
    rig.offload().await;
    assert!(rig.replay().await.unwrap() == records);
}

#[tokio::test(start_paused = true)]
async fn local_copies_of_a_rewritten_range_are_evicted() {
    let mut rig = Rig::new(0);
    let records = rig.fill(3);
    rig.upload().await.unwrap();
    let old = rig.tiered().await.remove(0);
    let bytes = zstd::decode_all(&rig.store.object(&rig.key(&old, LOG)).unwrap()[..]).unwrap();
    let last = batch::batches(&bytes).flatten().last().unwrap();
    let mut writer = rig.log.segment_writer(0);
    writer.write(last.bytes().to_vec().into()).await.unwrap();
    let new = writer.finish((0, 0), Default::default(), Vec::new()).await.unwrap();
    let rewritten_offset = old.end_offset;
    assert!(rig.log.swap(&[old], new, |cleaning| cleaning.rewritten_offset = rewritten_offset).await.unwrap());

    let kept = &records[last.header.base_offset as usize..];
    rig.cut_power();
    assert_eq!(rig.replay().await.unwrap(), kept);
    assert_eq!(rig.log.find_timestamp(0).await.unwrap().unwrap().offset, kept[0].offset);
    assert_eq!(rig.log.eviction_offset(Default::default()), Some(rewritten_offset));
}

#[tokio::test(start_paused = true)]
async fn a_replacement_for_expired_segments_is_dropped_and_deleted() {
    let (rig, records) = Rig::offloaded(4).await;
    let old = rig.tiered().await;
    rig.log.purge_below(old[0].end_offset).unwrap();
    rig.log.collect(true).await.unwrap();
    assert!(!rig.merge(&old[..2]).await.unwrap());
    rig.collect_all().await.unwrap();
    rig.assert_bucket_is_tidy().await;
    assert_eq!(rig.replay().await.unwrap(), records[old[0].end_offset as usize..]);
}
