//! Notices what no request can: a disk that hangs or has failed, and leaders that are fenced. It waits for neither.

use std::sync::Arc;
use std::time::Duration;

use tierlog_node::Pool;
use tierlog_tier::TierError;
use tokio::time::sleep;

use crate::manager::ReplicaManager;

const TICK: Duration = Duration::from_millis(250);
/// 20 seconds. Ticks are counted, so that a pause of the whole process is not held against the disk.
const DISK_TIMEOUT_TICKS: u32 = 80;

pub(crate) async fn run(replicas: Arc<ReplicaManager>) {
    let node = &replicas.node;
    let mut is_offline = vec![false; node.data_dirs.len()];
    loop {
        sleep(TICK).await;
        if tierlog_tier::has_inline_calls() {
            node.spawn(Pool::Network, async {});
        }
        for (dir, is_offline) in node.data_dirs.iter().zip(&mut is_offline) {
            // A single node has nobody to take over, so it waits for its disk.
            if dir.health.tick() >= DISK_TIMEOUT_TICKS && node.is_cluster() {
                dir.health
                    .fail(format_args!("a call to its disk has not returned for {:?}", TICK * DISK_TIMEOUT_TICKS));
            }
            if let Some(reason) = dir.failure().filter(|_| !std::mem::replace(is_offline, true)) {
                let topics = replicas.snapshot();
                let here =
                    topics.all().flat_map(|topic| topic.replicas()).filter(|it| Arc::ptr_eq(&it.data_dir(), dir));
                here.filter(|it| !it.log().is_bucket_reader())
                    .for_each(|it| it.fail(TierError::Refused(reason.into())));
            }
        }
        note_fenced_leaders(&replicas);
    }
}

fn note_fenced_leaders(replicas: &ReplicaManager) {
    let topics = replicas.snapshot();
    let leaders = (!replicas.shared.membership.has_lease()).then(|| topics.all().flat_map(|topic| topic.leaders()));
    let fenced = Vec::from_iter(leaders.into_iter().flatten().filter(|replica| replica.is_fenced()));
    fenced.iter().for_each(|replica| replica.wake_fetches());
    match (replicas.set_fenced(!fenced.is_empty()), fenced.len()) {
        (true, 0) => tracing::info!("this node is no longer cut off"),
        (false, partitions @ 1..) => {
            tracing::warn!(partitions, "cut off from the controller and from followers; not serving their partitions");
        }
        _ => {}
    }
}
