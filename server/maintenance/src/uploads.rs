//! Putting a partition's sealed segments into the bucket, as far as the last restore point allows, and behind
//! the schemas that their records name.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierlog_controller::Ownership;
use tierlog_node::{ApiError, PeerCall, SCHEMAS_TOPIC};
use tierlog_replication::{Replica, ReplicaManager, Topic};
use tierlog_tier::{TierError, blocking};
use tierlog_wire::ResponseError;
use tokio::sync::Semaphore;

use crate::points::{Haste, RestorePoints};

const SCHEMAS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Uploads {
    pub(crate) replicas: Arc<ReplicaManager>,
    pub(crate) ownership: Arc<Ownership>,
    pub(crate) points: Arc<RestorePoints>,
    permits: Semaphore,
    pub failures: AtomicU64,
}

#[derive(Serialize, Deserialize)]
struct UploadSchemas;

impl PeerCall for UploadSchemas {
    const NAME: &'static str = "upload-schemas";
    type Reply = ();
}

impl Uploads {
    pub(crate) fn new(
        replicas: Arc<ReplicaManager>,
        ownership: Arc<Ownership>,
        points: Arc<RestorePoints>,
    ) -> Arc<Self> {
        let permits = Semaphore::new(replicas.node.config().upload_concurrency);
        let this = Arc::new(Self { replicas, ownership, points, permits, failures: AtomicU64::new(0) });
        this.replicas.node.serve(&this, |this, UploadSchemas| async move { this.upload_own_schemas().await });
        this
    }

    /// Uploads one segment if there is one, and evicts what that allows.
    pub(crate) async fn upload_next(
        &self,
        topic: &Topic,
        replica: &Arc<Replica>,
        haste: Haste,
    ) -> Result<Option<u64>, TierError> {
        let upload = async {
            // Before a permit is taken, so that one partition's slow follower or disk holds up no other.
            let limit = self.limit(replica, haste).await?;
            let _permit = self.permits.acquire().await;
            // Boxed, since every partition may be waiting above.
            Box::pin(async {
                if !topic.is_internal() {
                    self.upload_schemas().await?;
                }
                replica.log().upload_next(limit).await
            })
            .await
        };
        let uploaded = upload.await.inspect_err(|error| {
            replica.note_read_error(error);
            self.failures.fetch_add((!matches!(error, TierError::Closed)).into(), Relaxed);
        })?;
        replica.note_change();
        evict(topic, replica).await.map(|()| uploaded)
    }

    /// Uploads what an open transaction leaves of a sealed segment.
    pub(crate) async fn upload_stable_part(&self, replica: &Arc<Replica>) -> Result<(), TierError> {
        let settled_offset = replica.settled_offset().await?;
        self.points.allow(replica, settled_offset, Haste::Now).await?;
        replica.log().upload_stable_part(settled_offset).await
    }

    /// How far the manifest may grow. It waits for a point if only that keeps the next segment back.
    async fn limit(&self, replica: &Arc<Replica>, haste: Haste) -> Result<i64, TierError> {
        let (settled_offset, from) = (replica.settled_offset().await?, replica.log().upload_offset());
        let next_end = replica.log().hot().sealed_from(from).next().map(|segment| segment.extent().end_offset);
        if let Some(offset) = next_end.filter(|offset| *offset <= settled_offset) {
            self.points.allow(replica, offset, haste).await?;
        }
        Ok(settled_offset.min(self.points.upload_limit(replica)))
    }

    /// A read replica follows the manifests, and needs the records' schemas, so those go first. A schemas topic that has no
    /// leader, or is damaged, holds nothing back: that can last, and would leave all records on the disks alone.
    async fn upload_schemas(&self) -> Result<(), TierError> {
        let node = &self.replicas.node;
        let outcome = match self.replicas.topic(SCHEMAS_TOPIC).ok().and_then(|topic| topic.leader(0)) {
            None => Ok(()),
            Some(leader) if leader == node.id() => self.upload_own_schemas().await,
            Some(leader) => node.ask(leader, &UploadSchemas, SCHEMAS_TIMEOUT).await.map_err(ApiError::from),
        };
        outcome.map_err(ApiError::into_unavailable)
    }

    async fn upload_own_schemas(&self) -> Result<(), ApiError> {
        let topic = self.replicas.topic(SCHEMAS_TOPIC)?;
        let replica = match topic.leading(0) {
            Err(error) if !error.is_not_leader() => return Ok(()),
            replica => replica?,
        };
        if replica.is_behind_predecessor() && replica.check_min_isr(ResponseError::NotEnoughReplicas).is_ok() {
            return Err(ApiError::not_leader("the new leader of the schemas has yet to hear from its followers"));
        }
        let (log, target) = (replica.log(), replica.high_watermark());
        let upload = async {
            if log.upload_offset() < target {
                self.ownership.publish_up_to(topic.version).await?;
                replica.roll()?;
                replica.seal_closed().await?;
                while log.upload_offset() < target
                    && log.upload_next(self.limit(replica, Haste::Now).await?).await?.is_some()
                {}
                replica.note_change();
            }
            Ok(())
        };
        match upload.await {
            Err(error @ (TierError::Unavailable(_) | TierError::Closed | TierError::Fenced(_))) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Whether a sealed segment lacks in the bucket, and no open transaction holds it back.
pub(crate) fn has_upload(replica: &Replica) -> bool {
    let (from, sealed_offset) = (replica.log().upload_offset(), replica.sealed_offset());
    from < sealed_offset && {
        let stable_offset = replica.decided_offset();
        stable_offset >= sealed_offset
            || replica.segments_after(from).first().is_some_and(|it| it.end_offset <= stable_offset)
    }
}

pub(crate) async fn evict(topic: &Topic, replica: &Replica) -> Result<(), TierError> {
    let (log, retention) = (replica.log().clone(), topic.local_retention());
    blocking(move || log.evict(retention)).await
}
