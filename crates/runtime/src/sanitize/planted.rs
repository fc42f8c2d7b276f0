//! The kernel that the self-test runs, once within bounds and once past them.

use super::{Finding, FindingKind};
use crate::Result;

const SOURCE: &str = include_str!("planted.cu");
const FILE: &str = "planted.cu";
const KERNEL: &str = "planted_write";
/// 512 bytes, the size at which the pool leaves no slack after a buffer: the hardest overrun to see.
const ELEMENTS: u32 = 128;
const VALUE: u32 = 0x5c0ce;

/// Writes a value to the last element of a pooled buffer on GPU `device_ordinal`, or if `bad`, one element further.
///
/// Returns a line with what the last element then holds, which the process must print for
/// [`Sanitizer::self_test`](super::Sanitizer::self_test) to read.
pub fn planted_write(device_ordinal: usize, bad: bool) -> Result<String> {
    launch(device_ordinal, if bad { ELEMENTS } else { ELEMENTS - 1 }).map(read_back_line)
}

fn read_back_line(value: u32) -> String {
    format!("{KERNEL}: the last element holds {value:#x}")
}

pub(super) fn wrote_its_value(stdout: &str) -> bool {
    stdout.lines().any(|line| line == read_back_line(VALUE))
}

pub(super) fn is_the_planted_fault(finding: &Finding) -> bool {
    let planted_line = (1..).zip(SOURCE.lines()).find(|(_, text)| text.contains("buffer[index]")).map(|(line, _)| line);
    finding.kind == FindingKind::OutOfBounds
        && finding.kernel.as_deref() == Some(KERNEL)
        && finding.access_bytes == Some(size_of_val(&VALUE) as u64)
        && finding.source.as_ref().is_some_and(|at| at.file.ends_with(FILE) && Some(at.line) == planted_line)
}

#[cfg(feature = "cuda")]
fn launch(device_ordinal: usize, index: u32) -> Result<u32> {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
    use candle_core::cuda::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

    let options = vec!["--generate-line-info".to_owned()];
    let ptx = compile_ptx_with_opts(SOURCE, CompileOptions { options, name: Some(FILE.into()), ..Default::default() });
    let context = CudaContext::new(device_ordinal).w()?;
    let kernel = context.load_module(ptx.w()?).w()?.load_function(KERNEL).w()?;
    let stream = context.default_stream();
    let allocate = || stream.alloc_zeros::<u32>(ELEMENTS as usize).w();
    let (_before, mut buffer, _after) = (allocate()?, allocate()?, allocate()?);
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&mut buffer).arg(&index).arg(&VALUE);
    // SAFETY: the arguments match the kernel's. The bad index overruns on purpose, into a neighbour that nothing reads.
    unsafe { launch.launch(LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 }) }.w()?;
    let values = stream.clone_dtoh(&buffer).w()?;
    stream.synchronize().w()?;
    Ok(values[ELEMENTS as usize - 1])
}

#[cfg(not(feature = "cuda"))]
fn launch(_device_ordinal: usize, _index: u32) -> Result<u32> {
    Err(crate::Error::input("the planted kernel needs a GPU, and this build has no CUDA support")
        .advise("Build with `--features cuda`"))
}
