//! Plans for a model whose footprint nobody stated, from trial runs on copies of one sample.
//!
//! Two witnesses are heard, because each misses something. candle's op graph shows broadcast views, which have
//! elements but no memory; it hides scratch buffers, and all that comes before an op without a gradient, such as the
//! scores under `softmax_last_dim`. The CUDA pool's high-water mark shows every allocation, and no tensor has more
//! elements than bytes. Where there is no pool the graph is only a lower bound, so the batch is kept small.

use candle_core::{Device, Module, Tensor, Var};

use super::plan::is_too_large;
use super::{BatchPlan, Bound, Footprint, Limits};
use crate::Result;

/// Enough samples for a trial's peak to be mostly theirs, and not rounding or fixed costs.
const POOL_TRIAL_BATCH: usize = 64;
/// With the graph alone, the largest visible tensor stays this small: a hidden one may be hundreds of times larger.
const CAUTIOUS_ELEMENTS: u64 = 1 << 20;
const CAUTIOUS_BATCH: u64 = 1024;

pub(super) struct Trials<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) device: &'a Device,
    pub(super) limits: &'a Limits,
    /// A batch of one, on the host.
    pub(super) sample: Tensor,
}

impl Trials<'_> {
    pub(super) fn plan(&self, requested: Option<usize>) -> Result<BatchPlan> {
        // Each trial is an upper bound on the cost of a sample, which proves the next and larger trial safe.
        let one = self.trace(1)?;
        let mut visible = growth(&[], &one);
        let mut pooled = self.pool_footprint(1)?;
        let room = self.capacity(visible, pooled)?.min(requested.unwrap_or(usize::MAX));
        if room >= 2 {
            visible = unless_too_large(self.trace(2))?.map_or(visible, |two| growth(&one, &two));
            pooled = unless_too_large(self.pool_footprint(room.min(POOL_TRIAL_BATCH)))?.flatten().or(pooled);
        }
        let plan = BatchPlan::new(requested, &self.combine(visible, pooled), self.limits)?;
        let cautious = (CAUTIOUS_ELEMENTS / visible.elements).clamp(1, CAUTIOUS_BATCH) as usize;
        Ok(if pooled.is_some() { plan } else { plan.capped_by(Bound::Estimate { batch: cautious }) })
    }

    fn capacity(&self, visible: Footprint, pooled: Option<Footprint>) -> Result<usize> {
        Ok(BatchPlan::new(Some(usize::MAX), &self.combine(visible, pooled), self.limits)?.batch())
    }

    /// One sample has run already, so figures that only bound its cost from above must not refuse it.
    fn combine(&self, visible: Footprint, pooled: Option<Footprint>) -> Footprint {
        let bytes = pooled.unwrap_or(visible).bytes.min(self.limits.usable_bytes());
        let allocated_elements = pooled.map_or(0, |pooled| pooled.elements.min(self.limits.elements));
        Footprint::new(bytes, visible.elements.max(allocated_elements))
    }

    fn input(&self, batch: usize) -> Result<Tensor> {
        Ok(Tensor::cat(&vec![&self.sample; batch], 0)?.to_device(self.device)?)
    }

    /// The tensors that the op graph shows for a batch, largest first.
    fn trace(&self, batch: usize) -> Result<Vec<Size>> {
        let input = self.input(batch)?;
        // Tracking keeps every intermediate alive, so it can fail where the plain run would not.
        let tracked = Var::from_tensor(&input).and_then(|variable| self.model.forward(&variable));
        let output = match unless_too_large(tracked.map_err(Into::into))? {
            Some(output) => output,
            None => self.model.forward(&input)?,
        };
        let tensors = output.sorted_nodes().into_iter().filter(|node| !node.is_variable()).chain([&input, &output]);
        let mut sizes: Vec<_> = tensors.map(Size::of).collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        Ok(sizes)
    }

    /// The whole peak is charged to the samples. The slope between two trials would be too low whenever a fixed cost,
    /// such as casting a weight, sets the peak of both.
    fn pool_footprint(&self, batch: usize) -> Result<Option<Footprint>> {
        let peak: Option<u64> = match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                super::cuda::peak_bytes(gpu, || Ok(self.model.forward(&self.input(batch)?).map(drop)?))?
            }
            _ => None,
        };
        // A peak below the input's own size means that the pool is not where the tensors live.
        let bytes = peak.map(|peak| peak.div_ceil(batch as u64)).filter(|&bytes| bytes >= Size::of(&self.sample).bytes);
        Ok(bytes.map(|bytes| Footprint::new(bytes, bytes)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Size {
    elements: u64,
    bytes: u64,
}

impl Size {
    fn of(tensor: &Tensor) -> Self {
        let elements = tensor.elem_count() as u64;
        Self { elements, bytes: elements.saturating_mul(tensor.dtype().size_in_bytes() as u64) }
    }
}

/// What the last sample added, between traces of no sample and one, or of one and two. Weights are in both and cancel.
fn growth(before: &[Size], after: &[Size]) -> Footprint {
    let total = |sizes: &[Size]| sizes.iter().fold(0_u64, |sum, size| sum.saturating_add(size.bytes));
    let unchanged = before.iter().zip(after).take_while(|(before, after)| before == after).count();
    let samples = if before.is_empty() { 1 } else { 2 };
    let largest = after.get(unchanged).map_or(0, |size| size.elements.div_ceil(samples));
    Footprint::new(total(after).saturating_sub(total(before)), largest)
}

fn unless_too_large<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_too_large(&error) => Ok(None),
        other => other.map(Some),
    }
}
