//! Keeps `meta/` in the bucket up to date. Claiming that journal is what makes the bucket this process's.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tierlog_cluster::{Command, Metadata};
use tierlog_tier::TierError;

use crate::Broker;
use crate::ownership::{Contact, check_owner, older_bucket, patiently};

/// Changes that follow each other closely share an entry.
const PAUSE: Duration = Duration::from_millis(50);
/// A poll that hangs is given up after this long, so that it does not hide a take-over for a whole time-out.
const POLL_PATIENCE: Duration = Duration::from_secs(5);

impl Broker {
    /// Claims the bucket, as far as the start depends on that.
    pub(crate) async fn meet_bucket(self: &Arc<Self>, contact: Contact) -> Result<(), TierError> {
        match contact {
            Contact::Required => self.publish().await,
            Contact::Welcome => patiently(&self.tier, self.publish()).await.map(drop),
            Contact::None => Ok(()),
        }
    }

    /// Lets even an idle owner notice that the bucket is no longer its own.
    pub(crate) async fn watch_bucket(self: Arc<Self>) {
        let interval = Duration::from_millis(self.settings.broker().bucket_poll_interval_ms);
        loop {
            tokio::time::sleep(interval).await;
            // A bucket that is away is for the jobs to report that need it.
            tokio::time::timeout(POLL_PATIENCE, self.publish()).await.ok();
        }
    }

    pub(super) fn tend_metadata(self: &Arc<Self>) {
        if self.is_replica() {
            return;
        }
        let collection_due_ms = self.jobs.metadata_journal.try_lock().ok().and_then(|j| j.collection_due_ms());
        let is_due = !self.jobs.has_published(self.metadata().version)
            || collection_due_ms.is_some_and(|due_ms| due_ms <= self.now_ms());
        let Some(run) = is_due.then(|| self.jobs.publication.begin()).flatten() else { return };
        let broker = self.clone();
        self.run_job(run, "write the metadata to the bucket", PAUSE, async move {
            broker.publish().await?;
            broker.jobs.metadata_journal.lock().await.collect().await
        });
    }

    /// Makes sure that the bucket is still this process's, and holds the metadata as it is now.
    pub(crate) async fn publish(self: &Arc<Self>) -> Result<(), TierError> {
        if let Some(reason) = self.ownership.loss() {
            return Err(TierError::Refused(reason.into()));
        }
        self.commit_metadata().await.inspect_err(|error| {
            use TierError::{Fenced, NoBucket, Refused, UnknownVersion};
            if matches!(error, Refused(_) | Fenced(_) | NoBucket(_) | UnknownVersion { .. }) {
                self.abdicate(error);
            }
        })
    }

    async fn commit_metadata(self: &Arc<Self>) -> Result<(), TierError> {
        let mut journal = self.jobs.metadata_journal.lock().await;
        let current = self.metadata();
        // The journal itself would carry on in a bucket that has been emptied or swapped.
        let is_damaged = match self.jobs.has_published(1) {
            true => match self.confirm_ownership(&current).await {
                // A commit mends that, and is safe whoever wrote the entry.
                Err(error @ TierError::Damaged { .. }) => {
                    tracing::warn!(%error, "writing the metadata again");
                    true
                }
                outcome => outcome.map(|()| false)?,
            },
            false => false,
        };
        let adopt = |found: Option<&Arc<Metadata>>| {
            check_owner(&self.tier, &self.data_dirs, found.map(|found| &**found), &current).map(|()| current.clone())
        };
        let mut published = journal.claim(adopt).await?;
        if !self.jobs.has_published(1) {
            self.tier.bucket.clear_staging().await;
            let bucket_url = self.tier.bucket.url().to_owned();
            let noted = self.change(|change| change.commit(Command::Published { bucket_url })).await;
            // A full disk must not keep uploads from freeing it. The next start notes it instead.
            if let Err(error) = noted {
                // Unless the disk knows its bucket, the next start could not do without it.
                if current.bucket_url.as_deref() != Some(self.tier.bucket.url()) {
                    return Err(TierError::Unavailable(error.message));
                }
                tracing::warn!(%error, "cannot note on disk that the metadata is in the bucket");
            }
        }
        let current = self.metadata();
        if is_damaged || published.version < current.version {
            published = journal.commit(Metadata::clone(&current)).await?;
        }
        if self.jobs.published_version.swap(published.version, SeqCst) != published.version {
            self.jobs.wake_up.notify_one();
        }
        Ok(())
    }

    async fn confirm_ownership(&self, ours: &Metadata) -> Result<(), TierError> {
        let found = self.ownership.watch.lock().await.look().await?.map(|entry| entry.state);
        check_owner(&self.tier, &self.data_dirs, found.as_deref(), ours)?;
        match found.is_none_or(|found| self.jobs.has_published(found.version.saturating_add(1))) {
            true => Err(TierError::Refused(older_bucket(&self.tier, &self.data_dirs))),
            false => Ok(()),
        }
    }
}
