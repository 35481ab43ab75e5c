//! Wiring the parts together, and the order in which they start and stop.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use tierlog_cluster::Metadata;
use tierlog_controller::{ActiveController, Contact, Controller, Membership, Operations, Ownership};
use tierlog_coordinator::{Groups, ProducerIds, Runtime, Transactions};
use tierlog_maintenance::Maintenance;
use tierlog_node::{ApiError, Environment, NodeContext, StartError};
use tierlog_registry::Registry;
use tierlog_replication::{Opened, PARALLEL_PARTITIONS, Relocations, ReplicaManager, Replication, Topic};
use tierlog_settings::Settings;
use tierlog_tier::{TierError, TieredLog, blocking};

use crate::Broker;
use crate::access::Access;
use crate::deletion::expiry;
use crate::produce::Intake;
use crate::read_replica::ReadReplica;
use crate::startup::{Mode, Startup, explain, flagged_dirs};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);

/// A stop that left the disk in order.
#[derive(Debug)]
pub struct Stopped {
    /// Why the bucket may lack something that the stop was to put there.
    pub upload_failure: Option<String>,
}

impl Broker {
    /// Recovers from disk and starts the background jobs. Only a first start needs the bucket. A node of a cluster
    /// waits for a majority of the voters.
    pub async fn start(mode: Mode, settings: Settings, environment: Environment) -> Result<Arc<Self>, StartError> {
        let node = NodeContext::open(settings, environment, mode == Mode::ReadOnly).await?;
        let mut startup = Startup::new(mode, node.clone());
        let contact = startup.apply().await?;
        let before = node.store.state();
        let broker = Self::assemble(startup).await?;
        let outcome = tokio::select! {
            biased;
            failure = node.failed() => Err(failure),
            outcome = broker.bring_up(mode, contact, before) => outcome,
        };
        if let Err(reason) = outcome {
            node.stop_tasks();
            broker.controller.shut_down().await;
            return Err(broker.explain_failure(reason).await);
        }
        Ok(broker)
    }

    async fn assemble(Startup { node, watch, has_checked_store, .. }: Startup) -> Result<Arc<Self>, StartError> {
        let metadata = node.store.state();
        let access = Arc::new(Access::new(&node.config().security, metadata.access.clone()));
        let controller = Controller::start(node.clone(), has_checked_store).await?;
        let (membership, ownership) = (Membership::new(controller.clone()), Ownership::new(controller.clone(), watch));
        // A read replica goes by its source's users.
        let adopted = (!node.is_read_replica()).then(|| access.clone());
        let on_metadata = move |metadata: &Metadata| adopted.iter().for_each(|access| access.adopt(&metadata.access));
        let replicas =
            ReplicaManager::start(node.clone(), controller.clone(), membership.clone(), ownership.clone(), on_metadata);
        let (groups, producer_ids) =
            (Groups::new(replicas.clone(), controller.clone()), ProducerIds::new(node.clone(), controller.clone()));
        let transactions =
            Transactions::new(replicas.clone(), controller.clone(), groups.clone(), producer_ids.clone());
        let registry = Registry::new(replicas.clone(), controller.clone(), ownership.clone())
            .inspect_err(|_| node.stop_tasks())?;
        node.serve(&replicas, expiry);
        Ok(Arc::new(Self {
            cluster_id: metadata.cluster_id.clone(),
            active_controller: ActiveController::new(controller.clone()),
            operations: Operations::new(controller.clone(), membership.clone()),
            replication: Replication::new(replicas.clone()),
            relocations: Relocations::new(replicas.clone()),
            maintenance: Maintenance::new(
                replicas.clone(),
                controller.clone(),
                ownership.clone(),
                transactions.clone(),
                registry.clone(),
            ),
            intake: Intake::default(),
            read_replica: node.is_read_replica().then(|| {
                ReadReplica::new(
                    replicas.clone(),
                    controller.clone(),
                    ownership.clone(),
                    access.clone(),
                    groups.clone(),
                    registry.clone(),
                )
            }),
            restored_point: OnceLock::new(),
            restore_report: OnceLock::new(),
            node,
            access,
            controller,
            membership,
            ownership,
            replicas,
            producer_ids,
            groups,
            transactions,
            registry,
        }))
    }

    /// `before` is the metadata that the disk had.
    async fn bring_up(self: &Arc<Self>, mode: Mode, contact: Contact, before: Arc<Metadata>) -> Result<(), StartError> {
        let (clock, clock_guard) = (&self.maintenance.clock, &self.node.tier.clock_guard);
        let stopped_after = self.node.store.stopped_after();
        let has_crashed = before.nodes.values().any(|it| Some(it.profile.incarnation) != stopped_after);
        let knows_last_run = clock.resume().await?;
        clock_guard.set_awaits_past(!knows_last_run);
        self.active_controller.start().await?;
        self.membership.register(flagged_dirs(mode, &self.node.data_dirs)).await?;
        self.ownership.claim(contact).await?;
        if contact == Contact::None {
            self.replicas.probe_for_outage();
        }
        clock_guard.review();

        let mut opened = self.replicas.open_replicas(before).await?;
        self.enter_service(&opened).await?;
        let rebuilt = self.rebuild_partitions(None).await?;
        opened.extend(rebuilt.clone());
        self.replicas.hold(opened).await;
        if has_crashed && contact != Contact::None && !self.node.is_cluster() {
            self.maintenance.points.check_disks().await?;
        }
        if !knows_last_run {
            clock.resume_from_logs(&self.replicas.snapshot());
        }
        self.replication.start();
        if self.metadata().is_restoring {
            self.download_state().await?;
        }

        match &self.read_replica {
            Some(read_replica) => read_replica.start().await?,
            None => {
                Runtime::start(&self.groups).await;
                Runtime::start(&self.registry).await;
            }
        }
        self.transactions.start().await;
        self.finish_rebuilding(&rebuilt).await?;
        self.start_access().await?;
        self.node.check_in_service()?;
        self.maintenance.start();
        if self.read_replica.is_none() {
            self.ownership.start();
        }
        Ok(())
    }

    /// Tells the controller which of its replicas this node lacks.
    async fn enter_service(&self, opened: &Opened) -> Result<(), StartError> {
        let (mut missing, mut damaged) = (Vec::new(), Vec::new());
        for (id, _) in self
            .metadata()
            .partitions_by_id()
            .filter(|(_, it)| it.replicas.contains(&self.node.id()) && !it.awaits_history)
        {
            match opened.get(&id) {
                None => missing.push(id),
                Some(Err(_)) => damaged.push(id),
                Some(Ok(_)) => {}
            }
        }
        self.membership.enter_service(missing, damaged).await
    }

    /// Gives away this node's leads. Call it while clients are still served.
    pub async fn hand_over(&self) {
        self.membership.await_fencing().await;
        // If all nodes are stopping, there will soon be no controller to put a new topic into the bucket.
        let version = self.replicas.snapshot().all().map(|topic| topic.version).max().unwrap_or(0);
        if !self.node.store.is_sole_voter() {
            tokio::time::timeout(PUBLISH_TIMEOUT, self.ownership.publish_up_to(version)).await.ok();
        }
        self.replicas.hand_over(self.membership.hand_over()).await;
    }

    /// The reason that [`NodeContext::failed`] or a stop gave, with what a take-over has left on this disk alone.
    pub async fn explain_failure(&self, reason: StartError) -> StartError {
        if self.node.failure().is_some() { explain(reason, &self.node).await } else { reason }
    }

    /// Syncs and closes every partition. It first flushes to the bucket for a while; what remains is safe on disk.
    /// A server that has lost its bucket only says so. Requests must have ended.
    pub async fn stop(self: &Arc<Self>) -> Result<Stopped, StartError> {
        self.node.check_in_service()?;
        let topics = self.replicas.topics_to_keep();
        self.for_each_log(&topics, |log| log.flush(true, || {})).await.ok();
        let max_wait = Duration::from_millis(self.node.config().shutdown_flush_timeout_ms);
        let mut upload_failure = None;
        if !max_wait.is_zero() && !self.node.is_read_replica() {
            let flushed = tokio::time::timeout(max_wait, self.maintenance.flusher.flush_before_stop()).await;
            if let Err(reason) = flushed
                .unwrap_or_else(|_| Err(ApiError::invalid_request("the upload outlasted shutdown.flush.timeout.ms")))
            {
                self.node.check_in_service()?;
                tracing::warn!(%reason, "not everything reached the bucket; the rest is on disk for the next start");
                upload_failure = Some(reason.message);
            }
        }
        let status = self.status();
        let skipped_bytes =
            status.untiered_bytes + status.pending_upload_bytes.filter(|_| max_wait.is_zero()).unwrap_or(0);
        if skipped_bytes > 0 {
            tracing::warn!(bytes = skipped_bytes, "the settings leave records out of the bucket; keep the disk");
        }
        self.replicas.freeze_roles().await;
        self.node.stop_tasks();
        self.maintenance.clock.save().await;
        let topics = self.replicas.hosted_topics();
        let closed =
            self.for_each_log(&topics, |log| log.flush(true, || {}).and_then(|()| log.settle_and_close())).await;
        for dir in self.node.data_dirs.iter().filter(|dir| dir.failure().is_none()).cloned() {
            // A failure only leaves the next start something to replay.
            blocking(move || dir.wal.lock().drain()).await.ok();
        }
        let is_synced = topics.iter().flat_map(|topic| topic.replicas()).all(|replica| replica.is_synced());
        self.membership.depart(closed.is_ok() && is_synced).await;
        closed?;
        Ok(Stopped { upload_failure })
    }

    /// Runs blocking `work` on every partition, whatever fails, and returns the first error.
    async fn for_each_log(
        &self,
        topics: &[Arc<Topic>],
        work: fn(&TieredLog) -> Result<(), TierError>,
    ) -> Result<(), TierError> {
        let replicas = topics.iter().flat_map(|topic| topic.replicas()).filter(|it| !it.log().is_bucket_reader());
        let logs = Vec::from_iter(replicas.map(|replica| (replica.data_dir(), replica.log().clone())));
        let outcomes = futures::stream::iter(logs)
            .map(|(dir, log)| async move { dir.run(move || log.check_usable().and_then(|()| work(&log))).await });
        outcomes.buffer_unordered(PARALLEL_PARTITIONS).fold(Ok(()), |first, next| async { first.and(next) }).await
    }
}
