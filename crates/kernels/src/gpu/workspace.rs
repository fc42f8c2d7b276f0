//! The memory that recorded passes write. Only one of them runs at a time, so they all use the same.

#![cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "only a GPU records"))]

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Shape, Tensor};

use crate::Result;

/// Small outputs share a slab of this many elements.
const SLAB: usize = 1 << 22;
/// Outputs start as far apart as fresh allocations do, so that a library picks the same kernels for them.
const ALIGNMENT: usize = 256;

/// Memory for the outputs of several graphs. Replaying one overwrites those of the others.
#[derive(Clone, Default)]
pub struct Workspace(Arc<Mutex<Vec<Tensor>>>);

/// One recording's use of a [`Workspace`].
pub(super) struct Allocator {
    workspace: Workspace,
    /// The elements that it has taken of each slab.
    taken: Vec<usize>,
}

impl Allocator {
    pub(super) fn new(workspace: &Workspace) -> Self {
        Self { workspace: workspace.clone(), taken: Vec::new() }
    }

    /// # Safety
    /// No element may be read before it is written.
    pub(super) unsafe fn allocate(&mut self, shape: &Shape, dtype: DType, device: &Device) -> Result<Tensor> {
        let mut slabs = self.workspace.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.taken.resize(slabs.len(), 0);
        let len = shape.elem_count().next_multiple_of(ALIGNMENT);
        let has_room = |(slab, taken): (&Tensor, &usize)| slab.dtype() == dtype && taken + len <= slab.elem_count();
        let index = slabs.iter().zip(&self.taken).position(has_room).unwrap_or(slabs.len());
        if index == slabs.len() {
            // SAFETY: the caller's promise.
            slabs.push(unsafe { Tensor::empty(len.max(SLAB), dtype, device) }?);
            self.taken.push(0);
        }
        let output = slabs[index].narrow(0, self.taken[index], shape.elem_count())?.reshape(shape)?;
        self.taken[index] += len;
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Buffer;

    #[test]
    fn outputs_of_one_recording_are_apart_and_the_next_takes_no_more_memory() {
        let workspace = Workspace::default();
        let record = |rows: usize| {
            let mut allocator = Allocator::new(&workspace);
            let mut ranges = Vec::new();
            for (width, dtype) in [(3, DType::F32), (SLAB / 3, DType::BF16), (100, DType::F32), (7, DType::BF16)] {
                // SAFETY: nothing is read.
                let output = unsafe { allocator.allocate(&(rows, width).into(), dtype, &Device::Cpu) }.unwrap();
                let start = Buffer::of(&output).unwrap().address;
                ranges.push((start, start + rows * width * dtype.size_in_bytes()));
            }
            ranges.sort_unstable();
            assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0));
            workspace.0.lock().unwrap().len()
        };
        assert_eq!([record(4), record(2), record(4)], [3; 3]);
    }
}
