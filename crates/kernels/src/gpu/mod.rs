//! CUDA devices: finding them, compiling kernels for them, and launching.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod blas;
#[cfg(feature = "cuda")]
mod blas_lt;
#[cfg(feature = "cuda")]
mod compile;
#[cfg(feature = "cuda")]
mod device;
#[cfg(feature = "cuda")]
mod driver;
#[cfg(feature = "cuda")]
mod graph;
#[cfg(feature = "cuda")]
mod profile;
#[cfg(feature = "cuda")]
mod side_stream;
#[cfg(feature = "cuda")]
mod staging;
#[cfg(feature = "cuda")]
mod tensor_map;
pub(crate) mod twin;
mod workspace;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::address;
#[cfg(not(feature = "cuda"))]
pub use absent::{Gpu, Graph, Mark, SideStream, survey};
#[cfg(feature = "cuda")]
pub use device::Gpu;
#[cfg(feature = "cuda")]
pub(crate) use driver::address;
#[cfg(feature = "cuda")]
pub use driver::survey;
#[cfg(feature = "cuda")]
pub use graph::Graph;
#[cfg(feature = "cuda")]
pub use side_stream::{Mark, SideStream};
pub use workspace::Workspace;

use crate::memory::{Buffer, Element, View};

/// What the driver says about the machine, without opening a context.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The visible GPUs, by ordinal.
    pub gpus: Vec<GpuInfo>,
    /// The newest CUDA version that the driver runs, as `1000 * major + 10 * minor`.
    pub driver_version: i32,
    /// The CUDA version that this program was built with, in the same form.
    pub toolkit_version: i32,
}

/// One GPU.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// Compute capability as `10 * major + minor`.
    pub capability: i32,
    /// Total memory in bytes.
    pub memory: usize,
    /// Streaming multiprocessors.
    pub multiprocessors: usize,
    /// Whether only one process may use it at a time.
    pub exclusive: bool,
}

impl GpuInfo {
    /// Whether it has bf16 tensor cores, as Ampere and later do.
    pub fn has_bf16(&self) -> bool {
        self.capability >= 80
    }
}

/// A CUDA source file.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct Source {
    pub(crate) file: &'static str,
    pub(crate) text: &'static str,
}

#[cfg(feature = "cuda")]
impl Source {
    /// Whether it uses instructions that Hopper has and no other generation, earlier or later.
    fn is_for_hopper(&self) -> bool {
        self.text.contains("\n// target: sm_90a\n")
    }
}

/// Embeds the CUDA source `file`, which lies beside the calling module.
macro_rules! cuda_source {
    ($file:literal) => {
        $crate::gpu::Source { file: $file, text: include_str!($file) }
    };
}
pub(crate) use cuda_source;

/// A kernel, its compile-time constants and its grid. Grids use the x axis only, since y and z stop at 65,535.
#[derive(Clone)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct Launch {
    source: &'static Source,
    name: &'static str,
    constants: Vec<(&'static str, usize)>,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
    is_overlapping: bool,
    /// The most bytes of a multiprocessor's cache that become shared memory, unless the driver is to choose.
    carve_out: Option<usize>,
}

impl Launch {
    pub(crate) fn new(source: &'static Source, name: &'static str) -> Self {
        Self {
            source,
            name,
            constants: Vec::new(),
            blocks: 1,
            threads: 256,
            shared_bytes: 0,
            is_overlapping: false,
            carve_out: None,
        }
    }

    /// Compiles the source with the macro `name` set to `value`.
    pub(crate) fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// Compiles the source with the macro `name` set to a type, so that loads need no branch.
    pub(crate) fn element(self, name: &'static str, element: Element) -> Self {
        self.constant(name, element as usize)
    }

    pub(crate) fn grid(self, blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, ..self }
    }

    pub(crate) fn blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// One thread for each of `items`.
    pub(crate) fn threads_for(self, items: usize) -> Self {
        self.grid(items.div_ceil(256), 256)
    }

    /// One warp for each of `rows`.
    pub(crate) fn warps_for(self, rows: usize) -> Self {
        self.threads_for(rows * 32)
    }

    pub(crate) fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Lets the kernel start while the one before it ends. It must call `wait_for_earlier_kernels`.
    pub(crate) fn overlapping(self) -> Self {
        Self { is_overlapping: true, carve_out: Some(usize::MAX), ..self }
    }

    /// Keeps most of the L1 cache for loads in flight. A multiprocessor changes its split only while it is idle.
    pub(crate) fn with_cache(self) -> Self {
        // The split belongs to a compiled kernel, so it must be another one.
        Self { carve_out: Some(56 << 10), ..self }.constant("WITH_CACHE", 1)
    }
}

/// `wanted` if every row of `width` elements in `buffers` can be moved that many at a time, and otherwise 1.
pub(crate) fn lanes(wanted: usize, width: usize, buffers: &[Buffer]) -> usize {
    if width.is_multiple_of(wanted) && buffers.iter().all(|buffer| buffer.allows_lanes(wanted)) { wanted } else { 1 }
}

/// A value whose bytes are a kernel parameter: `usize` is `i64` there, and a struct is `#[repr(C)]` and has a `twin!`.
pub(crate) trait Argument {
    /// How a fault report shows it, if it helps to know.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    fn describe(&self) -> Option<String> {
        None
    }
}

impl Argument for f32 {}
impl Argument for f64 {}
impl Argument for u64 {}
impl<const N: usize> Argument for [f32; N] {}

impl Argument for usize {
    fn describe(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl Argument for Buffer<'_> {
    fn describe(&self) -> Option<String> {
        self.is_present().then(|| format!("{:?}[{}]", self.element, self.len).to_lowercase())
    }
}

impl Argument for View<'_> {
    fn describe(&self) -> Option<String> {
        self.buffer.is_present().then(|| format!("{:?}{:?}", self.buffer.element, self.dims).to_lowercase())
    }
}
