//! What a failing run saves before it ends.

use sconce_runtime::{Error, ErrorKind, Result};

use super::job::{Job, Verified};

/// How far the trainer's present state can be trusted.
pub(super) enum Trust {
    /// Its last step was spot checked.
    Checked,
    /// A spot check can still vouch for it. These were the images of its last step.
    Unchecked { pixels: Vec<u8> },
    /// A step failed or was undone, so only the verified copy is sound.
    Lost,
}

impl Job<'_> {
    /// Saves the newest sound state, and returns the error that all ranks end with.
    pub(super) fn rescue(&mut self, error: Error) -> Error {
        let error = self.ranks().interrupt(error);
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

    /// A copy of the present state, if it is sound. This spoils the trainer.
    fn vouch_for_present_state(&mut self) -> Result<Option<Verified>> {
        let pixels = match std::mem::replace(&mut self.trust, Trust::Lost) {
            Trust::Lost => return Ok(None),
            Trust::Checked => return self.copy_state().map(Some),
            Trust::Unchecked { pixels } => pixels,
        };
        // The check needs every rank. It is one more step, whose result is thrown away.
        let present = self.ranks().together(|| self.copy_state())?;
        let faults = self.runtime().late_faults();
        self.trainer.step(&pixels, true)?;
        let faulted = self.ranks().any(self.runtime().late_faults() > faults)?;
        Ok((!faulted).then_some(present))
    }
}
