//! Times each kernel with events on the stream.

use std::collections::BTreeMap;
use std::time::Duration;

use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};

use super::driver::driver_error;
use crate::Result;

#[derive(Default)]
pub(super) struct Profile(Vec<(String, [CudaEvent; 2])>);

impl Profile {
    pub(super) fn time(&mut self, label: String, stream: &CudaStream, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(driver_error);
        let start = mark()?;
        work()?;
        self.0.push((label, [start, mark()?]));
        Ok(())
    }

    /// The calls and the total time under each label.
    pub(super) fn totals(self) -> Result<Vec<(String, usize, Duration)>> {
        let mut totals = BTreeMap::<String, (usize, Duration)>::new();
        for (label, [start, end]) in self.0 {
            let (calls, time) = totals.entry(label).or_default();
            *calls += 1;
            *time += Duration::from_secs_f32(start.elapsed_ms(&end).map_err(driver_error)?.max(0.0) / 1e3);
        }
        Ok(totals.into_iter().map(|(label, (calls, time))| (label, calls, time)).collect())
    }
}
