//! An open CUDA device: one stream, the kernels loaded so far, and what happens after a fault.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use candle_core::cuda::cudarc::cublas::CudaBlas;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as SHARED_BYTES;
use candle_core::cuda::cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC_SHARED_BYTES,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as SHARED_PERCENTAGE,
};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute;
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream, sys};
use candle_core::{DType, Device, Shape, Tensor};

use super::blas_lt::BlasLt;
use super::driver::{describe, driver_error};
use super::graph::{Graph, Recorder, between_recordings};
use super::profile::Profile;
use super::staging::Staging;
use super::{Argument, GpuInfo, Launch, SideStream, Workspace, blas, compile};
use crate::memory::Buffer;
use crate::ops::gemm::{Operands, Route};
use crate::{CannotRecord, Error, ErrorKind, Result};

const MAX_BLOCKS: usize = i32::MAX as usize;
const MAX_THREADS: usize = 1024;
/// The driver copies less than this faster than threads can be woken for it.
const MIN_STAGED_BYTES: usize = 4 << 20;

type Constants = Vec<(&'static str, usize)>;

/// An open CUDA device.
pub struct Gpu {
    info: GpuInfo,
    device: candle_core::CudaDevice,
    stream: Arc<CudaStream>,
    /// Held across each call, which may be several launches that share the handle's workspace.
    blas: Mutex<Arc<CudaBlas>>,
    blas_lt: BlasLt,
    modules: Mutex<HashMap<(&'static str, Constants), Arc<CudaModule>>>,
    functions: Mutex<HashMap<(&'static str, Constants), CudaFunction>>,
    recorder: Recorder,
    staging: Staging,
    sync: bool,
    portable: bool,
    profile: Mutex<Option<Profile>>,
    /// The error that ended the context. Nothing is submitted after it.
    fault: OnceLock<Error>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // cudarc panics if it cannot destroy a library's handle, and after a fault it cannot.
        if self.stream.synchronize().is_err() {
            std::mem::forget(self.device.clone());
        }
    }
}

impl Gpu {
    pub(crate) fn open(ordinal: usize, sync: bool, portable: bool) -> Result<(Device, Self)> {
        let device = between_recordings(|| Device::new_cuda_with_stream(ordinal))?;
        let cuda = device.as_cuda_device()?.clone();
        // SAFETY: all work on this device goes to its one stream, which orders it.
        unsafe { cuda.disable_event_tracking() };
        // A libcublas beside another release's libcublasLt frees memory twice when its handle is destroyed.
        std::mem::forget(cuda.cublas_handle());
        let stream = cuda.cuda_stream();
        let gpu = Self {
            info: describe(ordinal as i32)?,
            blas: Mutex::new(cuda.cublas_handle()),
            blas_lt: BlasLt::new(&stream)?,
            device: cuda,
            stream,
            modules: Mutex::default(),
            functions: Mutex::default(),
            recorder: Recorder::default(),
            staging: Staging::default(),
            sync,
            portable,
            profile: Mutex::default(),
            fault: OnceLock::new(),
        };
        // By default the pool returns its memory to the driver at every synchronisation, and each step pays for that.
        if let Some(pool) = gpu.pool()? {
            let mut keep = u64::MAX;
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: this attribute is a u64.
            unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut keep).cast()) }
                .result()
                .map_err(driver_error)?;
        }
        Ok((device, gpu))
    }

    fn pool(&self) -> Result<Option<sys::CUmemoryPool>> {
        let context = self.stream.context();
        if !context.has_async_alloc() {
            return Ok(None);
        }
        let mut pool = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle, and the device is open.
        unsafe { sys::cuDeviceGetMemPool(&raw mut pool, context.cu_device()) }.result().map_err(driver_error)?;
        Ok(Some(pool))
    }

    /// What the device is.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// Whether it is a Hopper that may use more than the kernels that every GPU runs.
    pub(crate) fn runs_hopper_kernels(&self) -> bool {
        self.info.capability == 90 && !self.portable
    }

    pub(super) fn bind_to_thread(&self) -> Result<()> {
        self.stream.context().bind_to_thread().map_err(driver_error)
    }

    /// The most memory that tensors have held at once, in bytes.
    pub fn peak_bytes(&self) -> Result<usize> {
        let pool = self.pool()?.ok_or_else(|| Error::failed("this device does not track its peak memory"))?;
        let mut bytes = 0u64;
        let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
        // SAFETY: this attribute is a u64.
        unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()) }
            .result()
            .map_err(driver_error)?;
        Ok(bytes as usize)
    }

    /// Runs `work`, and returns the calls and the total time of each kernel and each shape of product in it.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, usize, Duration)>> {
        let swap =
            |profile| std::mem::replace(&mut *self.profile.lock().unwrap_or_else(PoisonError::into_inner), profile);
        swap(Some(Profile::default()));
        let (outcome, profile) = (work(), swap(None));
        outcome.and_then(|()| profile.unwrap_or_default().totals())
    }

    fn timed(&self, label: impl FnOnce() -> String, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match &mut *self.profile.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(profile) => self.forbid_recording().and_then(|()| profile.time(label(), &self.stream, work)),
            None => work(),
        }
    }

    /// Submits `work` unless the context has ended, and notes an error that ends it.
    fn submit(&self, name: impl Fn() -> String, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        let wait = || self.stream.synchronize().map_err(driver_error);
        let outcome = match self.bind_to_thread().and_then(|()| work()) {
            Ok(()) if self.sync => wait(),
            Ok(()) => Ok(()),
            Err(_) if self.recorder.is_spoiled() => Err(CannotRecord.into()),
            // A library reports an earlier kernel's fault as a failure of its own.
            Err(error) => wait().and(Err(error)),
        };
        outcome.map_err(|error| match error.kind() {
            ErrorKind::DeviceFault if self.sync => self.fault.get_or_init(|| error.within(name())).clone(),
            ErrorKind::DeviceFault => self.fault.get_or_init(|| error.within("an earlier kernel faulted")).clone(),
            _ => error.within(name()),
        })
    }

    pub(crate) fn side_stream(&self) -> Result<SideStream> {
        SideStream::beside(&self.stream)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.forbid_recording()?;
        self.submit(|| "a candle kernel".into(), || self.stream.synchronize().map_err(driver_error))
    }

    pub(crate) fn copy_to_host(&self, source: Buffer, target: Buffer) -> Result<()> {
        self.forbid_recording()?;
        let bytes = source.len.min(target.len) * source.element.bytes();
        self.submit(
            || "a copy to the host".into(),
            || {
                let (to, from) = (target.address as *mut c_void, source.address as sys::CUdeviceptr);
                // SAFETY: both buffers hold at least `bytes`, and the wait ends the copy while they are borrowed.
                unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, bytes, self.stream.cu_stream()) }
                    .result()
                    .and_then(|()| self.stream.synchronize())
                    .map_err(driver_error)
            },
        )
    }

    pub(crate) fn copy_from_host(&self, source: &[u8], target: Buffer) -> Result<()> {
        self.forbid_recording()?;
        let bytes = source.len().min(target.len * target.element.bytes());
        // SAFETY: both hold at least `bytes`, and the driver has read pageable memory by the time it returns.
        let copy = || unsafe {
            if bytes >= MIN_STAGED_BYTES {
                return self.staging.copy(&source[..bytes], target.address, &self.stream);
            }
            let (to, from) = (target.address as sys::CUdeviceptr, source.as_ptr().cast());
            sys::cuMemcpyHtoDAsync_v2(to, from, bytes, self.stream.cu_stream()).result()
        };
        self.submit(|| "a copy from the host".into(), || copy().map_err(driver_error))
    }

    pub(crate) fn record(&self, workspace: &Workspace, work: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        self.recorder.record(&self.stream, workspace, work)
    }

    /// Room for an output, which is in the workspace if this thread is recording.
    ///
    /// # Safety
    /// No element may be read before it is written.
    pub(crate) unsafe fn allocate(&self, shape: Shape, dtype: DType, device: &Device) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        let output = unsafe {
            match self.recorder.allocate(&shape, dtype, device) {
                Some(output) => output?,
                None => Tensor::empty(shape, dtype, device)?,
            }
        };
        self.keep_if_recording(&output);
        Ok(output)
    }

    pub(crate) fn replay(&self, graph: &Graph) -> Result<()> {
        self.submit(|| "a recorded step".into(), || graph.launch(&self.stream))
    }

    pub(crate) fn keep_if_recording(&self, output: &Tensor) {
        self.recorder.keep(output);
    }

    pub(crate) fn swap_recorded_scratch(&self, scratch: Option<Tensor>) -> Option<Tensor> {
        self.recorder.swap_scratch(scratch)
    }

    pub(crate) fn forbid_recording(&self) -> Result<()> {
        self.recorder.stream().map_or(Ok(()), |_| Err(CannotRecord.into()))
    }

    /// The stream that this thread's launches go to.
    fn launch_stream(&self) -> Arc<CudaStream> {
        self.recorder.stream().unwrap_or_else(|| self.stream.clone())
    }

    fn function(&self, launch: &Launch) -> Result<CudaFunction> {
        let key = (launch.name, launch.constants.clone());
        if let Some(function) = self.functions.lock().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(function.clone());
        }
        let function = self.module(launch)?.load_function(launch.name).map_err(driver_error)?;
        // All that there is, since launches of one kernel differ in what they ask for.
        let most = self.stream.context().attribute(SHARED_BYTES).map_err(driver_error)?;
        let mut attributes = vec![(DYNAMIC_SHARED_BYTES, most - function.shared_size_bytes().map_err(driver_error)?)];
        // Kernels overlap on a multiprocessor only if they split its cache in the same way.
        let percentage = |bytes: usize| (100 * bytes.min(most as usize)).div_ceil(most as usize) as i32;
        attributes.extend(launch.carve_out.map(|bytes| (SHARED_PERCENTAGE, percentage(bytes))));
        attributes
            .into_iter()
            .try_for_each(|(name, value)| function.set_attribute(name, value))
            .map_err(driver_error)?;
        self.functions.lock().unwrap_or_else(PoisonError::into_inner).insert(key, function.clone());
        Ok(function)
    }

    /// Compiles without holding the lock, so that threads can compile different sources at once.
    fn module(&self, launch: &Launch) -> Result<Arc<CudaModule>> {
        let key = (launch.source.file, launch.constants.clone());
        if let Some(module) = self.modules.lock().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(module.clone());
        }
        let image = compile::image(launch.source, &launch.constants, self.info.capability)?;
        let module = self.stream.context().load_module(image).map_err(driver_error)?;
        Ok(self.modules.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert(module).clone())
    }

    /// How many blocks of this kernel the whole device runs at once.
    pub(crate) fn resident_blocks(&self, launch: &Launch) -> Result<usize> {
        self.bind_to_thread()?;
        let each = self
            .function(launch)?
            .occupancy_max_active_blocks_per_multiprocessor(launch.threads as u32, launch.shared_bytes, None)
            .map_err(driver_error)?;
        Ok(each.max(1) as usize * self.info.multiprocessors)
    }

    pub(crate) fn launch(&self, launch: &Launch, arguments: &[&dyn Argument]) -> Result<()> {
        let Launch { name, blocks, threads, shared_bytes, .. } = *launch;
        if blocks > MAX_BLOCKS || threads > MAX_THREADS {
            let message = format!("kernel {name} would need {blocks} blocks of {threads} threads");
            return Err(Error::new(ErrorKind::LaunchLimit, message));
        }
        if blocks == 0 || threads == 0 {
            return Ok(());
        }
        let shown = || arguments.iter().filter_map(|argument| argument.describe()).collect::<Vec<_>>().join(", ");
        self.submit(
            || format!("kernel {name}({})", shown()),
            || {
                let function = self.function(launch)?;
                let mut parameters: Vec<*mut c_void> =
                    arguments.iter().map(|argument| std::ptr::from_ref(*argument).cast_mut().cast()).collect();
                // SAFETY: both are plain numbers and pointers, for which zero means none.
                let (mut config, mut early): (sys::CUlaunchConfig, sys::CUlaunchAttribute) =
                    unsafe { std::mem::zeroed() };
                early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                early.value.programmaticStreamSerializationAllowed = 1;
                (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks as u32, 1, 1);
                (config.blockDimX, config.blockDimY, config.blockDimZ) = (threads as u32, 1, 1);
                (config.sharedMemBytes, config.hStream) = (shared_bytes as u32, self.launch_stream().cu_stream());
                (config.attrs, config.numAttrs) =
                    (&raw mut early, (launch.is_overlapping && self.info.capability >= 90 && !self.portable).into());
                let (function, parameters) = (function.cu_function(), parameters.as_mut_ptr());
                // SAFETY: each op passes the parameters its kernel declares, after checking their lengths. The suite
                // holds every kernel to that under compute-sanitizer.
                let start =
                    || unsafe { sys::cuLaunchKernelEx(&raw const config, function, parameters, std::ptr::null_mut()) };
                self.timed(|| name.into(), || start().result().map_err(driver_error))
            },
        )
    }

    pub(crate) fn gemm(&self, route: Route, operands: &Operands) -> Result<()> {
        if route == Route::Cublas {
            // Its handle is tied to the device's stream.
            self.forbid_recording()?;
        }
        self.submit(
            || format!("{route} product {}", operands.shape()),
            || {
                self.timed(
                    || format!("gemm {}", operands.shape()),
                    || match route {
                        Route::Cublas => {
                            blas::gemm(&self.blas.lock().unwrap_or_else(PoisonError::into_inner), operands)
                        }
                        Route::CublasLt | Route::CublasLtSecond | Route::CublasLtTf32 => {
                            self.blas_lt.gemm(route, operands, &self.launch_stream())
                        }
                        Route::TensorCores
                        | Route::Amx
                        | Route::Avx512Bf16
                        | Route::Simd
                        | Route::Portable
                        | Route::Host
                        | Route::Candle => Err(Error::input(format!("the route {route} is not one of cuBLAS's"))),
                    },
                )
            },
        )
    }
}
