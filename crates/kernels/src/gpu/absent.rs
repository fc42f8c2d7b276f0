//! The GPU of a build without CUDA: a type with no values.

use candle_core::{CudaStorage, DType, Device, Shape, Tensor};

use super::{Argument, GpuInfo, Launch, Survey, Workspace};
use crate::memory::Buffer;
use crate::ops::gemm::{Operands, Route};
use crate::{Error, Result};

const NO_CUDA: &str = "this build has no CUDA support (build with `--features cuda`)";

/// Asks the driver what GPUs there are.
pub fn survey() -> Result<Survey> {
    Err(Error::failed(NO_CUDA))
}

pub(crate) fn address(_: &CudaStorage) -> Option<usize> {
    None
}

/// Recorded launches.
pub enum Graph {}

/// A point in the device's own stream.
pub enum Mark {}

/// A stream beside the device's own.
pub enum SideStream {}

#[expect(missing_docs, reason = "the twin with CUDA has them")]
impl SideStream {
    pub fn bind_to_thread(&self) -> Result<()> {
        match *self {}
    }

    pub fn handle(&self) -> *mut std::ffi::c_void {
        match *self {}
    }

    pub fn mark(&self) -> Result<Mark> {
        match *self {}
    }

    pub fn wait_for(&self, _: &Mark) -> Result<()> {
        match *self {}
    }

    pub fn is_idle(&self) -> Result<bool> {
        match *self {}
    }
}

/// An open CUDA device.
pub enum Gpu {}

impl Gpu {
    pub(crate) fn open(_ordinal: usize, _sync: bool, _portable: bool) -> Result<(Device, Self)> {
        Err(Error::input(NO_CUDA))
    }

    /// What the device is.
    pub fn info(&self) -> &GpuInfo {
        match *self {}
    }

    /// The most memory that tensors have held at once, in bytes.
    pub fn peak_bytes(&self) -> Result<usize> {
        match *self {}
    }

    /// Runs `work`, and returns the calls and the total time of each kernel and each shape of product in it.
    pub fn profile(&self, _work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, usize, std::time::Duration)>> {
        match *self {}
    }

    pub(crate) fn runs_hopper_kernels(&self) -> bool {
        match *self {}
    }

    pub(crate) fn tensor_map(&self, _address: usize, _shape: [usize; 2], _pitch: usize, _box_rows: u32) -> Result<u64> {
        match *self {}
    }

    pub(crate) fn tiled_tensor_map<const N: usize>(&self, _: usize, _: [usize; N], _: [usize; N]) -> Result<u64> {
        match *self {}
    }

    pub(crate) fn side_stream(&self) -> Result<SideStream> {
        match *self {}
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn launch(&self, _: &Launch, _: &[&dyn Argument]) -> Result<()> {
        match *self {}
    }

    pub(crate) fn resident_blocks(&self, _: &Launch) -> Result<usize> {
        match *self {}
    }

    pub(crate) fn copy_to_host(&self, _source: Buffer, _target: Buffer) -> Result<()> {
        match *self {}
    }

    pub(crate) fn copy_from_host(&self, _source: &[u8], _target: Buffer) -> Result<()> {
        match *self {}
    }

    pub(crate) fn record(&self, _: &Workspace, _: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        match *self {}
    }

    pub(crate) unsafe fn allocate(&self, _: Shape, _: DType, _: &Device) -> Result<Tensor> {
        match *self {}
    }

    pub(crate) fn replay(&self, _: &Graph) -> Result<()> {
        match *self {}
    }

    pub(crate) fn keep_if_recording(&self, _: &Tensor) {
        match *self {}
    }

    pub(crate) fn swap_recorded_scratch(&self, _: Option<Tensor>) -> Option<Tensor> {
        match *self {}
    }

    pub(crate) fn forbid_recording(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn gemm(&self, _: Route, _: &Operands) -> Result<()> {
        match *self {}
    }
}
