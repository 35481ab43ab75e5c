//! Between the catalog and its topic.

use std::sync::Arc;

use tierlog_coordinator::{Runtime, ShardLog, ShardedService};
use tierlog_node::{ApiError, Pool, SCHEMAS_TOPIC};
use tierlog_replication::State;
use tierlog_tier::blocking;
use tierlog_wire::ResponseError;

use crate::catalog::Catalog;
use crate::draft::Draft;
use crate::error::{RegistryError, refuse};
use crate::record::Change;
use crate::registration::ID_JUMP;
use crate::{Registry, SharedCatalog};

pub struct SchemaShard {
    log: Arc<ShardLog>,
    pub(crate) catalog: SharedCatalog,
    /// Held through a change.
    changing: Arc<tokio::sync::Mutex<()>>,
}

impl ShardedService for Registry {
    const TOPIC: &'static str = SCHEMAS_TOPIC;
    const LOADING: ResponseError = ResponseError::CoordinatorLoadInProgress;
    type Shard = SchemaShard;

    fn runtime(&self) -> &Runtime<Self> {
        &self.runtime
    }

    async fn load(&self, log: Arc<ShardLog>, state: State) -> Result<SchemaShard, ApiError> {
        let mut copied_end = self.copied_end.lock().await;
        let catalog = self.show(state).await.map_err(|error| ApiError::new(ResponseError::CorruptMessage, error))?;
        *copied_end = None;
        Ok(SchemaShard { log, catalog, changing: Arc::default() })
    }
}

impl Registry {
    /// For the coordinator, which may have only just become that.
    pub async fn await_loaded(&self) -> Result<(), RegistryError> {
        Ok(self.runtime.loaded_shard(0).await.map(drop)?)
    }

    /// Plans a change and makes it durable. Once it has begun, it carries on if the caller goes away.
    pub async fn change_schemas<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl FnOnce(&mut Draft<'_>) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, RegistryError> {
        if self.node.is_read_replica() {
            return match self.draft(self.schemas()?, plan).await? {
                (outcome, changes) if changes.is_empty() => Ok(outcome),
                _ => refuse!(NotPermitted, "{}", ApiError::read_only()),
            };
        }
        let (shard, changing) = loop {
            let shard = self.runtime.loaded_shard(0).await?;
            let changing = shard.changing.clone().lock_owned().await;
            // The change before may have failed.
            if !shard.log.is_closed() {
                break (shard, changing);
            }
        };
        let this = self.clone();
        self.node
            .detached(Pool::Background, async move {
                let (_changing, catalog) = (changing, shard.catalog.read().clone());
                let (outcome, changes) = this.draft(catalog, plan).await?;
                if !changes.is_empty() {
                    this.commit(&shard, changes).await?;
                }
                Ok(outcome)
            })
            .await
    }

    async fn draft<T: Send + 'static>(
        &self,
        catalog: Arc<Catalog>,
        plan: impl FnOnce(&mut Draft<'_>) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<(T, Vec<Change>), RegistryError> {
        let generation = self.replicas.metadata().generation;
        blocking(move || {
            let mut draft = Draft::new(&catalog, generation);
            plan(&mut draft).map(|outcome| (outcome, draft.changes))
        })
        .await
    }

    async fn commit(&self, shard: &SchemaShard, changes: Vec<Change>) -> Result<(), RegistryError> {
        let records = Vec::from_iter(changes.iter().map(Change::encode));
        let sizes = Vec::from_iter(records.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)));
        shard.catalog.read().check_room(&changes, &sizes)?;
        self.runtime.ensure_topic().await?;
        let (_, replica) = shard.log.replica()?;
        if replica.high_watermark() - replica.log().upload_offset() >= ID_JUMP {
            refuse!(Store, "too many changes have yet to reach the bucket; try again when it is back");
        }
        // After a failure the batch may be in the log all the same, and the next change must not reuse its id.
        let written = async { shard.log.append(&records, None)?.durable().await };
        written.await.inspect_err(|error| shard.log.fail(error))?;
        let mut catalog = shard.catalog.write();
        let catalog = Arc::make_mut(&mut catalog);
        changes.into_iter().zip(sizes).for_each(|(change, bytes)| catalog.apply(change, bytes));
        Ok(())
    }
}
