//! The GPU of a build without CUDA: a type with no values.

use candle_core::{CudaStorage, Device, Tensor};

use super::{Argument, GpuInfo, Launch, Survey};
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

/// An open CUDA device.
pub enum Gpu {}

impl Gpu {
    pub(crate) fn open(_ordinal: usize, _sync: bool) -> Result<(Device, Self)> {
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

    pub(crate) fn record(&self, _: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        match *self {}
    }

    pub(crate) fn replay(&self, _: &Graph) -> Result<()> {
        match *self {}
    }

    pub(crate) fn keep_if_recording(&self, _: &Tensor) {
        match *self {}
    }

    pub(crate) fn forbid_recording(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn gemm(&self, _: Route, _: &Operands) -> Result<()> {
        match *self {}
    }
}
