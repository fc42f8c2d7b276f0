//! What a failing run saves before it ends.

use sconce_runtime::supervised::note_failure;
use sconce_runtime::{Error, ErrorKind, Result};

use super::Job;
use super::verified::Verified;
use crate::Task;

/// How far the task's present state can be trusted.
pub(super) enum Trust<Batch> {
    /// Its last step was spot checked.
    Checked,
    /// A spot check can still vouch for it. This was the batch of its last step.
    Unchecked(Batch),
    /// A step failed or was undone, so only the verified copy is sound.
    Lost,
}

impl<T: Task> Job<'_, T> {
    /// Saves the newest sound state, and returns the error that all ranks end with.
    pub(super) fn rescue(&mut self, error: Error) -> Error {
        note_failure(&error);
        let error = self.ranks.interrupt(error);
        // The steps that led to divergence are not worth going on from, and would push out checkpoints that are.
        if error.kind() == ErrorKind::NonFinite {
            return error;
        }
        // If this fails too, the verified copy is the newest.
        if let Ok(Some(present)) = self.vouch_for_present_state() {
            self.verified = Some(present);
        }
        match self.save_verified() {
            Ok(Some(path)) => self.notify(format!(
                "saved the checkpoint {} before stopping. Once the cause is cured, `--resume` goes on from it",
                path.display()
            )),
            Ok(None) => {}
            Err(failure) => self.notify(format!("no checkpoint could be saved before stopping: {failure}")),
        }
        error
    }

    /// A copy of the present state, if it is sound. This spoils the task.
    fn vouch_for_present_state(&mut self) -> Result<Option<Verified>> {
        let batch = match std::mem::replace(&mut self.trust, Trust::Lost) {
            Trust::Lost => return Ok(None),
            Trust::Checked => return self.copy_state().map(Some),
            Trust::Unchecked(batch) => batch,
        };
        // The check needs every rank. It is one more step, whose result is thrown away.
        let present = self.ranks.together(|| self.copy_state())?;
        self.ranks.together(|| self.task.step(&batch, true))?;
        let faulted = self.ranks.any(self.unchecked.need_rollback(self.task.runtime()))?;
        Ok((!faulted).then_some(present))
    }
}
