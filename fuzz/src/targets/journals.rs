//! Journals and their documents: manifests, pages, retired lists, the metadata and its log, and exports' progress.

use std::path::Path;
use std::sync::Arc;

use tierlog_cluster::{Command, CommandLog, Metadata};
use tierlog_compactor::export::Progress;
use tierlog_hot::format::{self, Document};
use tierlog_hot::testing::ManualClock;
use tierlog_tier::journal::{Epoch, Journal};
use tierlog_tier::testing::{FaultyStore, Rig};

use super::bundle::{Files, pack, unpack};
use super::partition::{IN_BUCKET, block_on, disk_with, exercise, files_of, rig_with};

const METADATA_LOG: &str = "metadata.log";
const PROGRESS: &[u8] = include_bytes!("../../../compactor/src/export/tests/progress-v1.txt");

pub fn run(input: &[u8]) {
    let files = unpack(input);
    block_on(async {
        let published = take_over::<Metadata>(&files, "meta").await;
        if let Some(progress) = take_over::<Progress>(&files, "progress").await {
            progress.exported_offset(0);
        }
        if let Ok(Some(mut log)) = CommandLog::open(disk_with(&files), Path::new(Rig::DIR)) {
            log.commit(Command::Start { id: Default::default() }).expect("a disk with room");
            log.state().descends_from(&published.unwrap_or_default());
        }
        if files.keys().any(|name| name.starts_with(IN_BUCKET)) {
            exercise(&files).await;
        }
    });
}

fn journal<S: Document>(store: &FaultyStore, prefix: &str, start: u64) -> Journal<S> {
    Journal::new(store.bucket(), Arc::new(ManualClock::at(0)), prefix.into(), Epoch { start, ..Epoch::default() })
}

/// Claims the journal under `prefix`, as a later process does.
async fn take_over<S: Document + Default>(files: &Files, prefix: &str) -> Option<Arc<S>> {
    files.keys().find(|name| name.starts_with(prefix))?;
    let store = FaultyStore::default();
    files.iter().for_each(|(name, bytes)| store.set_object(name, bytes.clone()));
    journal(&store, prefix, 9).claim(|found| Ok(found.cloned().unwrap_or_default())).await.ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    block_on(async {
        let progress = Files::from([(format!("progress/{:020}", 15), PROGRESS.to_vec())]);
        [manifest(1, 0).await, manifest(5, 0).await, manifest(9, 16).await, metadata().await, progress]
    })
    .iter()
    .map(pack)
    .collect()
}

/// Without segments and indexes, which are another target's.
async fn manifest(segments: i64, start_offset: i64) -> Files {
    let rig = rig_with(segments);
    rig.upload().await.expect("an upload");
    rig.evict();
    rig.log.advance_start(start_offset).expect("a deletion");
    rig.log.collect(false).await.expect("a commit");
    let mut files = files_of(&rig);
    files.retain(|name, _| !name.starts_with(IN_BUCKET) || name.ends_with(".page") || name.contains("manifest"));
    files
}

async fn metadata() -> Files {
    let (name, config) = (|| "events".to_owned(), || [("retention.ms".into(), "5".into())].into());
    let commands = [
        Command::Start { id: Default::default() },
        Command::CreateTopic { name: name(), id: Default::default(), partitions: 2, config: config() },
        Command::GrowTopic { name: name(), partitions: 3 },
        Command::ConfigureTopic { name: name(), config: config() },
        Command::ConfigureBroker { node: Some(1), config: config() },
        Command::ReserveProducerIds { count: 1000 },
        Command::Published { bucket_url: "s3://b".into() },
        Command::DeleteTopic { name: name(), at_ms: 5 },
        Command::ForgetTopic { id: Default::default() },
    ];
    let mut state = Metadata::new("cluster".into());
    let log = [format::encode(&state)].into_iter().chain(commands.iter().map(format::encode)).flatten().collect();
    commands.into_iter().take(6).for_each(|command| state.apply(command));

    let (store, state) = (FaultyStore::default(), Arc::new(state));
    journal(&store, "meta", 1).claim(|_| Ok(state.clone())).await.expect("a claim");
    let objects = store.keys().into_iter().map(|key| (key.clone(), store.object(&key).expect("an object").into()));
    objects.chain([(METADATA_LOG.into(), log)]).collect()
}
