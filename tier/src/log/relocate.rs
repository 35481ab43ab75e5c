//! Moves a live log to another directory.
//!
//! A [`LogCopy`] copies the log in steps while it is read and written. That rests on two facts: a segment's batches only
//! grow, and a sealed segment's files never change. The last step holds every lock under which the directory changes,
//! so it leaves an exact and synced copy, and the log carries on there with its state in memory intact.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tierlog_hot::disk::{self, Disk};
use tierlog_hot::{AtPath, Extent, Log, LogError};

use super::TieredLog;
use crate::{TierError, blocking};

const PIECE_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct LogCopy {
    log: Arc<TieredLog>,
    dir: PathBuf,
    /// By the file name of a segment's batches, how many of their bytes are copied and synced.
    batches: BTreeMap<String, u64>,
    /// The other files that are copied for good, by the file name of their sealed segment's batches.
    companions: BTreeMap<String, Vec<String>>,
    end_offset: i64,
}

impl LogCopy {
    /// The copy is made in `dir`, which must not exist. Whoever gives up on it removes it.
    pub fn new(log: Arc<TieredLog>, dir: PathBuf) -> Self {
        let end_offset = log.hot().start_offset();
        Self { log, dir, batches: BTreeMap::new(), companions: BTreeMap::new(), end_offset }
    }

    pub fn bytes(&self) -> u64 {
        self.batches.values().sum()
    }

    /// The records below this offset are copied.
    pub fn end_offset(&self) -> i64 {
        self.end_offset
    }

    /// Copies up to `budget` bytes of batches. Returns whether that was all there was when it began. Blocks.
    pub fn advance(&mut self, mut budget: u64) -> Result<bool, TierError> {
        self.log.check_usable()?;
        self.disk().create_dir_all(&self.dir).at(&self.dir)?;
        let (source, extents, sealed_offset) = {
            let hot = self.log.hot();
            (hot.dir().clone(), extents(&hot), hot.sealed_offset())
        };
        self.drop_all_but(&extents)?;
        let names = self.disk().list(&source).at(&source)?;
        for (name, extent) in &extents {
            let done = self.batches.get(name).copied().unwrap_or(0);
            let end = extent.bytes.min(done.saturating_add(budget));
            budget -= end - done;
            let is_final = end == extent.bytes && extent.base_offset < sealed_offset;
            let copied = self.copy_batches(&source, name, end);
            match copied.and_then(|()| if is_final { self.copy_companions(&source, name, &names) } else { Ok(()) }) {
                Err(error) if error.is_not_found() && extent.base_offset < self.log.hot().start_offset() => {
                    return Ok(false);
                }
                copied => copied?,
            }
            if end < extent.bytes {
                return Ok(false);
            }
            self.end_offset = extent.end_offset;
        }
        Ok(true)
    }

    /// Completes the copy, calls `rename`, which must give it the name `home`, and carries on there. Appends
    /// wait meanwhile, so little should be left to copy. If `rename` fails, the log stays where it is.
    pub async fn switch(
        mut self,
        home: PathBuf,
        rename: impl FnOnce() -> Result<(), TierError> + Send + 'static,
    ) -> Result<(), TierError> {
        // An upload would take files that vanish for damage.
        let log = self.log.clone();
        let _writer = log.writer.lock().await;
        blocking(move || {
            // The upload may have taken a while.
            self.advance(u64::MAX)?;
            let log = self.log.clone();
            let _exclusive = (log.appending.lock(), log.flushing.lock(), log.files.lock(), log.switching.lock());
            log.check_usable()?;
            self.complete()?;
            rename()?;
            log.renamed(&home);
            Ok(())
        })
        .await
    }

    fn complete(&mut self) -> Result<(), LogError> {
        let source = &self.log.hot().dir().clone();
        let extents = extents(&self.log.hot());
        self.drop_all_but(&extents)?;
        for (name, extent) in &extents {
            self.copy_batches(source, name, extent.bytes)?;
        }
        let done: BTreeSet<_> = self.batches.keys().chain(self.companions.values().flatten()).collect();
        let wanted: BTreeSet<_> = self.disk().list(source).at(source)?.into_iter().collect();
        for name in wanted.iter().filter(|name| !done.contains(name)) {
            self.copy(source, name, 0, None)?;
        }
        for name in self.disk().list(&self.dir).at(&self.dir)? {
            if !wanted.contains(&name) {
                self.remove(&name)?;
            }
        }
        self.disk().sync_dir(&self.dir).at(&self.dir)
    }

    /// Drops the copies of segments that have been evicted.
    fn drop_all_but(&mut self, extents: &BTreeMap<String, Extent>) -> Result<(), LogError> {
        let gone: Vec<_> = self.batches.extract_if(.., |name, _| !extents.contains_key(name)).collect();
        for (name, _) in gone {
            let companions = self.companions.remove(&name).unwrap_or_default();
            companions.iter().chain([&name]).try_for_each(|name| self.remove(name))?;
        }
        Ok(())
    }

    /// A file can be longer than its extent, by a failed append that is yet to be cut.
    fn copy_batches(&mut self, source: &Path, name: &str, end: u64) -> Result<(), LogError> {
        let done = self.batches.get(name).copied();
        if done != Some(end) {
            self.copy(source, name, done.unwrap_or(0), Some(end))?;
            self.batches.insert(name.to_owned(), end);
        }
        Ok(())
    }

    fn copy_companions(&mut self, source: &Path, batches: &str, names: &[String]) -> Result<(), LogError> {
        if !self.companions.contains_key(batches) {
            let stem = batches.trim_end_matches("log");
            let companions: Vec<_> =
                names.iter().filter(|name| name.starts_with(stem) && *name != batches).cloned().collect();
            companions.iter().try_for_each(|name| self.copy(source, name, 0, None))?;
            self.companions.insert(batches.to_owned(), companions);
        }
        Ok(())
    }

    /// Copies a file from `start` to `end` or else to its own, and syncs the copy.
    fn copy(&self, source: &Path, name: &str, start: u64, end: Option<u64>) -> Result<(), LogError> {
        let (from, to) = (source.join(name), self.dir.join(name));
        let original = self.disk().open(&from).at(&from)?;
        let end = end.map_or_else(|| original.size().at(&from), Ok)?;
        let copy = self.disk().open_or_create(&to).at(&to)?;
        copy.truncate(start).at(&to)?;
        let mut piece = Vec::new();
        for position in (start..end).step_by(PIECE_BYTES as usize) {
            piece.resize(PIECE_BYTES.min(end - position) as usize, 0);
            original.read_at(&mut piece, position).at(&from)?;
            copy.append(&piece, &[]).at(&to)?;
        }
        copy.sync().at(&to)
    }

    fn remove(&self, name: &str) -> Result<(), LogError> {
        let path = self.dir.join(name);
        disk::allow_missing(self.disk().remove_file(&path)).at(&path)
    }

    fn disk(&self) -> &dyn Disk {
        &*self.log.tier.disk
    }
}

/// By file name, which is also the order of offsets.
fn extents(hot: &Log) -> BTreeMap<String, Extent> {
    hot.segments().map(|segment| (format!("{:020}.log", segment.base_offset()), segment.extent())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Rig;

    #[tokio::test(start_paused = true)]
    async fn a_log_that_grows_and_shrinks_is_copied_exactly_and_carries_on() {
        for seed in 0..30 {
            let (mut rig, mut records) = (Rig::new(seed), Vec::new());
            let (source, staged) = (rig.log.hot().dir().clone(), PathBuf::from("/other/staged"));
            let mut log_copy = LogCopy::new(rig.log.clone(), staged.clone());
            for _ in 0..rig.rng.usize(..60) {
                match rig.rng.u8(..10) {
                    0 => rig.roll(),
                    1 => rig.upload().await.unwrap(),
                    2 => rig.evict(),
                    3 => rig.log.flush(true, || ()).unwrap(),
                    4..7 => drop(log_copy.advance(rig.rng.u64(..2000)).unwrap()),
                    _ => records.extend(rig.append_random()),
                }
            }
            log_copy.switch(staged.clone(), || Ok(())).await.unwrap();

            let files = |disk: &dyn Disk, dir: &Path| -> BTreeMap<_, _> {
                let read = |name: String| (disk::read(disk, &dir.join(&name), u64::MAX).unwrap(), name);
                disk.list(dir).unwrap().into_iter().map(read).map(|(bytes, name)| (name, bytes)).collect()
            };
            rig.disk.sync_dir(Path::new("/other")).unwrap();
            rig.disk.sync_dir(Path::new("/")).unwrap();
            let after_cut = rig.disk.after_power_cut(&mut rig.rng);
            assert_eq!(files(&after_cut, &staged), files(&*rig.disk, &source), "seed {seed}");

            rig.disk.remove_dir_all(&source).unwrap();
            records.extend(rig.append_random());
            rig.sync();
            assert_eq!(rig.replay().await.unwrap(), records, "seed {seed}");
            rig.flush().await.unwrap();
            rig.evict();
            assert_eq!(rig.replay().await.unwrap(), records, "seed {seed}");
        }
    }
}
