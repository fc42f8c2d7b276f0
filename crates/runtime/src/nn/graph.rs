//! Joins a finished result to candle's graph, without copying it.

use std::sync::{Arc, Mutex};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, CudaStorage, CustomOp3, InplaceOp1, Layout, Shape, Storage, Tensor};

use crate::sync::lock;
use crate::{Error, Result};

/// From a node's output and that output's gradient to the gradient of each input that is tracked.
pub(super) type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;
type Three = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

/// A tensor with the values of `result`, whose gradient `backward` passes on to `inputs`.
///
/// It takes `result`'s memory, so that must be a whole allocation that nothing else refers to.
pub(super) fn attach(inputs: &[&Tensor], result: Tensor, backward: Backward) -> Result<Tensor> {
    if inputs.len() <= 3 {
        return node(inputs, result, backward);
    }
    // candle's ops take three tensors at most. So the rest hang on a scalar, whose node collects what is left for them.
    let left_over = Arc::new(Mutex::new(Vec::new()));
    let collected = left_over.clone();
    let zero = || Tensor::zeros((), result.dtype(), result.device());
    let hook = attach(&inputs[2..], zero()?, Box::new(move |_, _| Ok(std::mem::take(&mut *lock(&collected)))))?;
    let hook_grad = hook.track_op().then(|| hook.detach());
    let split = move |output: &Tensor, grad: &Tensor| {
        let mut grads = backward(output, grad)?;
        *lock(&left_over) = grads.split_off(2);
        grads.push(hook_grad.clone());
        Ok(grads)
    };
    node(&[inputs[0], inputs[1], &hook], result, Box::new(split))
}

fn node(inputs: &[&Tensor], result: Tensor, backward: Backward) -> Result<Tensor> {
    if !result.is_contiguous() || result.layout().start_offset() > 0 {
        return Err(Error::failed("a result cannot join the graph"));
    }
    let memory = Memory::default();
    result.inplace_op1(&memory)?;
    let filler = inputs[0].detach();
    let [first, second, third] = [0, 1, 2].map(|index| inputs.get(index).copied().unwrap_or(&filler));
    Ok(first.apply_op3(second, third, Node { memory, shape: result.shape().clone(), backward })?)
}

/// A tensor's memory, between tensors. As an op, it takes that of its operand and leaves as much in its place.
#[derive(Default)]
struct Memory(Mutex<Option<Storage>>);

fn take<S: BackendStorage<Device: BackendDevice<Storage = S>>>(
    storage: &mut S,
    layout: &Layout,
) -> candle_core::Result<S> {
    // SAFETY: the tensor that gets this memory is dropped without being read.
    let spare = unsafe { storage.device().alloc_uninit(layout.shape(), storage.dtype()) }?;
    Ok(std::mem::replace(storage, spare))
}

impl InplaceOp1 for Memory {
    fn name(&self) -> &'static str {
        "sconce-take"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        *lock(&self.0) = Some(Storage::Cpu(take(storage, layout)?));
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        *lock(&self.0) = Some(Storage::Cuda(take(storage, layout)?));
        Ok(())
    }
}

struct Node {
    memory: Memory,
    shape: Shape,
    backward: Backward,
}

fn misplaced() -> candle_core::Error {
    Error::input("a layer's tensors are not all on its runtime's device").into()
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "sconce-layer"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        match lock(&self.memory.0).take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(misplaced()),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        match lock(&self.memory.0).take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => Err(misplaced()),
        }
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, output: &Tensor, grad: &Tensor) -> candle_core::Result<Three> {
        let mut grads = (self.backward)(&output.detach(), &grad.detach())?.into_iter();
        Ok((grads.next().flatten(), grads.next().flatten(), grads.next().flatten()))
    }
}
