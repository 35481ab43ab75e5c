//! A local log that is made from the bucket: it begins where the manifest ends, and is filled up to a restore point.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use backon::RetryableWithContext;
use futures::TryStreamExt;
use tierlog_hot::batch::{self, Marker};
use tierlog_hot::{Append, Copied, Log, LogConfig, LogState, format};

use super::restore::{History, retry_pauses};
use super::start::LogStart;
use super::{STATE_FILE, SavedState, TieredLog};
use crate::manifest::Entry;
use crate::point::{POINTS_PREFIX, PartitionPoint};
use crate::segment::LogEnd;
use crate::{Tier, TierError, blocking};

/// The topic's own settings apply from the first client's write on.
const CONFIG: LogConfig = LogConfig { segment_bytes: 128 << 20, segment_ms: i64::MAX, index_interval_bytes: 4096 };
/// Tails have little of each partition, so their runs are gathered.
const WRITE_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Rebuild {
    tier: Arc<Tier>,
    dir: PathBuf,
    history: History,
    /// What the point adds to the manifest.
    point: PartitionPoint,
    hot: Log,
    /// For each transaction that is open at the manifest's end, its first offset and how it was decided.
    crossing: Vec<(Option<i64>, Marker)>,
    gathered: Vec<u8>,
    /// Where those end.
    end_offset: i64,
    /// A damaged object that may hold what is to come next.
    suspect: Option<TierError>,
    failure: Option<TierError>,
}

impl Rebuild {
    /// Begins the log in an existing directory. Blocks.
    pub fn begin(
        tier: Arc<Tier>,
        dir: &Path,
        mut history: History,
        point: Option<&PartitionPoint>,
    ) -> Result<Self, TierError> {
        let (uploaded, mut point) = (history.manifest.end_offset, point.cloned().unwrap_or_default());
        let covered = uploaded.max(point.start_offset);
        point.staged.retain(|segment| segment.end_offset > covered);
        point.forget_below(covered);
        point.end_offset = point.end_offset.max(uploaded);
        let first = point.staged.first().map(|segment| segment.base_offset);
        let first = first.or(point.marks.first().map(|(_, offset)| *offset)).unwrap_or(point.end_offset);
        let (base_offset, crossing, state) = match history.end.take() {
            Some(end) if first <= uploaded => (uploaded, decisions(&end), end.state),
            // All that came before is purged.
            _ if first <= covered => (first, Vec::new(), LogState::default()),
            _ => return Err(history.gap(uploaded)),
        };
        let hot = Log::create_at(tier.disk.clone(), dir, base_offset, state)?;
        if tier.config.is_replicated {
            hot.keep_state()?;
        }
        let (gathered, suspect, failure) = Default::default();
        let end_offset = base_offset;
        Ok(Self { tier, dir: dir.into(), history, point, hot, crossing, gathered, end_offset, suspect, failure })
    }

    /// Downloads the staged segments.
    pub async fn add_staged(mut self) -> Result<Self, TierError> {
        for segment in std::mem::take(&mut self.point.staged) {
            let attempt = |this: Self| this.add_segment(&segment);
            let (this, outcome) = attempt.retry(retry_pauses()).context(self).when(TierError::is_retriable).await;
            self = outcome.map(|()| this)?;
        }
        Ok(self)
    }

    async fn add_segment(mut self, segment: &Entry) -> (Self, Result<(), TierError>) {
        let offsets = self.end_offset.clamp(segment.base_offset, segment.end_offset - 1)..segment.end_offset;
        let mut pieces = match self.tier.scan(&self.history.folder, segment, offsets).await {
            Ok(pieces) => pieces,
            Err(error) => return (self, Err(error)),
        };
        loop {
            let batches = match pieces.try_next().await {
                Ok(Some(batches)) => batches,
                ended => return (self, ended.map(drop)),
            };
            self = blocking(move || {
                self.add(&batches);
                self
            })
            .await;
        }
    }

    /// The number of the first point whose tails it needs.
    pub(crate) fn first_needed(&self) -> Option<u64> {
        self.point.first_needed().filter(|_| self.end_offset < self.point.end_offset)
    }

    /// Takes a run from a tail of point `number`. Earlier tails may have the records of a log that has been given up.
    /// Blocks.
    pub(crate) fn add_run(&mut self, number: u64, batches: &[u8]) {
        if self.first_needed().is_some_and(|first| number >= first) {
            self.add(batches);
        }
    }

    /// A tail of point `number` is damaged.
    pub(crate) fn suspect(&mut self, number: u64, error: &TierError) {
        if self.first_needed().is_some_and(|first| number >= first) {
            self.suspect.get_or_insert_with(|| error.clone());
        }
    }

    /// Takes those of the batches that come next.
    fn add(&mut self, batches: &[u8]) {
        for batch in batch::batches(batches).map_while(Result::ok) {
            let (base_offset, end_offset) = (batch.header.base_offset, batch.header.end_offset());
            if base_offset == self.end_offset && end_offset <= self.point.end_offset && self.failure.is_none() {
                self.gathered.extend_from_slice(batch.bytes());
                (self.end_offset, self.suspect) = (end_offset, None);
            }
        }
        if self.gathered.len() >= WRITE_BYTES {
            self.failure = self.write().err();
        }
    }

    fn write(&mut self) -> Result<(), TierError> {
        let gathered = std::mem::take(&mut self.gathered);
        let unsound = |error| TierError::damaged(self.history.folder.as_str(), format!("in a tail, {error}"));
        let copied = Copied::verify(&gathered, i32::MAX).map_err(unsound)?;
        Ok(self.hot.append_copied(&copied, &CONFIG, self.tier.clock.steady_ms())?)
    }

    /// Fails unless it has reached the point.
    pub fn whole(self) -> Result<Self, TierError> {
        match self.failure {
            Some(failure) => Err(failure),
            None if self.end_offset >= self.point.end_offset => Ok(self),
            None => Err(self.suspect.unwrap_or_else(|| self.history.gap(self.end_offset))),
        }
    }

    /// Transactions that have been open since before the manifest's end get the markers that it recorded for them. The
    /// others are for their coordinators to end. Blocks.
    pub fn finish(mut self) -> Result<Arc<TieredLog>, TierError> {
        self = self.whole()?;
        self.write()?;
        let Self { tier, dir, history, point, mut hot, crossing, .. } = self;
        let History { folder, epoch, journal, mut manifest, .. } = history;
        hot.forget_epochs_before(manifest.start_offset.max(point.start_offset));
        hot.lead(epoch.leader);
        let (now_ms, latest_ms) = (tier.clock.now_ms(), tier.clock.latest_ms());
        for (first_offset, marker) in crossing {
            if hot.producers().get(marker.producer_id).is_some_and(|it| it.transaction_start == first_offset) {
                hot.append(&marker.batch(now_ms), &CONFIG, tier.clock.steady_ms()).map_err(|error| match error {
                    tierlog_hot::AppendError::Storage(error) => error.into(),
                    other => {
                        TierError::damaged(folder.as_str(), format!("an open transaction cannot be ended: {other}"))
                    }
                })?;
            }
        }
        // The commit that retired an object may have landed long after the time that it states.
        Arc::make_mut(&mut manifest)
            .retired
            .iter_mut()
            .for_each(|retired| retired.at_ms = retired.at_ms.max(latest_ms));
        // The earlier writer may have left orphans.
        let mut saved = SavedState::from_manifest(manifest, true);
        let start = LogStart::new(&saved.bounds());
        start.merge(point.start_offset, &point.deletions);
        let bounds = start.bounds();
        (saved.retained_offset, saved.deletions) = (bounds.retained_offset, bounds.deletions);
        let log =
            TieredLog::assemble(tier.clone(), &dir, folder, Some(epoch), hot, saved.clone()).writing_with(journal);
        // In this order, a power cut cannot leave the end below the start.
        log.flush(true, || ())?;
        format::store(&*tier.disk, &dir.join(STATE_FILE), &saved)?;
        Ok(Arc::new(log))
    }
}

fn decisions(end: &LogEnd) -> Vec<(Option<i64>, Marker)> {
    end.state.producers.open_transactions().map(|open| open.transaction_start).zip(end.crossing()).collect()
}

impl History {
    fn gap(&self, offset: i64) -> TierError {
        let reason = format!("no object has the records of {} from offset {offset} on", self.folder.as_str());
        TierError::damaged(format!("{POINTS_PREFIX}/"), reason)
    }
}
