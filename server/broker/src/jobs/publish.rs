//! Keeps `meta/` in the bucket up to date. Claiming that journal is what makes the bucket this process's.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tierlog_cluster::{Command, Metadata};
use tierlog_tier::TierError;

use crate::Broker;

/// How long a later start waits for the bucket before it goes on without.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// Changes that follow each other closely share an entry.
const PAUSE: Duration = Duration::from_millis(50);

impl Broker {
    /// A bucket that is new to this service must work. Any other may be away, but must not be somebody else's.
    pub(crate) async fn meet_bucket(self: &Arc<Self>) -> Result<(), TierError> {
        let bucket = &self.tier.bucket;
        if self.metadata().bucket_url.as_deref() != Some(bucket.url()) {
            bucket.prepare().await?;
            return self.publish().await;
        }
        match tokio::time::timeout(START_PATIENCE, self.publish()).await {
            Ok(Err(error @ TierError::Unavailable(_))) => tracing::warn!(%error, "starting without the bucket"),
            Ok(outcome) => return outcome,
            Err(_) => {
                let error = format!("cannot reach the bucket {}: no answer within {START_PATIENCE:?}", bucket.url());
                tracing::warn!(%error, "starting without the bucket");
            }
        }
        Ok(())
    }

    pub(super) fn tend_metadata(self: &Arc<Self>) {
        let collection_due_ms = self.jobs.metadata_journal.try_lock().ok().and_then(|j| j.collection_due_ms());
        let is_due = !self.jobs.has_published(self.metadata().version)
            || collection_due_ms.is_some_and(|due_ms| due_ms <= self.now_ms());
        let Some(run) = is_due.then(|| self.jobs.publication.begin()).flatten() else { return };
        let broker = self.clone();
        self.run_job(run, "write the metadata to the bucket", PAUSE, async move {
            let outcome = broker.publish().await;
            if let Err(error @ TierError::Refused(_)) = &outcome {
                broker.fatal.send_replace(Some(error.to_string()));
            }
            outcome?;
            broker.jobs.metadata_journal.lock().await.collect().await
        });
    }

    /// Makes sure that the bucket holds the metadata as it is now.
    pub(crate) async fn publish(self: &Arc<Self>) -> Result<(), TierError> {
        let mut journal = self.jobs.metadata_journal.lock().await;
        let current = self.metadata();
        let mut published = journal.claim(|found| self.check_owner(found, &current).map(|()| current.clone())).await?;
        if !self.jobs.has_published(1) {
            self.tier.bucket.clear_staging().await;
            let bucket_url = self.tier.bucket.url().to_owned();
            let noted = self.change(|change| change.commit(Command::Published { bucket_url })).await;
            // A full disk must not keep uploads from freeing it. The next start notes it instead.
            if let Err(error) = noted {
                tracing::warn!(%error, "cannot note on disk that the metadata is in the bucket");
            }
        }
        let current = self.metadata();
        if published.version < current.version {
            published = journal.commit(Metadata::clone(&current)).await?;
        }
        self.jobs.published_version.store(published.version, SeqCst);
        self.jobs.wake_up.notify_one();
        Ok(())
    }

    fn check_owner(&self, found: Option<&Arc<Metadata>>, ours: &Metadata) -> Result<(), TierError> {
        let (url, dir) = (self.tier.bucket.url(), self.data_dirs[0].path.display());
        Err(TierError::Refused(match (found, &ours.bucket_url) {
            (None, None) => return Ok(()),
            (Some(found), _) if ours.descends_from(found) => return Ok(()),
            (None, Some(known)) if known == url => {
                format!(
                    "the bucket {url} is empty, but {dir} has stored its history there; check the endpoint, or put the objects back"
                )
            }
            (None, Some(known)) => {
                format!(
                    "the bucket {url} is empty, but {dir} keeps its history in {known}; use that bucket, or another --data-dir"
                )
            }
            (Some(found), _) if found.cluster_id != ours.cluster_id => format!(
                "the bucket {url} belongs to another tierlog service (cluster {}); use its --data-dir, or another bucket or prefix",
                found.cluster_id.escape_debug()
            ),
            (Some(_), _) => {
                format!("the bucket {url} and {dir} have gone separate ways: one is an older copy; use the current one")
            }
        }))
    }
}
