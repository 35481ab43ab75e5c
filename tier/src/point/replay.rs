//! Brings logs that begin at their manifest's end up to a restore point.

use std::collections::BTreeMap;
use std::sync::Arc;

use backon::Retryable;
use futures::{StreamExt, stream};

use super::{PartitionId, RestorePoint, TailObject};
use crate::log::{Rebuild, retry_pauses};
use crate::{Tier, TierError, blocking, joined};

const PARALLEL_TAILS: usize = 16;

impl Tier {
    /// Reads each tail once, whatever the number of partitions. A damaged one costs those that have records in it.
    pub async fn replay_tails(
        self: &Arc<Self>,
        point: &RestorePoint,
        mut rebuilds: BTreeMap<PartitionId, Rebuild>,
    ) -> Result<BTreeMap<PartitionId, Rebuild>, TierError> {
        let oldest = rebuilds.values().filter_map(Rebuild::first_needed).min();
        let needed = point.tails.iter().filter(|(number, _)| oldest.is_some_and(|oldest| *number >= oldest));
        let download = |(number, name): (u64, String)| {
            let bucket = self.bucket.clone();
            // A task of its own keeps the download moving while an earlier tail is written.
            joined(tokio::spawn(async move {
                let load = || TailObject::load(&bucket, &name);
                (number, load.retry(retry_pauses()).when(TierError::is_retriable).await)
            }))
        };
        let mut tails = stream::iter(Vec::from_iter(needed.cloned())).map(download).buffered(PARALLEL_TAILS);
        while let Some((number, loaded)) = tails.next().await {
            match loaded {
                Ok(tail) => {
                    rebuilds = blocking(move || {
                        for (partition, batches) in tail.runs {
                            rebuilds.get_mut(&partition).into_iter().for_each(|it| it.add_run(number, &batches));
                        }
                        rebuilds
                    })
                    .await;
                }
                Err(error) if error.is_damage() => rebuilds.values_mut().for_each(|it| it.suspect(number, &error)),
                Err(error) => return Err(error),
            }
        }
        Ok(rebuilds)
    }
}
