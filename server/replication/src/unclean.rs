//! A leader after an unclean election, which may lack records that the bucket has.
//!
//! It fences the earlier leaders there, and leads from no lower than the last restore point: with its own log if that
//! continues the bucket's, and else with one that is made from the bucket. Those that are elected together share one
//! reading of the tails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures::{StreamExt, stream};
use tierlog_node::{NodeContext, Pool};
use tierlog_tier::journal::Epoch;
use tierlog_tier::point::RestorePoint;
use tierlog_tier::{History, Rebuild, TierError, blocking};
use tokio::time::sleep;

use crate::directories::Replacement;
use crate::manager::ReplicaManager;
use crate::replica::Replica;
use crate::write_gate::PARALLEL_MANIFESTS;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

struct Elected {
    replica: Arc<Replica>,
    topic_version: u64,
    /// Each attempt is a writer of its own, which must not take the one before for a rival.
    next_epoch: Epoch,
    /// What the point has of it is damaged, so the manifest has to do.
    skips_point: bool,
}

enum Plan {
    Keep(Box<History>),
    Replace(Replacement, Box<Rebuild>),
}

pub(crate) async fn lead_after_unclean_elections(replicas: Arc<ReplicaManager>) {
    let (node, queue) = (&replicas.node, &replicas.unclean_elections);
    loop {
        let mut elected = Vec::new();
        for topic in queue.take().topics.into_iter().filter_map(|id| replicas.hosted_topic(id).ok()) {
            let waiting = topic.followers.iter().filter(|it| topic.leader(it.index) == Some(node.id()));
            elected.extend(waiting.filter(|it| it.set_in_repair(true)).map(|replica| Elected {
                replica: replica.clone(),
                topic_version: topic.version,
                next_epoch: node.epoch(replica.leader_epoch),
                skips_point: !topic.config.remote_storage,
            }));
        }
        if !elected.is_empty() {
            node.spawn(Pool::Network, lead_from_bucket(replicas.clone(), elected));
        }
        queue.woken().await;
    }
}

async fn lead_from_bucket(replicas: Arc<ReplicaManager>, mut elected: Vec<Elected>) {
    loop {
        let plans = match plan_all(&replicas, &elected).await {
            Ok(plans) => plans,
            Err(error) => elected.iter().map(|_| Err(error.clone())).collect(),
        };
        for (mut one, plan) in std::mem::take(&mut elected).into_iter().zip(plans) {
            match plan {
                Ok(plan) => lead(&replicas, one.replica, plan).await,
                Err(error) => {
                    if !matches!(error, TierError::Closed | TierError::Fenced(_)) {
                        one.replica.log_error("an unclean leader is waiting for the bucket", &error);
                    }
                    one.next_epoch.start += 1;
                    one.skips_point |= error.is_damage();
                    elected.push(one);
                }
            }
        }
        if elected.is_empty() {
            return;
        }
        sleep(RETRY_PAUSE).await;
        elected.retain(|one| one.replica.log().check_usable().is_ok());
    }
}

/// In the order of `elected`.
async fn plan_all(replicas: &ReplicaManager, elected: &[Elected]) -> Result<Vec<Result<Plan, TierError>>, TierError> {
    let node = &replicas.node;
    replicas.ownership.publish_up_to(elected.iter().map(|one| one.topic_version).max().unwrap_or(0)).await?;
    let point = match elected.iter().all(|one| one.skips_point) {
        true => Arc::default(),
        false => node.tier.read_point().await?,
    };
    let plans = Vec::from_iter(elected.iter().map(|one| plan(node, one, &point)));
    let plans: Vec<_> = stream::iter(plans).buffered(PARALLEL_MANIFESTS).collect().await;

    let (mut rebuilds, mut replacements, mut outcomes) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for (id, plan) in elected.iter().map(|one| one.replica.id).zip(plans) {
        if let Ok(Plan::Replace(replacement, rebuild)) = plan {
            rebuilds.insert(id, *rebuild);
            replacements.insert(id, replacement);
        } else {
            outcomes.insert(id, plan);
        }
    }
    let mut replayed = node.tier.replay_tails(&point, rebuilds).await;
    for (id, replacement) in replacements {
        let rebuild = replayed.as_mut().map_err(|error| error.clone()).map(|rebuilds| rebuilds.remove(&id));
        let outcome = match rebuild.and_then(|it| it.ok_or(TierError::Closed)).and_then(Rebuild::whole) {
            Ok(rebuild) => Ok(Plan::Replace(replacement, rebuild.into())),
            Err(error) => Err(abandon(node, replacement, error).await),
        };
        outcomes.insert(id, outcome);
    }
    Ok(elected.iter().filter_map(|one| outcomes.remove(&one.replica.id)).collect())
}

async fn plan(node: &Arc<NodeContext>, one: &Elected, point: &RestorePoint) -> Result<Plan, TierError> {
    let (log, id) = (one.replica.log(), one.replica.id);
    let history = node.tier.take_history(log.folder().clone(), one.next_epoch).await?;
    let point = point.partition(id).filter(|_| !one.skips_point).cloned();
    if log.reaches(&history, point.as_ref()) {
        return Ok(Plan::Keep(history.into()));
    }
    let (replacement, tier) = (Replacement::new(one.replica.data_dir(), id), node.tier.clone());
    let building = replacement.clone();
    let begun =
        one.replica.data_dir().run(move || Rebuild::begin(tier, &building.create()?, history, point.as_ref())).await;
    match async { begun?.add_staged().await }.await {
        Ok(rebuild) => Ok(Plan::Replace(replacement, rebuild.into())),
        Err(error) => Err(abandon(node, replacement, error).await),
    }
}

async fn abandon(node: &Arc<NodeContext>, replacement: Replacement, cause: TierError) -> TierError {
    let node = node.clone();
    blocking(move || replacement.abandon(&node)).await;
    cause
}

async fn lead(replicas: &Arc<ReplicaManager>, waiting: Arc<Replica>, plan: Plan) {
    let _checkpoint = waiting.checkpoint.lock.lock().await;
    let built = if let Plan::Replace(replacement, _) = &plan { Some(replacement.clone()) } else { None };
    let is_unused = Arc::new(AtomicBool::new(true));
    let unused = is_unused.clone();
    let lead = move |node: &NodeContext, old: &Replica| match plan {
        Plan::Keep(history) => {
            Ok(old.successor(old.topic_name(), old.leader_epoch, old.log().lead_from(*history)?).leading_uncleanly())
        }
        Plan::Replace(replacement, rebuild) => {
            let (topic, partition) = (old.topic_name(), old.index);
            old.log().close();
            let log = rebuild.finish()?;
            unused.store(false, SeqCst);
            replacement.install(node, topic)?;
            log.renamed(&old.path());
            let next = old.replacement(log).leading_uncleanly();
            tracing::warn!(topic, partition, offset = next.end_offset(), "leading from the bucket's end");
            Ok(next)
        }
    };
    replicas.replace(waiting.clone(), lead).await;
    // Another may have been elected meanwhile.
    if let Some(replacement) = built.filter(|_| is_unused.load(SeqCst)) {
        abandon(&replicas.node, replacement, TierError::Closed).await;
    }
}
