//! What a device allows, and what one sample takes of it.

use candle_core::Device;

use super::host_memory;
use crate::Result;

/// candle's kernels index with 32-bit integers, some of them signed.
const MAX_ELEMENTS: u64 = i32::MAX as u64;

/// What one launch may use on a device.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(super) grid_slots: u64,
    pub(super) elements: u64,
    free_bytes: u64,
}

impl Limits {
    /// Reads the device's grid limits and the memory that is free now, so call it after loading the weights.
    ///
    /// The CPU has no grid, and its free memory is the least that the system and the process's cgroups allow.
    pub fn of(device: &Device) -> Result<Self> {
        let (grid_slots, free_bytes) = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => (super::cuda::grid_slots(gpu)?, super::cuda::free_bytes(gpu)?),
            _ => (u64::MAX, host_memory::free_bytes()),
        };
        Ok(Self { grid_slots, elements: MAX_ELEMENTS, free_bytes })
    }

    /// Lowers the number of blocks that a grid may have on its y or z axis.
    #[must_use]
    pub fn max_grid_slots(self, slots: u64) -> Self {
        Self { grid_slots: self.grid_slots.min(slots), ..self }
    }

    /// Lowers the number of elements that one tensor may have.
    #[must_use]
    pub fn max_elements(self, elements: u64) -> Self {
        Self { elements: self.elements.min(elements), ..self }
    }

    /// Lowers the memory that counts as free.
    #[must_use]
    pub fn max_free_bytes(self, bytes: u64) -> Self {
        Self { free_bytes: self.free_bytes.min(bytes), ..self }
    }

    /// The memory that was free when the limits were read.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// What a plan may fill. The rest is left for fragmentation and the libraries' workspaces.
    pub(super) fn usable_bytes(&self) -> u64 {
        self.free_bytes / 5 * 4
    }
}

/// What one sample costs a model.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub(super) bytes: u64,
    pub(super) elements: u64,
    pub(super) grid_slots: u64,
    pub(super) fixed_bytes: u64,
}

impl Footprint {
    /// The peak memory that each sample adds, and the elements that it adds to the largest tensor.
    pub fn new(bytes_per_sample: u64, largest_tensor_elements: u64) -> Self {
        Self { bytes: bytes_per_sample.max(1), elements: largest_tensor_elements.max(1), grid_slots: 1, fixed_bytes: 0 }
    }

    /// The blocks that a sample takes on a grid's y or z axis, such as its attention heads. The default is 1.
    #[must_use]
    pub fn grid_slots(self, slots: u64) -> Self {
        Self { grid_slots: slots.max(1), ..self }
    }

    /// Memory that is still to be allocated whatever the batch, such as gradients. The default is 0.
    #[must_use]
    pub fn fixed_bytes(self, bytes: u64) -> Self {
        Self { fixed_bytes: bytes, ..self }
    }
}
