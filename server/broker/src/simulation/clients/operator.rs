//! Someone who flushes, compacts, changes settings, registers schemas and moves replicas.

use tierlog_wire::ResponseError;

use super::{Client, Session, pause};
use crate::simulation::model::{COMPACTED, PLACES};
use crate::simulation::server::{ApiError, Route};
use crate::simulation::{one_in, pick};

impl Client {
    pub(super) async fn operate(self) {
        loop {
            pause(1200).await;
            let outcome = match fastrand::u8(..if self.world.is_replicated() { 8 } else { 6 }) {
                0 | 1 => self.clone().flush().await,
                2 | 3 => self.clone().compact().await,
                4 => self.call(Route::Any, Session::change_local_retention).await,
                5 => self.clone().register_schema().await,
                _ => self.call(Route::Any, Session::move_replicas).await,
            };
            self.world.log.note(("operated", outcome.map_err(|error| error.message)));
        }
    }

    pub async fn flush(self) -> Result<(), ApiError> {
        self.call(Route::Any, Session::flush).await
    }

    pub async fn register_schema(self) -> Result<(), ApiError> {
        self.call(Route::Registry, Session::register_schema).await
    }

    /// Succeeds once the bucket has every record that any leader has.
    pub async fn flush_to_the_end(self) -> Result<(), ApiError> {
        self.clone().flush().await?;
        let model = self.model();
        let mut histories = model.histories.iter().zip(PLACES);
        match histories.find(|(history, (topic, index))| model.bucket.offsets(topic, *index).end < history.end_offset())
        {
            Some((history, _)) => {
                Err(ApiError::new(ResponseError::RequestTimedOut, format!("{} is behind", history.name)))
            }
            None => Ok(()),
        }
    }

    /// At the leader, which writes the export too.
    pub async fn compact(self) -> Result<(), ApiError> {
        self.call(Route::Leader(COMPACTED, 0), |at| async move { at.server.compact(COMPACTED).await }).await
    }

    /// Every committed record that no client has deleted is exported, whatever compaction and retention have done.
    pub async fn check_exports(self) -> Result<(), ApiError> {
        for (place, &(topic, _)) in PLACES.iter().enumerate() {
            if self.call(Route::Leader(topic, 0), move |at| async move { at.server.export(topic).await }).await? {
                let model = self.model();
                let (history, from) = (&model.histories[place], model.histories[place].deletable_below);
                let records = history.within(from..i64::MAX).filter(|it| it.counts()).flat_map(|it| &it.records);
                for offset in records.map(|record| record.offset).filter(|&offset| offset >= from) {
                    assert!(model.bucket.is_exported(place, offset), "rule 6: {} at {offset} is skipped", history.name);
                }
            }
        }
        Ok(())
    }
}

impl Session {
    /// After it, the bucket alone must have all that there was before.
    async fn flush(self) -> Result<(), ApiError> {
        let (offsets, scratch, commits) = {
            let model = self.host.model();
            let offsets = model.histories.each_ref().map(|it| {
                // What a leader has not committed yet may go with it.
                let end = if model.is_replicated { it.promised.end } else { it.end_offset() };
                (it.promised.start..end, it.undeletes)
            });
            (offsets, model.clients.scratch.prepare_flush(), model.clients.groups.each_ref().map(|it| it.acknowledged))
        };
        self.server.flush().await?;
        let model = &mut *self.host.model();
        for (place, (offsets, undeletes)) in offsets.into_iter().enumerate() {
            let (history, (topic, index)) = (&mut model.histories[place], PLACES[place]);
            let (name, end) = (&history.name, model.points.end(topic, index));
            let end = end.max(model.bucket.offsets(topic, index).end);
            assert!(
                end >= offsets.end,
                "rule 7: a flush leaves {name} at {end}, although it had reached {}",
                offsets.end
            );
            (history.flushed, history.flushed_undeletes) = (offsets, undeletes);
        }
        model.clients.scratch.note_flush(scratch, self.host.lineage);
        model.clients.groups.iter_mut().zip(commits).for_each(|(group, serial)| group.flushed = serial);
        Ok(())
    }

    async fn register_schema(self) -> Result<(), ApiError> {
        let id = self.server.register_schema(format!("s{:016x}", fastrand::u64(..))).await?;
        assert!(self.host.model().schema_ids.insert(id), "the schema id {id} is issued twice");
        self.host.model().points.acknowledge_schema();
        self.host.world.log.count("registered schemas", 1);
        Ok(())
    }

    async fn change_local_retention(self) -> Result<(), ApiError> {
        self.server.configure(pick(PLACES).0, "local.retention.bytes", pick(["0", "2000", "-2"])).await
    }

    /// With three nodes, that only changes the preferred leader.
    async fn move_replicas(self) -> Result<(), ApiError> {
        let ((topic, index), mut nodes) = (pick(PLACES), Vec::from_iter(1..=self.host.world.nodes));
        fastrand::shuffle(&mut nodes);
        self.server.reassign(topic, index, (!one_in(4)).then(|| nodes[..3].to_vec())).await?;
        self.host.world.log.count("reassignments", 1);
        Ok(())
    }
}
