//! A node that alone cannot reach the bucket must not keep the others from their points.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierlog_controller::Controller;
use tierlog_node::{NodeContext, PeerCall};
use tierlog_tier::TierError;
use tokio::time::{sleep, timeout};

const CHECK_PAUSE: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// Succeeds if the bucket answers that node.
#[derive(Serialize, Deserialize)]
struct ProbeBucket;

impl PeerCall for ProbeBucket {
    const NAME: &'static str = "probe-bucket";
    const NEEDS_METADATA: bool = false;
    type Reply = ();
}

pub(super) fn serve(node: &Arc<NodeContext>) {
    node.serve(node, |node, ProbeBucket| async move { Ok(probe(&node).await?) });
}

async fn probe(node: &NodeContext) -> Result<(), TierError> {
    let bucket = &node.tier.bucket;
    let silence = |_| TierError::Unavailable(format!("the bucket {} does not answer", bucket.url()));
    timeout(PROBE_TIMEOUT, bucket.reach()).await.map_err(silence)?
}

/// In a cluster, gives `work` up once the bucket is known to be away, long before its requests time out.
pub(super) async fn unless_cut_off<T, E: From<TierError>>(
    node: &NodeContext,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let is_up = || node.tier.bucket.stats().is_up.load(Relaxed);
    let cut_off = async {
        loop {
            sleep(CHECK_PAUSE).await;
            if !is_up()
                && let Err(error) = probe(node).await
                && !is_up()
            {
                return error;
            }
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        error = cut_off, if node.is_cluster() => Err(error.into()),
    }
}

/// Passes the controller's role to a node that the bucket answers, if it does not answer this one.
pub(super) async fn resign_if_cut_off(node: &NodeContext, controller: &Controller) {
    if !node.is_cluster() || probe(node).await.is_ok() {
        return;
    }
    let metadata = node.store.state();
    for (&other, _) in metadata.nodes.iter().filter(|(id, it)| **id != node.id() && it.is_live()) {
        if node.ask(other, &ProbeBucket, 2 * PROBE_TIMEOUT).await.is_ok() && controller.resign_to(other).await {
            tracing::warn!(node = other, "passing the controller's role to a node that reaches the bucket");
            return;
        }
    }
}
