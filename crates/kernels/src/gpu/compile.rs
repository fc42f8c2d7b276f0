//! Compiles CUDA sources with NVRTC, through a cache on disk.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use candle_core::cuda::cudarc::nvrtc::{Ptx, result, sys};

use super::Source;
use crate::{Error, Result, RouteFailure};

const HEADERS: [(&CStr, &str); 25] = [
    (c"checksum.cuh", concat!(include_str!("../ops/checksum/checksum.cuh"), "\0")),
    (c"layer.cuh", concat!(include_str!("../ops/checksum/layer.cuh"), "\0")),
    (c"product.cuh", concat!(include_str!("../ops/gemm/tensor_cores/product.cuh"), "\0")),
    (c"common.cuh", concat!(include_str!("common.cuh"), "\0")),
    (c"conv3x3.cuh", concat!(include_str!("../ops/conv3x3/conv3x3.cuh"), "\0")),
    (c"gelu.cuh", concat!(include_str!("../ops/gelu/gelu.cuh"), "\0")),
    (c"gelu_product.cuh", concat!(include_str!("../ops/gelu_product/gelu_product.cuh"), "\0")),
    (c"pipeline.cuh", concat!(include_str!("pipeline.cuh"), "\0")),
    (c"wgmma.cuh", concat!(include_str!("wgmma.cuh"), "\0")),
    (c"wgmma_widths.cuh", concat!(include_str!("wgmma_widths.cuh"), "\0")),
    (c"matrix.cuh", concat!(include_str!("../ops/matrix/matrix.cuh"), "\0")),
    (c"operands.cuh", concat!(include_str!("../ops/project/operands.cuh"), "\0")),
    (c"record.cuh", concat!(include_str!("../ops/matrix/record.cuh"), "\0")),
    (c"line.cuh", concat!(include_str!("../ops/project/line.cuh"), "\0")),
    (c"share.cuh", concat!(include_str!("../ops/project/share.cuh"), "\0")),
    (c"fragment.cuh", concat!(include_str!("../ops/attention/fragment.cuh"), "\0")),
    (c"forward_batch.cuh", concat!(include_str!("../ops/causal/forward_batch.cuh"), "\0")),
    (c"splits.cuh", concat!(include_str!("../ops/causal/splits.cuh"), "\0")),
    (c"mma.cuh", concat!(include_str!("mma.cuh"), "\0")),
    (c"boxes.cuh", concat!(include_str!("../ops/attention/boxes.cuh"), "\0")),
    (c"one_pass.cuh", concat!(include_str!("../ops/attention/one_pass.cuh"), "\0")),
    (c"sum_keys.cuh", concat!(include_str!("../ops/attention/sum_keys.cuh"), "\0")),
    (c"sum_queries.cuh", concat!(include_str!("../ops/attention/sum_queries.cuh"), "\0")),
    (c"tiles.cuh", concat!(include_str!("../ops/attention/tiles.cuh"), "\0")),
    (c"warp.cuh", concat!(include_str!("../ops/attention/warp.cuh"), "\0")),
];

/// Machine code for `capability`, or PTX for the driver to finish if the GPU is newer than NVRTC.
pub(super) fn image(source: &Source, constants: &[(&str, usize)], capability: i32) -> Result<Ptx> {
    let known = supported_capabilities()?.into_iter().filter(|known| *known <= capability).max();
    let target =
        known.ok_or_else(|| RouteFailure::error(format!("this CUDA toolkit is too new for sm_{capability}")))?;
    let native = target == capability;
    let suffix = if source.is_for_hopper() { "a" } else { "" };
    let architecture = format!("--gpu-architecture={}_{target}{suffix}", if native { "sm" } else { "compute" });
    let mut options = vec![architecture, "--std=c++17".into(), "-default-device".into(), "--generate-line-info".into()];
    options.extend(constants.iter().map(|(name, value)| format!("-D{name}={value}")));

    let key = digest(&(source.text, HEADERS, &options, version()?));
    let path = cache_folder().map(|folder| folder.join(format!("{}-{key:016x}", source.file)));
    if let Some(cached) = path.as_deref().and_then(read_cached) {
        return Ok(Ptx::from_binary(cached));
    }
    let image = compile(source, &options, native)?;
    if let Some(path) = path {
        // A cache that cannot be written costs time only.
        write_cached(&path, &image).ok();
    }
    Ok(Ptx::from_binary(image))
}

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("sconce/kernels"))
}

/// An entry ends in its checksum, because the driver does not survive a damaged image.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (image, checksum) = bytes.split_last_chunk()?;
    (digest(&image) == u64::from_le_bytes(*checksum)).then(|| image.to_vec())
}

fn write_cached(path: &Path, image: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    std::fs::write(path, [image, &digest(&image).to_le_bytes()].concat())
}

fn check(status: sys::nvrtcResult) -> Result<()> {
    status.result().map_err(|error| RouteFailure::error(format!("NVRTC failed with {:?}", error.0)))
}

fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    check(unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) })?;
    Ok((major, minor))
}

fn supported_capabilities() -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: the second call fills as many integers as the first one asked for.
    unsafe {
        check(sys::nvrtcGetNumSupportedArchs(&raw mut count))?;
        let mut capabilities = vec![0; count as usize];
        check(sys::nvrtcGetSupportedArchs(capabilities.as_mut_ptr()))?;
        Ok(capabilities)
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created once and is destroyed once.
        unsafe { result::destroy_program(self.0) }.ok();
    }
}

fn compile(source: &Source, options: &[String], native: bool) -> Result<Vec<u8>> {
    let c_string = |text: &str| CString::new(text).map_err(Error::failed);
    let (text, file) = (c_string(source.text)?, c_string(source.file)?);
    let (headers, header_names) =
        (HEADERS.map(|(_, text)| text.as_ptr().cast()), HEADERS.map(|(name, _)| name.as_ptr()));
    let mut handle = std::ptr::null_mut();
    // SAFETY: all strings end in NUL and outlive the calls, and each output is as long as NVRTC asked for.
    unsafe {
        check(sys::nvrtcCreateProgram(
            &raw mut handle,
            text.as_ptr(),
            file.as_ptr(),
            HEADERS.len() as i32,
            headers.as_ptr(),
            header_names.as_ptr(),
        ))?;
        let program = Program(handle);
        if result::compile_program(program.0, options).is_err() {
            let log = result::get_program_log(program.0).unwrap_or_else(|_| vec![0]);
            return Err(RouteFailure::error(format!(
                "{} did not compile: {}",
                source.file,
                CStr::from_ptr(log.as_ptr()).to_string_lossy()
            )));
        }
        let mut size = 0;
        check(if native {
            sys::nvrtcGetCUBINSize(program.0, &raw mut size)
        } else {
            sys::nvrtcGetPTXSize(program.0, &raw mut size)
        })?;
        let mut image = vec![0u8; size];
        let target = image.as_mut_ptr().cast();
        check(if native { sys::nvrtcGetCUBIN(program.0, target) } else { sys::nvrtcGetPTX(program.0, target) })?;
        Ok(image)
    }
}
