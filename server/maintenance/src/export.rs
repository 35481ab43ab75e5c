//! When topics are exported, and what their users are told of that.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tierlog_cluster::Command;
use tierlog_compactor::export::{self, Totals};
use tierlog_compactor::table::RowError;
use tierlog_controller::Controller;
use tierlog_node::{ApiError, NodeContext, PeerCall, Pool};
use tierlog_registry::{LookupError, Registry};
use tierlog_replication::{PARALLEL_MANIFESTS, ReplicaManager, Topic};
use tierlog_schema::decode::SchemaId;
use tierlog_schema::definition::Resolved;
use tierlog_schema::formats::ValueFormat;
use tierlog_settings::TopicConfig;
use tierlog_tier::{Folder, TierError, TieredLog};
use tierlog_wire::ResponseError;
use tokio::sync::{Semaphore, oneshot};
use uuid::Uuid;

use crate::export_state::{Attempts, Export, ExportTable, PartitionExport, WriterProgress, total_lag};
use crate::flush::Flusher;
use crate::survey::Survey;

/// Bounds the memory of all exports together.
const CONCURRENT_EXPORTS: usize = 2;
const ASK_EVERY: Duration = Duration::from_millis(900);

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Exports {
    node: Arc<NodeContext>,
    pub(crate) replicas: Arc<ReplicaManager>,
    pub(crate) controller: Arc<Controller>,
    pub(crate) table: Arc<ExportTable>,
    pub(crate) flusher: Arc<Flusher>,
    survey: Arc<Survey>,
    schemas: Schemas,
    permits: Semaphore,
    pub failures: AtomicU64,
}

struct Schemas(Arc<Registry>);

#[derive(Debug, Serialize)]
pub struct ExportStatus {
    pub topic: String,
    pub enabled: bool,
    pub name: String,
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub compacted: bool,
    #[serde(flatten)]
    pub totals: Totals,
    /// `None` unless `partitions` has them all.
    pub lag_records: Option<i64>,
    pub last_export_ms: Option<i64>,
    pub last_error: Option<String>,
    pub partitions: Vec<PartitionExport>,
    pub format: &'static str,
    pub columns: Vec<ExportColumn>,
    pub error_rows: u64,
    pub last_row_error: Option<RowError>,
    /// Below `url`. No file has a column that this one lacks. `None` unless the table is typed.
    pub newest_file: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct ExportColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct AskWriter(Uuid);

impl PeerCall for AskWriter {
    const NAME: &'static str = "export-progress";
    type Reply = WriterProgress;
}

impl Exports {
    pub(crate) fn new(
        table: Arc<ExportTable>,
        survey: Arc<Survey>,
        flusher: Arc<Flusher>,
        controller: Arc<Controller>,
        registry: Arc<Registry>,
    ) -> Arc<Self> {
        let (replicas, schemas, permits) =
            (table.replicas.clone(), Schemas(registry), Semaphore::new(CONCURRENT_EXPORTS));
        let (node, failures) = (replicas.node.clone(), AtomicU64::new(0));
        let this = Arc::new(Self { node, replicas, controller, table, flusher, survey, schemas, permits, failures });
        this.node.serve(&this, |this, AskWriter(id)| async move { this.progress_of(id) });
        this
    }

    /// Flushes the topic, and exports all that was written before the call. It carries on if the caller goes away.
    pub async fn export_now(self: &Arc<Self>, topic: &Arc<Topic>) -> Result<(), ApiError> {
        self.node.check_writable()?;
        if !topic.config.export_enable {
            let message = format!("the topic {} is not exported; set export.enable=true on it", topic.name);
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        let asked = self.table.of(topic);
        self.flusher.flush_segments(topic.clone()).await?;
        let changed = || {
            let message = format!("the topic {} was deleted, or its export changed, during the run", topic.name);
            ApiError::new(ResponseError::PolicyViolation, message)
        };
        // Its partitions may have other leaders by now.
        let export = self.table.of(&self.replicas.topic_by_id(topic.id).map_err(|_| changed())?);
        if export.active_name() != asked.active_name() {
            return Err(changed());
        }
        if !export.is_writer() {
            return Err(ApiError::not_leader(format!("another node has just taken over the export of {}", topic.name)));
        }
        self.read_remote_manifests(&export).await?;
        let (this, exported) = (self.clone(), export.clone());
        let outcome = self.run_to_end(async move { this.export_all(&exported).await }).await;
        if !self.table.is_current(&export) {
            return Err(changed());
        }
        // The run passes over a partition that is being handed to another leader.
        Ok(outcome.and_then(|()| export.topic.leaders().try_for_each(|replica| replica.log().check_usable()))?)
    }

    /// It carries on if the caller goes away, but not past a stop.
    async fn run_to_end(
        self: &Arc<Self>,
        work: impl Future<Output = Result<(), TierError>> + Send + 'static,
    ) -> Result<(), TierError> {
        let (this, (done, outcome)) = (self.clone(), oneshot::channel());
        self.node.spawn(Pool::LowPriority, async move {
            let _permit = this.permits.acquire().await;
            _ = done.send(work.await);
        });
        outcome.await.unwrap_or(Err(TierError::Closed))
    }

    pub async fn status(&self, topic: &Arc<Topic>) -> Result<ExportStatus, ApiError> {
        self.survey.refresh_ends(std::slice::from_ref(topic)).await;
        let export = self.table.of(topic);
        let (name, bucket) = (export.name(), &self.node.tier.bucket);
        let mut last_error = export.last_failure();
        let progress = match export.state.exporter.look_up(name).await {
            Err(TierError::Refused(reason)) => {
                last_error = Some(reason);
                Arc::default()
            }
            found => found?.unwrap_or_default(),
        };
        let offline = topic.unknown_partitions().find_map(|index| Some(topic.partition(index).err()?.message));
        let partitions = export.offsets(&progress);
        let typed = progress.typed.clone().unwrap_or_default();
        let columns = typed.columns.fields().iter().map(|field| ExportColumn {
            name: field.name.clone(),
            ty: field.ty.to_string(),
            renamed_from: field.renamed_from.clone(),
        });
        Ok(ExportStatus {
            topic: topic.name.clone(),
            enabled: topic.config.export_enable,
            name: name.into(),
            url: format!("{}/{}", bucket.url(), export::prefix(name)),
            endpoint: bucket.endpoint().map(String::from),
            region: bucket.region().map(String::from),
            compacted: topic.config.compact,
            totals: progress.totals,
            lag_records: (partitions.len() == topic.partitions.len()).then(|| total_lag(&partitions)),
            last_export_ms: progress.last_export_ms,
            last_error: last_error.or(offline).or_else(|| export.iceberg_trouble()),
            partitions,
            format: topic.config.export_formats.value.name(),
            columns: columns.collect(),
            error_rows: typed.errors.rows,
            last_row_error: typed.errors.last,
            newest_file: typed.newest_file,
        })
    }

    /// Refuses settings that would give a written column another type. If a step slips in between this and the change,
    /// the column still keeps its type.
    pub async fn check_change(&self, topic: &Arc<Topic>, new: &TopicConfig) -> Result<(), ApiError> {
        let export = self.table.of(topic);
        let name = new.export_name.as_deref().unwrap_or(topic.stored_name());
        let is_same = name == export.name() && new.export_formats.value == topic.config.export_formats.value;
        let (ValueFormat::Json(shape), false) = (&new.export_formats.value, is_same) else { return Ok(()) };
        let progress = match export.state.exporter.look_up(name).await {
            // The name is another topic's, which the status reports.
            Err(TierError::Refused(_)) => None,
            found => found?,
        };
        match progress.and_then(|progress| progress.typed.as_ref()?.columns.conflict(shape)) {
            Some(conflict) => Err(ApiError::new(
                ResponseError::InvalidConfig,
                format!("in the export {name}, {conflict}; keep its type, or set a new export.name to export afresh"),
            )),
            None => Ok(()),
        }
    }

    /// Begins what is due.
    pub(crate) fn tend(self: &Arc<Self>, export: Export) {
        self.tend_remote(&export);
        if !export.is_writer() {
            return;
        }
        let job = {
            let mut attempts = export.state.attempts.lock();
            if attempts.name.as_deref() != export.active_name() {
                *attempts = Attempts { name: export.active_name().map(String::from), ..Attempts::default() };
            }
            attempts.job.clone()
        };
        let has_work = self.flusher.ownership.has_published(export.topic.version) && export.has_work();
        let Some(run) = has_work.then(|| job.begin()).flatten() else { return };
        let this = self.clone();
        self.node.spawn(Pool::LowPriority, async move {
            let _permit = this.permits.acquire().await;
            if this.table.is_current(&export) {
                let failures = export.state.attempts.lock().failures;
                let outcome = match export.step(&this.schemas).await {
                    // Its successor on this node has fenced it.
                    Err(TierError::Fenced(_)) if !this.table.is_current(&export) => Err(TierError::Closed),
                    outcome => outcome,
                };
                let verb = if export.active_name().is_some() { "export" } else { "look for an earlier export of" };
                this.node.end_job(run, format!("{verb} {}", export.topic.label()), Duration::ZERO, outcome.clone());
                this.note_outcome(&export, failures, &outcome);
            }
        });
    }

    /// Whether the export, if there is one, has all that the topic holds. It has not while a partition cannot be seen.
    pub(crate) async fn is_complete(&self, topic: &Arc<Topic>) -> Result<bool, TierError> {
        let export = self.table.of(topic);
        let Some(name) = export.active_name() else { return Ok(true) };
        let progress = match export.state.exporter.look_up(name).await {
            Err(TierError::Refused(_)) => return self.export_under_free_name(&export).await.map(|()| false),
            found => found?.unwrap_or_default(),
        };
        Ok((0..).zip(self.survey.topic(topic).await).all(|(index, view)| {
            view.is_ok_and(|it| progress.exported_offset(index).max(it.status.start_offset) >= it.status.end_offset)
        }))
    }

    /// A deleted topic's export cannot begin under a name that is another topic's, and nobody can set one any more.
    async fn export_under_free_name(&self, export: &Export) -> Result<(), TierError> {
        let (topic, name) = (&export.topic, export.topic.name.clone());
        let free = format!("{:.200}-{}", topic.stored_name(), topic.id.simple());
        if export.name() == free {
            return Err(TierError::Refused(format!("the export {free} belongs to another topic")));
        }
        tracing::warn!(topic = topic.shown_name(), export = free, "exporting a deleted topic under a free name");
        let renaming = self.controller.change(move |metadata| {
            // Once undeleted, it has another name.
            let config = metadata
                .topics
                .get(&name)
                .map(|topic| topic.config.clone().into_iter().chain([("export.name".into(), free.clone())]));
            Ok((config.map(|config| Command::ConfigureTopic { name: name.clone(), config: config.collect() }), ()))
        });
        renaming.await.map_err(ApiError::into_unavailable)
    }

    /// Completes what a purged topic's exports have begun. Only then may its objects go.
    pub(crate) async fn close(self: &Arc<Self>, topic: &str, id: Uuid) -> Result<(), TierError> {
        let state = self.table.of_purged(topic, id);
        self.run_to_end(async move { state.exporter.close().and_then(|()| state.exporter.iceberg.catch_up()).await })
            .await
    }

    /// For a restore: fences the former writer of one topic's export.
    pub async fn fence(&self, topic: &Arc<Topic>) -> Result<(), TierError> {
        let export = self.table.of(topic);
        export.state.exporter.fence(export.active_name()).await
    }

    /// The same for a purged topic.
    pub async fn fence_purged(&self, name: &str, id: Uuid) -> Result<(), TierError> {
        self.table.of_purged(name, id).exporter.fence(None).await
    }

    async fn export_all(&self, export: &Export) -> Result<(), TierError> {
        let (exporter, formats, logs) =
            (&export.state.exporter, &export.topic.config.export_formats, export.usable_logs());
        let attempt = || {
            exporter
                .run(export.name(), &logs, formats, &self.schemas, || self.table.is_current(export))
                .and_then(|()| exporter.iceberg.catch_up())
        };
        let failures = export.state.attempts.lock().failures;
        // Like a flush, it rides out one failed request.
        let outcome = match attempt().await {
            Err(TierError::Unavailable(_)) => attempt().await,
            outcome => outcome,
        };
        self.note_outcome(export, failures, &outcome);
        outcome
    }

    fn note_outcome(&self, export: &Export, failures_before: u64, outcome: &Result<(), TierError>) {
        let error = outcome.as_ref().err().filter(|error| !matches!(error, TierError::Closed));
        self.failures.fetch_add((error.is_some() || export.iceberg_trouble().is_some()).into(), Relaxed);
        let mut attempts = export.state.attempts.lock();
        if attempts.name.as_deref() == export.active_name() {
            attempts.note(failures_before, error.map(TierError::to_string));
        }
        // There may be more to export, and retention and compaction may go further.
        self.replicas.changes().push_topics([export.topic.id]);
    }

    /// Makes requests of other nodes alone, until one of them has uploaded something.
    fn tend_remote(self: &Arc<Self>, export: &Export) {
        let topic = &export.topic;
        let has_retired = || topic.leaders().any(|replica| !replica.log().manifest().retired.is_empty());
        let has_business = match export.is_writer() {
            _ if topic.is_internal() => false,
            true => export.active_name().is_some() && topic.partitions.iter().any(Result::is_err),
            false => topic.leaders().next().is_some() && (export.active_name().is_some() || has_retired()),
        };
        let Some(run) = has_business.then(|| export.state.remote.job.begin()).flatten() else { return };
        let (this, export) = (self.clone(), export.clone());
        self.node.run_job(run, format!("look into the export of {}", topic.label()), ASK_EVERY, async move {
            match export.is_writer() {
                true => this.read_remote_manifests(&export).await,
                // A writer that is away is the controller's affair.
                false => this.ask_writer(&export).await.or(Ok(())),
            }
        });
    }

    /// Catches up with the manifests of the partitions that other nodes lead.
    async fn read_remote_manifests(&self, export: &Export) -> Result<(), TierError> {
        let (topic, mut looks) = (&export.topic, Vec::new());
        let is_remote = |index: &i32| topic.partition(*index).is_err() && self.node.is_cluster();
        for (index, view) in (0..).zip(self.survey.topic(topic).await).filter(|(index, _)| is_remote(index)) {
            let folder = Folder::new(topic.stored_name(), topic.id.as_u128(), index);
            let fresh = TieredLog::bucket_reader(self.node.tier.clone(), folder)?;
            let log = export.state.remote.logs.lock().entry(index).or_insert(fresh).clone();
            // Without word from its leader, only the bucket can tell.
            if view.map_or(true, |view| log.manifest().end_offset < view.status.tiered_end_offset) {
                looks.push(async move { log.catch_up(0).await.map(drop) });
            }
        }
        stream::iter(looks).buffer_unordered(PARALLEL_MANIFESTS).try_collect().await
    }

    /// Brings this node's idea of the export's hold up to date.
    pub(crate) async fn ask_writer(&self, export: &Export) -> Result<(), TierError> {
        let topic = &export.topic;
        if export.is_writer() || topic.is_internal() {
            return Ok(());
        }
        let asked = match topic.leader(0) {
            Some(writer) => self.node.ask(writer, &AskWriter(topic.id), TIMEOUT).await,
            None => Err(ApiError::not_leader(format!("{}-0 has no leader", topic.name)).into()),
        };
        let mut progress = export.state.remote.progress.lock();
        match asked {
            Ok(told) if *progress != told => {
                *progress = told;
                self.replicas.changes().push_topics([topic.id]);
            }
            Ok(_) => {}
            Err(_) if export.active_name().is_none() => progress.is_settled = false,
            Err(error) => {
                progress.is_settled = false;
                return Err(TierError::Unavailable(format!("the export's writer cannot be asked: {error}")));
            }
        }
        Ok(())
    }

    fn progress_of(&self, id: Uuid) -> Result<WriterProgress, ApiError> {
        let export = Some(self.table.of(&self.replicas.hosted_topic(id)?)).filter(Export::is_writer);
        let export = export.ok_or_else(|| ApiError::not_leader("another node writes this export"))?;
        let (exporter, name) = (&export.state.exporter, export.active_name());
        let is_settled = exporter.is_settled();
        if !export.state.remote.is_awaited.swap(!is_settled, Relaxed) && !is_settled {
            self.replicas.changes().push_topics([id]);
        }
        let progress = name.and_then(|name| exporter.progress(name)).unwrap_or_default();
        let exported = (0..export.topic.partitions.len() as i32).map(|index| progress.exported_offset(index)).collect();
        Ok(WriterProgress { name: name.map(String::from), exported, is_settled })
    }
}

#[async_trait]
impl export::Registry for Schemas {
    async fn schema(&self, id: SchemaId, subject: &str) -> Result<Option<Arc<Resolved>>, TierError> {
        match self.0.schema_by_id(id, subject).await {
            Ok(schema) => Ok(Some(schema)),
            Err(LookupError::Unknown(_)) => Ok(None),
            Err(LookupError::Unavailable(reason)) => {
                Err(TierError::Unavailable(format!("the export is waiting for the schema registry: {reason}")))
            }
        }
    }
}
