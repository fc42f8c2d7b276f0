//! The verified state that a job keeps on the host, to roll back to and to save.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use sconce_runtime::supervised::{Message, send};
use sconce_runtime::{Error, Result};

use super::{Event, Job};
use crate::checkpoint::{Contents, History, OPTIMIZER, State, WEIGHTS};
use crate::{Snapshot, Task};

/// A verified state is copied to the host no more often than keeps that under half a percent of the time.
const SNAPSHOT_SPACING: u32 = 200;

pub(super) struct Verified {
    snapshot: Snapshot,
    history: History,
    taken: Instant,
    /// How long it took to copy.
    cost: Duration,
}

impl Verified {
    pub(super) fn is_old(&self) -> bool {
        self.taken.elapsed() > SNAPSHOT_SPACING * self.cost
    }
}

impl<T: Task> Job<'_, T> {
    pub(super) fn copy_state(&self) -> Result<Verified> {
        let start = Instant::now();
        let snapshot = self.task.snapshot()?;
        Ok(Verified { snapshot, history: self.history.clone(), taken: Instant::now(), cost: start.elapsed() })
    }

    /// Keeps the present state, which must be checked. A checkpoint holds rank 0's weights and stands for all, so before
    /// one the ranks `compare` theirs.
    pub(super) fn keep_verified(&mut self, compare: bool) -> Result<()> {
        // Dropped first, so that the host never holds two.
        self.verified = None;
        let verified = self.copy_state()?;
        if compare && let Some(rank) = self.ranks.odd_one_out(|| verified.snapshot.checksum())? {
            self.trust = super::Trust::Lost;
            return Err(Error::failed(format!(
                "after step {}, the weights of rank {rank} are not rank 0's",
                self.step
            )));
        }
        self.verified = Some(verified);
        Ok(())
    }

    pub(super) fn roll_back(&mut self) -> Result<()> {
        let verified =
            self.verified.as_ref().ok_or_else(|| Error::failed("there is no verified state to go back to"))?;
        let to = verified.snapshot.step;
        self.notify(format!(
            "a kernel was found faulty in step {}, so the run goes back to its verified state after step {to}",
            self.step + 1
        ));
        self.task.restore(&verified.snapshot)?;
        self.step = to;
        self.history = verified.history.clone();
        self.unchecked.clear();
        self.write(|folder| folder.rewind(to))
    }

    /// Writes a checkpoint of the verified state unless it has one. Rank 0 gets its path.
    pub(super) fn save_verified(&mut self) -> Result<Option<PathBuf>> {
        let unsaved = self.verified.as_ref().filter(|verified| verified.snapshot.step > self.saved_step);
        let Some(Verified { snapshot, history, .. }) = unsaved else { return Ok(None) };
        self.saved_step = snapshot.step;
        let Some(folder) = &self.folder else { return Ok(None) };
        let runtime = self.task.runtime().report();
        folder.sync()?;
        folder.write_report(&runtime)?;
        let Contents { record, weights, optimizer } = self.task.contents(snapshot)?;
        let state = State {
            step: snapshot.step,
            task: record,
            loss_scale: snapshot.loss_scale,
            history: history.clone(),
            runtime,
        };
        let path = self.store.save(state, [(WEIGHTS, weights), (OPTIMIZER, optimizer)], self.train.keep_checkpoints)?;
        send(&Message::Progress);
        (self.observer)(Event::Saved { checkpoint: &path });
        Ok(Some(path))
    }
}
