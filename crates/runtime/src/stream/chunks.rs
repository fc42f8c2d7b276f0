//! Cuts batches out of chunks of any size. One huge tensor is a stream of one chunk.

use std::collections::VecDeque;
use std::iter::Fuse;

use candle_core::{DType, Device, Tensor};

use crate::{Error, Result};

/// Samples that were read and not yet consumed. A chunk is `N` tensors whose first axes count the same samples.
pub(super) struct Chunks<I, const N: usize> {
    source: Fuse<I>,
    pending: VecDeque<[Tensor; N]>,
    pending_samples: usize,
    consumed: usize,
    first_layout: Option<[(Vec<usize>, DType); N]>,
}

impl<I: Iterator<Item = candle_core::Result<[Tensor; N]>>, const N: usize> Chunks<I, N> {
    pub(super) fn new(source: I) -> Self {
        Self { source: source.fuse(), pending: VecDeque::new(), pending_samples: 0, consumed: 0, first_layout: None }
    }

    /// The index of the next sample.
    pub(super) fn position(&self) -> usize {
        self.consumed
    }

    /// Reads until `wanted` samples are pending, and returns how many of them there are: fewer only at the end.
    pub(super) fn fill(&mut self, wanted: usize) -> Result<usize> {
        while self.pending_samples < wanted
            && let Some(chunk) = self.source.next()
        {
            let start = self.consumed + self.pending_samples;
            self.push(chunk?).map_err(|error| error.within(format_args!("the data from sample {start} on")))?;
        }
        Ok(self.pending_samples.min(wanted))
    }

    fn push(&mut self, mut chunk: [Tensor; N]) -> Result<()> {
        let samples = chunk[0].dims().first().copied();
        let Some(samples) = samples.filter(|_| chunk.iter().all(|part| part.dims().first() == samples.as_ref())) else {
            let shapes = chunk.each_ref().map(Tensor::dims);
            return Err(Error::input(format!("the first axis must count the same samples, but shapes are {shapes:?}")));
        };
        if samples == 0 {
            return Ok(());
        }
        let layout = chunk.each_ref().map(|part| (part.dims()[1..].to_vec(), part.dtype()));
        let first = self.first_layout.get_or_insert_with(|| layout.clone());
        if layout != *first {
            return Err(Error::input(format!("a sample is {layout:?}, but earlier ones were {first:?}"))
                .advise("Pad them to one shape and type, or stream each kind on its own"));
        }
        if chunk.iter().any(|part| part.elem_count() == 0) {
            return Err(Error::input(format!("a sample holds no values: it is {layout:?}")));
        }
        for part in &mut chunk {
            *part = part.detach().to_device(&Device::Cpu)?;
        }
        self.pending.push_back(chunk);
        self.pending_samples += samples;
        Ok(())
    }

    /// Tensor `part` of the next `samples` samples, which must be pending.
    pub(super) fn peek(&self, part: usize, samples: usize) -> Result<Tensor> {
        let (mut pieces, mut missing) = (Vec::new(), samples);
        for chunk in &self.pending {
            let taken = chunk[part].dim(0)?.min(missing);
            pieces.push(chunk[part].narrow(0, 0, taken)?);
            missing -= taken;
            if missing == 0 {
                break;
            }
        }
        // Always a copy: moving a view to a device would send all of the storage behind it.
        Ok(if let [view] = pieces.as_slice() {
            view.force_contiguous()?
        } else {
            Tensor::cat(&pieces, 0)?.contiguous()?
        })
    }

    pub(super) fn consume(&mut self, samples: usize) -> Result<()> {
        let mut missing = samples;
        while missing > 0
            && let Some(mut chunk) = self.pending.pop_front()
        {
            let held = chunk[0].dim(0)?;
            if held > missing {
                for part in &mut chunk {
                    *part = part.narrow(0, missing, held - missing)?;
                }
                self.pending.push_front(chunk);
            }
            missing = missing.saturating_sub(held);
        }
        self.pending_samples -= samples;
        self.consumed += samples;
        Ok(())
    }
}
