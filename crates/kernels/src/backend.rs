//! A device and the means to run kernels on it.

use std::sync::Arc;

use candle_core::{Device, Shape, Tensor};

use crate::cpu::Simd;
use crate::cpu::team::Team;
use crate::gpu::{Gpu, Graph, SideStream, Workspace};
use crate::memory::{Buffer, View};
use crate::precision::TF32_ERROR;
use crate::{Error, Precision, Result};

#[derive(Clone)]
pub(crate) enum Engine {
    Cpu(Simd),
    Gpu(Arc<Gpu>),
}

/// Runs kernels on one device. The ops are its methods, each defined in its own folder of [`crate::ops`].
#[derive(Clone)]
pub struct Backend {
    device: Device,
    pub(crate) engine: Engine,
    pub(crate) team: Arc<Team>,
    on_trial: bool,
}

impl Backend {
    /// The CPU, using `simd` or the best below it that the processor has.
    pub fn cpu(simd: Simd) -> Self {
        Self {
            device: Device::Cpu,
            engine: Engine::Cpu(simd.min(Simd::detect())),
            team: Arc::default(),
            on_trial: false,
        }
    }

    /// Opens GPU `ordinal`. With `sync`, every launch is waited for, so that a fault names its kernel. With
    /// `portable`, it uses nothing that only some generations have.
    pub fn cuda(ordinal: usize, sync: bool, portable: bool) -> Result<Self> {
        let (device, gpu) = Gpu::open(ordinal, sync, portable)?;
        Ok(Self { device, engine: Engine::Gpu(Arc::new(gpu)), team: Arc::default(), on_trial: false })
    }

    /// The device that tensors must be on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The GPU, if this backend is one.
    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.engine {
            Engine::Cpu(_) => None,
            Engine::Gpu(gpu) => Some(gpu),
        }
    }

    /// The instruction set in use, if this backend is the CPU.
    pub fn simd(&self) -> Option<Simd> {
        match self.engine {
            Engine::Cpu(simd) => Some(simd),
            Engine::Gpu(_) => None,
        }
    }

    /// The relative error that fused attention adds to an operand in `precision`. A GPU takes f32 as TF32.
    pub(crate) fn fused_operand_error(&self, precision: Precision) -> f64 {
        if self.gpu().is_some() && precision == Precision::F32 { TF32_ERROR } else { 0.0 }
    }

    /// The relative error with which it multiplies a value that it has computed.
    pub(crate) fn fused_roundoff(&self, precision: Precision) -> f64 {
        precision.roundoff() + self.fused_operand_error(precision)
    }

    /// Waits for all submitted work, and reports a fault in it.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), Gpu::synchronize)
    }

    /// Records the launches of `work` on a GPU, without running them. It fails if `work` needs the host.
    pub fn record(&self, workspace: &Workspace, work: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        self.gpu().ok_or_else(|| Error::input("only a GPU records launches"))?.record(workspace, work)
    }

    /// Runs recorded launches. The caller keeps alive all that they read and did not make themselves.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.replay(graph))
    }

    /// Fails the recording that this thread is making, if any. For work whose launches differ from one run to the next.
    pub fn forbid_recording(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), Gpu::forbid_recording)
    }

    /// A new stream beside a GPU's own.
    pub fn side_stream(&self) -> Result<SideStream> {
        self.gpu().ok_or_else(|| Error::input("only a GPU has streams"))?.side_stream()
    }

    /// Where the values of a contiguous f32 tensor start, for a library that works on them in place.
    pub fn address(&self, tensor: &Tensor) -> Result<usize> {
        Ok(self.f32_buffer(tensor, tensor.elem_count())?.address)
    }

    /// The same backend for a kernel's check. New outputs start as NaN, so that an element left unwritten shows.
    pub(crate) fn on_trial(&self) -> Self {
        Self { on_trial: true, ..self.clone() }
    }

    /// The blocks of a kernel in which each stays on its multiprocessor and takes `tasks` in turn. On trial they are so
    /// few that each must go on to another task, as it does at a real size.
    pub(crate) fn persistent_blocks(&self, gpu: &Gpu, tasks: usize) -> usize {
        tasks.min(if self.on_trial { 3 } else { gpu.info().multiprocessors })
    }

    /// A tensor of zeros.
    pub fn zeros(&self, shape: impl Into<Shape>, precision: Precision) -> Result<Tensor> {
        let shape = shape.into();
        if shape.elem_count() == 0 {
            return self.output(shape, precision);
        }
        self.forbid_recording()?;
        Ok(Tensor::zeros(shape, precision.dtype(), &self.device)?)
    }

    /// A tensor for a product to fill, without the cost of clearing it.
    ///
    /// # Safety
    /// No element may be read before an op has written it.
    pub unsafe fn uninitialised(&self, shape: impl Into<Shape>, precision: Precision) -> Result<Tensor> {
        self.output(shape, precision)
    }

    /// An op's result, which leaves this crate only once the op has filled it.
    pub(crate) fn output(&self, shape: impl Into<Shape>, precision: Precision) -> Result<Tensor> {
        let shape = shape.into();
        if shape.elem_count() == 0 {
            // The driver refuses to allocate nothing.
            return Ok(self.output(1, precision)?.narrow(0, 0, 0)?.reshape(shape)?);
        }
        // SAFETY: every bit pattern is a float, and each op writes all of an output before it is read.
        let tensor = unsafe {
            match self.gpu() {
                Some(gpu) => gpu.allocate(shape, precision.dtype(), &self.device)?,
                None => Tensor::empty(shape, precision.dtype(), &self.device)?,
            }
        };
        if self.on_trial {
            self.poison(&tensor)?;
        }
        Ok(tensor)
    }

    /// Copies host values to the device.
    pub fn upload(&self, values: Vec<f32>, shape: impl Into<Shape>, precision: Precision) -> Result<Tensor> {
        if values.is_empty() {
            return self.output(shape, precision);
        }
        Ok(Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(precision.dtype())?.to_device(&self.device)?)
    }

    /// Copies a tensor's values to the host.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        // Our own copy is queued behind the kernels, and reports their faults. candle's does not name them.
        if tensor.elem_count() == 0 || !tensor.is_contiguous() {
            self.synchronize()?;
        }
        if tensor.elem_count() == 0 {
            return Ok(Vec::new());
        }
        Ok(self.to_host(tensor)?.to_dtype(candle_core::DType::F32)?.flatten_all()?.to_vec1()?)
    }

    /// A tensor's values on the host. candle's own transfer copies the whole allocation behind a view.
    pub fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        match &self.engine {
            Engine::Gpu(gpu) if tensor.is_contiguous() && !tensor.device().is_cpu() => {
                // SAFETY: every bit pattern is valid in candle's types, and the copy below fills all of it.
                let host = unsafe { Tensor::empty(tensor.shape(), tensor.dtype(), &Device::Cpu) }?;
                gpu.copy_to_host(self.buffer(tensor, tensor.elem_count())?, Buffer::of(&host)?)?;
                Ok(host)
            }
            _ => Ok(tensor.to_device(&Device::Cpu)?),
        }
    }

    /// Overwrites `target` with a tensor on the host. It goes in pieces, so the device needs no room for a second copy.
    pub fn overwrite_from_host(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        const PIECE: usize = 1 << 24;
        let len = self.buffer(target, source.elem_count())?.len;
        (0..len).step_by(PIECE).try_for_each(|start| {
            let piece = |tensor: &Tensor| tensor.flatten_all()?.narrow(0, start, PIECE.min(len - start));
            self.copy(&piece(source)?.force_contiguous()?.to_device(&self.device)?, &piece(target)?)
        })
    }

    /// The memory of a contiguous tensor that must have `len` elements.
    pub(crate) fn buffer<'a>(&self, tensor: &'a Tensor, len: usize) -> Result<Buffer<'a>> {
        self.check_device(tensor)?;
        if tensor.elem_count() != len {
            return Err(Error::input(format!("expected {len} values, not a tensor of shape {:?}", tensor.dims())));
        }
        Buffer::of(tensor)
    }

    /// Like [`Self::buffer`], for an operand that only f32 will do for.
    pub(crate) fn f32_buffer<'a>(&self, tensor: &'a Tensor, len: usize) -> Result<Buffer<'a>> {
        match Precision::of(tensor)? {
            Precision::F32 => self.buffer(tensor, len),
            other => Err(Error::input(format!("expected an f32 tensor, not {other}"))),
        }
    }

    /// Like [`Self::f32_buffer`], for an operand that may be left out.
    pub(crate) fn optional_f32<'a>(&self, tensor: Option<&'a Tensor>, len: usize) -> Result<Buffer<'a>> {
        tensor.map_or(Ok(Buffer::ABSENT), |tensor| self.f32_buffer(tensor, len))
    }

    /// Like [`Self::buffer`], for a floating-point operand that may be left out.
    pub(crate) fn optional<'a>(&self, tensor: Option<&'a Tensor>, len: usize) -> Result<Buffer<'a>> {
        tensor.map_or(Ok(Buffer::ABSENT), |tensor| Precision::of(tensor).and_then(|_| self.buffer(tensor, len)))
    }

    /// The memory of a strided batch of matrices.
    pub(crate) fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a>> {
        self.check_device(tensor)?;
        View::of(tensor)
    }

    fn check_device(&self, tensor: &Tensor) -> Result<()> {
        if tensor.device().same_device(&self.device) {
            return Ok(());
        }
        Err(Error::input(format!(
            "a tensor on {:?} was given to a runtime on {:?}: create it on the runtime's own `device()`",
            tensor.device(),
            self.device
        )))
    }
}
