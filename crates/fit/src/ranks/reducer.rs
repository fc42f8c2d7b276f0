//! Guarded passes whose results are summed over the ranks.
//!
//! A guard may redo or abandon its work on one rank alone, and yet all ranks must sum the same buckets in the same
//! order. So only the first attempt at a backward pass sums as it goes, and it sends all its buckets however it ends.
//! Then the ranks vote. If any needed a second attempt, the sums are spoiled: all compute again, and sum afterwards.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use candle_core::Tensor;
use sconce_runtime::ops::Site;
use sconce_runtime::parameters::Gradients;
use sconce_runtime::{Error, ErrorKind, Guard, Result, Runtime};

use super::Ranks;
use super::exchange::{GRACE, Group};
use super::nccl::Nccl;
use super::worker::Pending;

/// 32 MiB is enough to fill the links between GPUs.
const LARGEST_BUCKET: usize = 8 << 20;
/// A smaller model is cut into this many, so that most of it is still sent early.
const FEWEST_BUCKETS: usize = 8;

pub(super) trait Engine: Send + Sync {
    /// Starts to replace an f32 `tensor` with its sum over the ranks, after the kernels that were launched so far.
    fn sum(&self, site: &Site, tensor: Tensor) -> Result<Pending<()>>;
}

/// The ranks, with the engine for a runtime's device. Clones share it.
#[derive(Clone)]
pub struct Reducer {
    ranks: Ranks,
    site: Site,
    engine: Option<Arc<dyn Engine>>,
}

/// The sum of one flat gradient buffer, under way.
struct Buckets {
    engine: Arc<dyn Engine>,
    site: Site,
    flat: Tensor,
    /// The last is sent first. The biases and norms of all blocks lie together after the weights, and go at the end.
    unsent: Vec<Range<usize>>,
    sent: Vec<Pending<()>>,
}

impl Buckets {
    fn new(engine: &Arc<dyn Engine>, site: &Site, gradients: &Gradients) -> Self {
        let (flat, decayed) = gradients.buffer();
        let size = decayed.div_ceil(FEWEST_BUCKETS).next_multiple_of(128).clamp(128, LARGEST_BUCKET);
        let weights = (0..decayed).step_by(size).map(|start| start..decayed.min(start + size));
        let unsent =
            std::iter::once(decayed..flat.elem_count()).filter(|rest| !rest.is_empty()).chain(weights).collect();
        Self { engine: engine.clone(), site: site.clone(), flat: flat.clone(), unsent, sent: Vec::new() }
    }

    /// Sends buckets for as long as the next is `ready`.
    fn send(&mut self, ready: impl Fn(&Range<usize>) -> bool) -> Result<()> {
        while let Some(bucket) = self.unsent.last().filter(|bucket| ready(bucket)) {
            self.sent.push(self.engine.sum(&self.site, self.flat.narrow(0, bucket.start, bucket.len())?)?);
            self.unsent.pop();
        }
        Ok(())
    }

    /// Sends what is left, finished or not, and waits for all of it.
    fn finish(&mut self, group: &Group) -> Result<()> {
        self.send(|_| true).map_err(|error| group.cut_off(error))?;
        self.sent.drain(..).try_for_each(|sum| wait(group, sum))
    }
}

fn wait(group: &Group, sum: Pending<()>) -> Result<()> {
    let ended = sum.wait(Instant::now() + group.timeout + GRACE).and_then(|ended| ended.ok_or(group.silence("a rank")));
    ended.map_err(|error| group.cut_off(error.within("summing over the ranks")))
}

impl Reducer {
    /// Connects the ranks' devices.
    pub fn new(ranks: &Ranks, runtime: &Runtime) -> Result<Self> {
        let site = runtime.unlisted_site("the sum over ranks");
        let connect = |group: &Arc<Group>| -> Result<Arc<dyn Engine>> {
            if ranks.odd_one_out(|| Ok((runtime.device().is_cpu(), runtime.precision())))?.is_some() {
                return Err(Error::input("the ranks differ in device or type: use `Ranks::open_runtime`"));
            }
            match runtime.device().is_cpu() {
                true => group.host_engine.clone().ok_or_else(|| group.launch.needs_mpi()),
                false => Ok(Arc::new(Nccl::connect(ranks, group, &site)?)),
            }
        };
        let engine = ranks.together(|| ranks.0.as_ref().map(connect).transpose())?;
        Ok(Self { ranks: ranks.clone(), site, engine })
    }

    /// The ranks that it sums over.
    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    fn connection(&self) -> Option<(&Group, &Arc<dyn Engine>)> {
        self.ranks.0.as_deref().zip(self.engine.as_ref())
    }

    /// Runs `work` under `guard` on every rank, and sums the contiguous f32 tensors that it returns, in place.
    pub fn tensors<T>(&self, guard: Guard, work: impl FnMut() -> Result<(T, Vec<Tensor>)>) -> Result<(T, Vec<Tensor>)> {
        let (value, tensors) = self.ranks.guarded(guard, work)?;
        if let Some((group, engine)) = self.connection() {
            for tensor in &tensors {
                wait(group, engine.sum(&self.site, tensor.clone()).map_err(|error| group.cut_off(error))?)?;
            }
        }
        Ok((value, tensors))
    }

    /// Runs `work` under `guard` on every rank to fill `gradients`, which are reset for it, and sums those. Returns this
    /// rank's value and the norm of the sum, which is finite. An error on any rank is the error of all.
    ///
    /// `work` must not talk to other ranks. What it writes after [`Gradients::begin_last_pass`] is sent as blocks finish,
    /// so from then on it must not read the gradients. Call this inside [`Ranks::together`] to retry after an error.
    pub fn backward<T>(
        &self,
        guard: Guard,
        gradients: &mut Gradients,
        mut work: impl FnMut(&mut Gradients) -> Result<T>,
    ) -> Result<(T, f64)> {
        let mut fill = |gradients: &mut Gradients| {
            gradients.reset();
            work(gradients)
        };
        if let Some((group, engine)) = self.connection() {
            // A rank that has failed already sends no buckets, and says so here.
            self.ranks.barrier()?;
            let mut overlapped = Some(Buckets::new(engine, &self.site, gradients));
            let mut attempts = 0;
            let outcome = guard.run(|| {
                attempts += 1;
                let value = match overlapped.take() {
                    Some(buckets) => fill_and_sum(group, buckets, gradients, &mut fill),
                    None => fill(gradients),
                }?;
                Ok((value, self.norm(gradients)?))
            });
            overlapped.map_or(Ok(()), |mut unused| unused.finish(group))?;
            let outcome = outcome.map(|(value, norm)| (value, (attempts == 1).then_some(norm)));
            // Rank 0's norm, because another kind of processor may round it differently, and it scales the update.
            if let Some((value, norms)) = self.ranks.vote(guard.runtime(), outcome)?
                && let Some(norms) = norms.into_iter().collect::<Option<Vec<f64>>>()
            {
                return Ok((value, norms[0]));
            }
        }
        let (value, norm) = self.ranks.guarded(guard, || Ok((fill(gradients)?, self.norm(gradients)?)))?;
        let Some((group, engine)) = self.connection() else { return Ok((value, norm)) };
        Buckets::new(engine, &self.site, gradients).finish(group)?;
        let norm = self.norm(gradients).map_err(|error| group.fail(error, false))?;
        Ok((value, self.ranks.first(norm)?))
    }

    fn norm(&self, gradients: &Gradients) -> Result<f64> {
        match self.site.summary(gradients.complete()?)?.norm {
            norm if norm.is_finite() => Ok(norm),
            norm => Err(Error::new(ErrorKind::NonFinite, format!("the gradient's norm is {norm}"))),
        }
    }
}

/// However `fill` ends, every bucket has been summed when this returns.
fn fill_and_sum<T>(
    group: &Group,
    buckets: Buckets,
    gradients: &mut Gradients,
    fill: impl FnOnce(&mut Gradients) -> Result<T>,
) -> Result<T> {
    let (buckets, decayed) = (Arc::new(Mutex::new(buckets)), gradients.buffer().1);
    let outlet = buckets.clone();
    gradients.set_outlet(Some(Box::new(move |finished| {
        outlet.lock().unwrap_or_else(PoisonError::into_inner).send(|bucket| (finished..decayed).contains(&bucket.start))
    })));
    let outcome = fill(gradients);
    gradients.set_outlet(None);
    let summed = buckets.lock().unwrap_or_else(PoisonError::into_inner).finish(group);
    match outcome {
        // It is why the sum failed.
        Err(fault) if fault.kind() == ErrorKind::DeviceFault => Err(fault),
        outcome => summed.and(outcome),
    }
}
