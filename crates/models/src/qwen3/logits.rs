//! What a pass gives.

use std::sync::OnceLock;

use candle_core::Tensor;
use sconce_runtime::ops::{Picked, Shortlist, Site};
use sconce_runtime::{Error, Result};

/// Rows of finite logits. They stay on the device, and the next pass may overwrite them.
pub struct Logits<'a> {
    site: &'a Site,
    values: Tensor,
    shortlists: Tensor,
    shortlists_on_host: OnceLock<Result<Tensor>>,
    picked: Vec<Picked>,
}

impl<'a> Logits<'a> {
    /// Keeps the rows that were `picked` from. The others only filled the pass up.
    pub(super) fn new(site: &'a Site, values: &Tensor, shortlists: &Tensor, picked: Vec<Picked>) -> Result<Self> {
        let values = values.narrow(0, 0, picked.len())?;
        let shortlists = shortlists.narrow(0, 0, picked.len())?;
        Ok(Self { site, values, shortlists, shortlists_on_host: OnceLock::new(), picked })
    }

    /// What the device made of each row's pick.
    #[doc(hidden)]
    pub fn picked(&self) -> &[Picked] {
        &self.picked
    }

    /// The likeliest tokens of a row. The first call copies those of all rows to the host.
    #[doc(hidden)]
    pub fn shortlist(&self, row: usize) -> Result<Shortlist> {
        let all = self.shortlists_on_host.get_or_init(|| self.site.to_host(&self.shortlists)).clone()?;
        Ok(self.site.read_shortlists(&part(&all, "row", row)?)?.remove(0))
    }

    /// Copies a row to the host.
    pub fn row(&self, row: usize) -> Result<Vec<f32>> {
        self.site.download(&part(&self.values, "row", row)?)
    }

    /// The log-probability of `token` in a row.
    pub fn logprob(&self, row: usize, token: u32) -> Result<f64> {
        let logit = self.site.download(&part(&part(&self.values, "row", row)?, "token", token as usize)?)?[0];
        Ok(f64::from(logit) - self.picked[row].log_sum)
    }
}

fn part(values: &Tensor, what: &str, index: usize) -> Result<Tensor> {
    match values.dim(0)? {
        count if index < count => Ok(values.narrow(0, index, 1)?.squeeze(0)?),
        count => Err(Error::input(format!("there is no {what} {index} among the logits' {count}"))),
    }
}
